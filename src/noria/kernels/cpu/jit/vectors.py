"""Vector arithmetic that gives the same bits on every target."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import add

from noria.kernels.cpu.jit.ir import BOOL, F32, I8, I16, I32, Like, Value

LANES = 8
FLOATS, WORDS = F32[LANES], I32[LANES]
CACHE_LINE_BYTES = 64

ROUNDER = 1.5 * 2**23
"""Adding this rounds a small float to an integer, which then lies in the low bits of the sum."""


def fma(a: Value, b: Like, c: Like) -> Value:
    """`a * b + c`, rounded once."""
    f = a.function
    return f.call(a.type, f"llvm.fma.{a.type.suffix}", a, f.value(a.type, b), f.value(a.type, c))


def exp(x: Value) -> Value:
    """`e ** x`: zero below -87 and finite above 88, so that neither end is slow. NaN stays."""
    ln2_high = 0.693359375
    inside = x.max(-87.0).min(88.0)
    rounded = fma(inside, 1 / math.log(2), ROUNDER)
    power = rounded - ROUNDER
    rest = fma(power, ln2_high - math.log(2), fma(power, -ln2_high, inside))
    series = x.function.value(x.type, 1 / math.factorial(7))
    for degree in reversed(range(7)):
        series = fma(series, rest, 1 / math.factorial(degree))
    result = series * ((rounded.view(I32) + 127) << 23).view(F32)
    return (x < -87.0).select(x.function.value(x.type, 0.0), result)


def halves(vector: Value) -> tuple[Value, Value]:
    """The low and the high half of a vector's lanes."""
    lanes = vector.type.lanes
    return vector.pick(range(lanes // 2)), vector.pick(range(lanes // 2, lanes))


def join(*vectors: Value) -> Value:
    """One vector with the lanes of each of these in turn. Their count is a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = join(*vectors[: len(vectors) // 2]), join(*vectors[len(vectors) // 2 :])
    return low.pick(range(2 * low.type.lanes), high)


def registers(vector: Value) -> list[Value]:
    """A vector in pieces that each fit a register of x86."""
    if 8 * vector.type.bytes <= vector.function.vector_bits:
        return [vector]
    return [piece for half in halves(vector) for piece in registers(half)]


def pick_in_fours(a: Value, b: Value, lanes: Sequence[int]) -> Value:
    """The same `pick` from every four lanes of `a` and `b`, those of `b` being numbered 4 to 7."""
    count = a.type.lanes
    return a.pick([at + i % 4 + i // 4 * count for at in range(0, count, 4) for i in lanes], b)


def fold(vector: Value, combine: Callable[[Value, Value], Value] = add) -> Value:
    """Combine all lanes, half with half."""
    while vector.type.lanes > 1:
        vector = combine(*halves(vector))
    return vector


def fold_each(vectors: Sequence[Value]) -> Value:
    """Lane `i` is the `fold` of the `i`-th eight lanes of eight vectors, to the bit, but faster."""

    def merge(a: Value, b: Value, left: list[int], distance: int) -> Value:
        return a.pick(left, b) + a.pick([lane + distance for lane in left], b)

    if vectors[0].type.lanes > LANES:  # AVX-512 has any shuffle of two vectors as one instruction.
        for distance in (4, 2, 1):
            left = [lane for lane in range(2 * vectors[0].type.lanes) if not lane & distance]
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [merge(a, b, left, distance) for a, b in pairs]
        return vectors[0]
    fours = [merge(vectors[i], vectors[i + 4], [0, 1, 2, 3, 8, 9, 10, 11], 4) for i in range(4)]
    twos = [merge(fours[i], fours[i + 1], [0, 1, 8, 9, 4, 5, 12, 13], 2) for i in (0, 2)]
    return merge(twos[0], twos[1], [0, 2, 8, 10, 4, 6, 12, 14], 1)


def transposed_words(addresses: Sequence[Value], *, in_pairs: bool = False) -> list[Value]:
    """Load 16 bytes from each address. Lane `i` of result `j` is word `j` of address `i`.

    `in_pairs` says that every second address is the same as the one before it.
    """
    if in_pairs:  # x86 has this shuffle as one instruction, but only for floats.
        a, b = (join(*(address.load(F32[4]) for address in addresses[i::4])) for i in (0, 2))
        return [pick_in_fours(a, b, [j, j, j + 4, j + 4]).view(I32) for j in range(4)]
    a, b, c, d = (join(*(address.load(I32[4]) for address in addresses[i::4])) for i in range(4))
    words = []
    for mixed in ([0, 4, 1, 5], [2, 6, 3, 7]):
        left, right = pick_in_fours(a, b, mixed), pick_in_fours(c, d, mixed)
        words += [pick_in_fours(left, right, half) for half in ([0, 1, 4, 5], [2, 3, 6, 7])]
    return words


def dot(codes: Sequence[Value], inputs: Sequence[Value], top: int | None) -> Value:
    """For each lane, the exact sum of the products of its four bytes in every pair of vectors.

    `inputs` lie in -127..127. `codes` lie in `0..top`, under 128, or are signed if `top` is None.
    With VNNI they may be any unsigned bytes, but not signed ones.
    """
    f = codes[0].function
    pairs = [(a.view(I8), b.view(I8)) for a, b in zip(codes, inputs, strict=True)]
    if f.target.dot == "portable":
        products = [a.to(I16) * b.to(I16) for a, b in pairs]
        return _add_neighbours(reduce(add, [_add_neighbours(p.to(I32)) for p in products]))
    if f.target.dot == "sdot":
        sums = [f.value(I32[4], 0)] * 2
        for a, b in pairs:
            sums = [
                f.call(I32[4], "llvm.aarch64.neon.sdot.v4i32.v16i8", *operands)
                for operands in zip(sums, halves(a), halves(b), strict=True)
            ]
        return join(*sums)
    if f.target.dot == "vnni":
        assert top is not None
        # Where there are several registers, their chains of additions take turns.
        totals = registers(f.value(codes[0].type, 0))
        vector, name = totals[0].type, f"llvm.x86.avx512.vpdpbusd.{8 * totals[0].type.bytes}"
        for a, b in zip(codes, inputs, strict=True):
            each = zip(totals, registers(a), registers(b), strict=True)
            totals = [f.call(vector, name, *operands) for operands in each]
        return join(*totals)
    if top is None:  # x86 multiplies unsigned by signed, so the sign moves across.
        pairs = [(_signed_like(a, a), _signed_like(b, a)) for a, b in pairs]
    shorts = [f.call(I16[16], "llvm.x86.avx2.pmadd.ub.sw", a, b) for a, b in pairs]
    fit = (2**15 - 1) // (2 * 127 * (top or 128))
    runs = [reduce(add, shorts[at : at + fit]) for at in range(0, len(shorts), fit)]
    ones = f.value(I16[16], 1)
    return reduce(add, [f.call(WORDS, "llvm.x86.avx2.pmadd.wd", run, ones) for run in runs])


def _add_neighbours(vector: Value) -> Value:
    lanes = vector.type.lanes
    return vector.pick(range(0, lanes, 2)) + vector.pick(range(1, lanes, 2))


def _signed_like(value: Value, sign: Value) -> Value:
    return value.function.call(value.type, "llvm.x86.avx2.psign.b", value, sign)


def translate(nibbles: Value, table: Sequence[int]) -> Value:
    """Replace each byte, which is under 16, by its entry in the table."""
    f, indices = nibbles.function, nibbles.view(I8)
    if f.target.is_x86:
        names = {32: "llvm.x86.avx2.pshuf.b", 64: "llvm.x86.avx512.pshuf.b.512"}
        pieces = [
            f.call(piece.type, names[piece.type.bytes], f.value(piece.type, table), piece)
            for piece in registers(indices)
        ]
        return join(*pieces).view(I32)
    name, entries = "llvm.aarch64.neon.tbl1.v16i8", f.value(I8[16], table)
    return join(*(f.call(I8[16], name, entries, half) for half in halves(indices))).view(I32)


def gather(table: Value, indices: Value, entry_bytes: int) -> Value:
    """The first word of the table's entry for each index, by AVX-512's own instruction."""
    f, word = table.function, I32[2 * LANES]
    name = "llvm.x86.avx512.mask.gather.dpi.512"
    zeros, mask, scale = f.value(word, 0), f.value(BOOL[word.lanes], 1), f.value(I32, entry_bytes)
    return join(*(f.call(word, name, zeros, table, at, mask, scale) for at in registers(indices)))


def prefetch(address: Value, size_bytes: int) -> None:
    """Ask for memory that will be read soon. Any address is harmless."""
    f = address.function
    read, keep, data = (f.value(I32, flag) for flag in (0, 3, 1))
    for offset in range(0, size_bytes, CACHE_LINE_BYTES):
        f.do("llvm.prefetch.p0", address + offset, read, keep, data)


def sweep(count: Value, lanes: int) -> Iterator[tuple[Value, int]]:
    """Write a loop over whole vectors, then one over the rest. Yields the index and the lanes."""
    f, whole = count.function, count // lanes * lanes
    with f.range(0, whole, lanes) as index:
        yield index, lanes
    with f.range(whole, count) as index:
        yield index, 1

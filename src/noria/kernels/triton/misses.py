"""Kernels that fetch missed experts, and that share them with the CPU.

`kernels/mailbox.py` describes the messages between the device and the host's worker.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from noria.kernels import mailbox as fields
from noria.kernels.triton.words import INTERPRETED

COMPUTED, REPLY = constexpr(fields.COMPUTED), constexpr(fields.REPLY)
DATA_BITS, TAGS, CLOSED = map(constexpr, (fields.DATA_BITS, fields.TAGS, fields.CLOSED))
AWAITED, MOVES_NOW = constexpr(fields.AWAITED), constexpr(fields.MOVES_NOW)
MOVES_AHEAD, MOVES = constexpr(fields.MOVES_AHEAD), constexpr(fields.MOVES)
MOVE_WORDS, CLAIMED = constexpr(fields.MOVE_WORDS), constexpr(fields.CLAIMED)


@triton.jit
def _send(at: tensor, data: tensor, number: tensor) -> None:
    """Store tagged words in pinned RAM. An ordinary store could stay in the device's cache."""
    words = (number << 32) | data.to(tl.uint32, bitcast=True).to(tl.int64)
    if INTERPRETED:
        tl.store(at, words)
    else:
        tl.inline_asm_elementwise(
            "st.volatile.global.b64 [$1], $2;", "=r,l,l", [at, words], tl.int32, False, 1
        )


@triton.jit
def _receive(at: tensor, tag: tensor) -> tensor:
    """Spin until these words of a reply have all arrived, and return their data."""
    words = tl.load(at, volatile=True)
    while tl.max(((words >> DATA_BITS != tag) & (words >> DATA_BITS != CLOSED)).to(tl.int32)) != 0:
        words = tl.load(at, volatile=True)
    return words - (words >> DATA_BITS << DATA_BITS)


@triton.jit(do_not_specialize=["header", "rows", "routers", "width", "choices", "slots_start"])
def exchange(
    mailbox: tensor, request: tensor, requests: tensor, header: tensor, rows: tensor,
    routers: tensor, x: tensor, width: tensor, choices: tensor, stride: tensor,
    reply: tensor, slots_start: tensor, USED: constexpr, BLOCK: constexpr, FEW: constexpr,
) -> None:  # fmt: skip
    """Post the next request, and copy the reply to the device, with a slot for each expert.

    Lanes past the end of a list repeat its last word.
    """
    number, listed = tl.load(requests) + 1, rows * routers * USED
    for start in range(0, listed + 1, FEW):
        at = tl.minimum(start + tl.arange(0, FEW), listed)
        choice = tl.maximum(at - 1, 0)
        place = choice // USED // routers * stride + choice // USED % routers * 2 * USED
        expert = tl.load(choices + place + choice % USED).to(tl.int32)
        _send(request + at, tl.where(at == 0, header, expert), number)
    for row in range(rows):
        for start in range(0, width, BLOCK):
            column = tl.minimum(start + tl.arange(0, BLOCK), width - 1)
            target = request + 1 + listed + row * width + column
            _send(target, tl.load(x + row * stride + column), number)
    for start in range(0, slots_start + rows * USED, FEW):
        at = tl.minimum(start + tl.arange(0, FEW), slots_start + rows * USED - 1)
        pair = tl.maximum(at - slots_start, 0)
        expert = tl.load(choices + pair // USED * stride + pair % USED).to(tl.int32)
        data = _receive(mailbox + REPLY + at, number % TAGS + 1)
        tl.store(reply + tl.where(at < slots_start, at, slots_start + expert), data)
    tl.debug_barrier()
    tl.store(requests, number)


@triton.jit
def fetch(reply: tensor, AHEAD: constexpr, BLOCK: constexpr) -> None:
    """Do a reply's moves from pinned RAM, `BLOCK` int64 at a time: those for now, or `AHEAD`."""
    first, last = tl.full((), 0, tl.int64), tl.load(reply + MOVES_NOW)
    if AHEAD:
        first, last = last, last + tl.load(reply + MOVES_AHEAD)
    words: constexpr = tl.pointer_type(tl.int64)
    for move in range(first, last):
        line = reply + MOVES + MOVE_WORDS * move
        source = tl.multiple_of(tl.load(line).to(words), 16)
        target = tl.multiple_of(tl.load(line + 1).to(words), 16)
        count = tl.load(line + 2) // 128 * 16  # Slots are whole pages.
        for start in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
            at = start + tl.arange(0, BLOCK)
            tl.store(target + at, tl.load(source + at, at < count, volatile=True), at < count)


@triton.jit
def fetch_by_claims(orders: tensor, moves_left: tensor, BLOCK: constexpr) -> None:
    """Do a prompt's moves ahead, which all have one size. Each program claims its next block.

    Programs get unequal shares of the link, so with fixed parts a few would finish long after the
    rest, and could not fill it.
    """
    lines = orders + MOVES + MOVE_WORDS * tl.load(orders + MOVES_NOW)
    moves, count = tl.load(orders + MOVES_AHEAD), tl.load(lines + 2) // 128 * 16
    blocks, claim = tl.cdiv(count, BLOCK), tl.atomic_add(orders + CLAIMED, 1, sem="relaxed")
    words: constexpr = tl.pointer_type(tl.int64)
    while claim < moves * blocks:
        move, block = claim // blocks, claim % blocks
        source = tl.multiple_of(tl.load(lines + MOVE_WORDS * move).to(words), 16)
        target = tl.multiple_of(tl.load(lines + MOVE_WORDS * move + 1).to(words), 16)
        at = block * BLOCK + tl.arange(0, BLOCK)
        data = tl.load(source + at, at < count, volatile=True)
        claim = tl.atomic_add(orders + CLAIMED, 1, sem="relaxed")  # While the data is on its way
        tl.store(target + at, data, at < count)
        if block == 0:
            _send(moves_left, (moves - move - 1).to(tl.int32), tl.full((), 0, tl.int64))


@triton.jit
def wait_for_cpu(mailbox: tensor, reply: tensor) -> None:
    """Spin until the CPU has multiplied its share of the last request, if it has one."""
    number, seen = tl.load(reply + AWAITED), tl.full((), 0, tl.int64)
    while seen < number:
        seen = tl.load(mailbox + COMPUTED, volatile=True)


@triton.jit(do_not_specialize=["choices", "ranks", "firsts"])
def exchange_rows(
    x: tensor, x_stride: tensor, width: tensor, choices: tensor, ranks: tensor, stride: tensor,
    firsts: tensor, on_host: tensor, ADDS: constexpr, USED: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Copy a row to the host for each of its experts that the CPU takes, or add their results."""
    row = tl.program_id(0).to(tl.int64)
    for place in range(USED):
        first = tl.load(firsts + tl.load(choices + row * stride + place).to(tl.int32))
        if first >= 0:
            theirs = on_host + (first + tl.load(ranks + row * stride + place).to(tl.int64)) * width
            weight = tl.load(choices + row * stride + USED + place)
            for start in range(0, width, BLOCK):
                columns = start + tl.arange(0, BLOCK)
                own, inside = x + row * x_stride + columns, columns < width
                if ADDS:
                    result = tl.load(theirs + columns, inside, volatile=True)
                    tl.store(own, tl.load(own, inside) + weight * result, inside)
                else:
                    tl.store(theirs + columns, tl.load(own, inside), inside)
            tl.debug_barrier()

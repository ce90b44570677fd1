"""How work is cut into programs, from the card's properties and the shapes alone.

Nothing here depends on where a weight lives, so neither does any result.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from noria.formats.tensor_types import EXL2, TensorType
from noria.kernels.codebooks import GRID_TYPES
from noria.kernels.triton.scratch import SPLIT_ROWS

TALL_TYPES = (*GRID_TYPES, "Q2_K", "Q3_K")
STRIP_WARPS, TALL_REGISTERS = 4, 128
"""The warps that share a strip of a tall product, and the registers of each of their threads."""
_TALL_WARPS = 16
"""As many as a multiprocessor has those registers for."""


class Method(NamedTuple):
    """How products of up to `rows` rows are done."""

    rows: int
    expands: bool
    """Expand to fp16 for cuBLAS, instead of decoding in registers."""
    int8: bool
    """Quantised weights meet int8 activations. Float weights still go by `expands`."""


@dataclass(frozen=True)
class Card:
    """What tiling needs to know of a GPU: its size, and its fastest method at each row count."""

    multiprocessors: int
    methods: tuple[Method, ...]

    def method(self, rows: int) -> Method:
        return next((each for each in self.methods if rows <= each.rows), self.methods[-1])


class OneRowTile(NamedTuple):
    """The launch shape of a matrix-vector product: the weight rows and groups at a time."""

    rows: int
    lanes: int
    threads_per_lane: int = 1

    @property
    def warps(self) -> int:
        return self.lanes * self.threads_per_lane // 32


class TallTile(NamedTuple):
    """The launch shape of a product in `tall.py`."""

    rows: int
    """Of each warp in a strip."""
    prefetches: int
    """For each row in a turn. More take L2's time, and fewer leave gaps."""
    warps: int
    strips: int
    programs: int


class ManyRowsTile(NamedTuple):
    """The launch shape of a matrix-matrix product. `many_rows_tile` explains the fields."""

    strips: int
    octets: int
    splits: int
    warps: int


class AttentionTile(NamedTuple):
    """The launch shape of attention. `splits` programs divide a sequence's keys."""

    queries: int
    keys: int
    splits: int
    warps: int
    stages: int


def _previous_pow2(value: float, most: int) -> int:
    return min(1 << max(int(value).bit_length() - 1, 0), most)


def next_pow2(value: int) -> int:
    """The smallest power of two that is at least `value`."""
    return 1 << (value - 1).bit_length()


def one_row(card: Card, outputs: int, inputs: int, kind: TensorType) -> OneRowTile:
    """The tile of a matrix-vector product: a warp for two rows, or more to fill the card."""
    rows_each = outputs / card.multiprocessors
    if kind == EXL2:  # A program has 32 rows, so the card is filled by splitting their inputs.
        return OneRowTile(32, max(_previous_pow2(min(3072 / rows_each, inputs / 64), 64), 4), 16)
    if rows_each < 24 and inputs >= 8192:
        return OneRowTile(2, 128)
    # Under three bits a weight, instructions are the limit, and more rows share those for `x`.
    return OneRowTile(4 if rows_each >= 100 and 8 * kind.bytes_for(inputs) < 3 * inputs else 2, 32)


def tall(
    card: Card, outputs: Sequence[int], inputs: int, kind: TensorType, has_experts: bool
) -> TallTile | None:
    """The strips in which these matrices take least time, or None if `one_row` suits them better.

    The card works through them in rounds, in each of which the operand costs about one more row.
    """
    heights = range(min(min(outputs) // STRIP_WARPS, 8), 1, -1)
    if kind.name not in TALL_TYPES or sum(outputs) < 24 * card.multiprocessors or not heights:
        return None
    if kind.name == "Q2_K" and inputs < 2048:  # It is cheap to decode, so only long rows gain.
        return None
    strips = {n: sum(math.ceil(count / (STRIP_WARPS * n)) for count in outputs) for n in heights}
    at_once = card.multiprocessors * _TALL_WARPS // STRIP_WARPS
    rows = min(heights, key=lambda n: math.ceil(strips[n] / at_once) * (n + 1))
    # The kernel that fetches experts may hold a part of any multiprocessor, so programs beside it
    # are smaller, and do not count on all starting at once.
    warps = _TALL_WARPS // 2 if has_experts else _TALL_WARPS
    programs = math.ceil(strips[rows] * STRIP_WARPS / warps)
    return TallTile(
        rows, 3 if kind.name in GRID_TYPES else 4, warps, strips[rows],
        programs if has_experts else min(programs, card.multiprocessors),
    )  # fmt: skip


def many_rows(card: Card, outputs: int, inputs: int, tokens: int) -> ManyRowsTile:
    """The tile of a matrix-matrix product.

    Where rows are many, warps share their activations; where few, they split the inputs.
    """
    rows_each = outputs * math.ceil(tokens / 32) / card.multiprocessors
    octets = 1 if tokens <= 8 else 2 if tokens <= 16 or rows_each < 24 else 4
    strips = 2 if tokens > 32 and rows_each >= 200 else 1
    warps = 2 if rows_each >= 100 and octets > 1 else 1
    is_sparse = rows_each < 32 and (inputs >= 8192 or octets == 1)
    splits = math.gcd(math.ceil(inputs / 128), 8 if is_sparse else 4 // warps)
    return ManyRowsTile(strips, octets, splits, warps)


def expert_tokens(rows: int, share: float) -> int:
    """The rows in a tile of one expert. Spare ones are nearly free, and a second tile is not."""
    return 1 if rows == 1 else 8 if rows * share <= 5 else 16 if rows * share <= 12 else 32


def expert_rows(inputs: int, tokens: int, *, is_tall: bool) -> ManyRowsTile:
    """The tile of an expert's product. Tall tiles fill the card without splitting their inputs."""
    warps = 2 if tokens > 8 else 1
    splits = 1 if is_tall else math.gcd(math.ceil(inputs / 128), 4 // warps)
    return ManyRowsTile(2 if is_tall else 1, tokens // 8, splits, warps)


def attention(
    card: Card, rows: int, longest: int, segments: int, heads: int, kv_heads: int, head_dim: int
) -> AttentionTile:
    """The tile of an attention call, with keys split as far as that helps to fill the card."""
    sharing = longest * heads // kv_heads
    queries = 16 if sharing <= 128 or head_dim > 512 else 64 if head_dim <= 256 else 32
    programs = math.ceil(sharing / queries) * segments * kv_heads
    splits = _previous_pow2(min(2 * card.multiprocessors / programs, SPLIT_ROWS / rows), 32)
    if head_dim > 256:  # More keys would not fit in an RTX 3090's shared memory.
        return AttentionTile(queries, 16, splits, 8, 1 if head_dim > 512 else 2)
    return AttentionTile(queries, 32 if head_dim > 128 else 64, splits, 4, 2)

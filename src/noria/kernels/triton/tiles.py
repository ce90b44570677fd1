"""How work is cut into programs, from the card's properties and the shapes alone.

Nothing here depends on where a weight lives, so neither does any result.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from noria.kernels.triton.scratch import SPLIT_ROWS


@dataclass(frozen=True)
class Card:
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one program may have."""
    fused_rows: int
    """Beyond this many rows, expanding to fp16 for cuBLAS beats decoding in registers."""

    @classmethod
    def of(cls, multiprocessors: int, shared_bytes: int) -> "Card":
        # Cards with this much shared memory also have memory fast enough to make expanding cheap.
        is_datacentre = shared_bytes > 128 * 1024
        return cls(multiprocessors, shared_bytes, 128 if is_datacentre else 512)


class OneRowTile(NamedTuple):
    rows: int
    lanes: int


class ManyRowsTile(NamedTuple):
    strips: int
    octets: int
    splits: int
    warps: int
    ahead: int


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    splits: int
    warps: int
    stages: int


def _power_below(value: float, most: int) -> int:
    return min(1 << max(int(value).bit_length() - 1, 0), most)


def power_above(value: int) -> int:
    return 1 << (value - 1).bit_length()


def one_row(card: Card, outputs: int, inputs: int, is_float: bool) -> OneRowTile:
    groups = inputs // 32
    lanes = next((n for n in (128, 64) if -groups % n <= groups // 6), 32)
    is_small = outputs * lanes < card.multiprocessors * 2048
    return OneRowTile(2 if is_float or is_small else 4, lanes)


def many_rows(card: Card, outputs: int, inputs: int, tokens: int) -> ManyRowsTile:
    octets = 1 if tokens <= 8 else 2 if tokens <= 16 else 4
    rows_each = outputs * math.ceil(tokens / (8 * octets)) / card.multiprocessors
    strips = 2 if octets > 1 and rows_each >= 30 else 1
    warps = _power_below(rows_each / (48 * strips), 2)
    splits = math.gcd(math.ceil(inputs / 128), 8 // warps)
    return ManyRowsTile(strips, octets, splits, warps, 1)


def attention(
    card: Card, rows: int, longest: int, segments: int, heads: int, kv_heads: int, head_width: int
) -> AttentionTile:
    sharing = longest * heads // kv_heads
    queries = 16 if sharing <= 128 else 64
    programs = math.ceil(sharing / queries) * segments * kv_heads
    splits = _power_below(min(2 * card.multiprocessors / programs, SPLIT_ROWS / rows), 32)
    return AttentionTile(queries, 32 if head_width > 128 else 64, splits, 4, 2)

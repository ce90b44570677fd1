"""The GPU back end's own memory. The planner asks before anything is imported or allocated."""

from typing import NamedTuple

from noria.base.units import MIB, round_up
from noria.kernels.interface import Limits

SLAB_SIDE = 8192
"""Weights are expanded for cuBLAS in slabs of at most this many rows and inputs."""
SPLIT_ROWS = 256
"""Attention splits its keys only while rows times splits stay within this."""
LIBRARY_BYTES = 48 * MIB
"""cuBLAS's workspace and the codebooks."""


class Scratch(NamedTuple):
    operand: int
    factors: int
    slab: int
    parts: int
    log_weights: int


def scratch_sizes(limits: Limits) -> Scratch:
    inputs, parts = round_up(limits.inputs, 128), max(limits.rows, SPLIT_ROWS) * limits.heads
    return Scratch(
        operand=round_up(limits.rows, 64) * inputs * 2,
        factors=inputs // 2,
        slab=min(inputs, SLAB_SIDE) ** 2 * 2,
        parts=parts * limits.head_width * 4,
        log_weights=parts * 4,
    )


def scratch_bytes(limits: Limits) -> int:
    return sum(scratch_sizes(limits)) + LIBRARY_BYTES

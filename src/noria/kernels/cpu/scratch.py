"""The memory that the CPU back end needs beyond its arguments."""

from noria.base.units import KIB, MIB, round_up
from noria.kernels.interface import Limits

GROUP = 32
"""Activations that share a scale."""
CODED_SPAN = 8 * GROUP
CODED_SPAN_BYTES = CODED_SPAN + 4 * 32
"""A byte for each input; then, for each group, its scale and three sums."""
FLOAT_SPAN = 64
FLOAT_SPAN_BYTES = 4 * FLOAT_SPAN

_STACK_BYTES = 128 * KIB
_CODE_BYTES = 4 * MIB


def widest_operand(limits: Limits) -> int:
    """The most columns that an operand can have."""
    return max(limits.inputs, limits.heads * limits.head_dim)


def operand_row_bytes(inputs: int) -> tuple[int, int]:
    """The sizes of one row in the operand's two forms: int8 codes and floats."""
    padded = round_up(inputs, CODED_SPAN)
    return padded // CODED_SPAN * CODED_SPAN_BYTES, padded // FLOAT_SPAN * FLOAT_SPAN_BYTES


def operand_bytes(limits: Limits) -> tuple[int, int]:
    """The sizes of the operand's two forms: int8 codes and floats."""
    coded, floats = operand_row_bytes(widest_operand(limits))
    return limits.rows * coded, limits.rows * floats


def all_operand_bytes(limits: Limits) -> int:
    """The size of the operand, and of its permuted copy where EXL2 needs one."""
    return sum(operand_bytes(limits)) * (2 if limits.permutes_inputs else 1)


def scratch_bytes(limits: Limits, threads: int) -> int:
    """An upper bound on the operand, the threads' stacks, and kernels with their recorded steps."""
    return all_operand_bytes(limits) + threads * _STACK_BYTES + _CODE_BYTES

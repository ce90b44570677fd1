"""In-place steps that only some model families take."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def norm(
    x: tensor, stride: tensor, weight: tensor, width: tensor, epsilon: tensor, BLOCK: constexpr
) -> None:
    columns = tl.arange(0, BLOCK)
    at = x + tl.program_id(0) * stride + tl.program_id(1) * width + columns
    values = tl.load(at, columns < width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / width + epsilon)
    tl.store(at, values * tl.load(weight + columns, columns < width), columns < width)


@triton.jit
def add(
    x: tensor, stride: tensor, other: tensor, other_stride: tensor, width: tensor, scale: tensor,
    BLOCK: constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = x + row * stride + columns, columns < width
    addend = scale * tl.load(other + row * other_stride + columns, inside)
    tl.store(at, tl.load(at, inside) + addend, inside)

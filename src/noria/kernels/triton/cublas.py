"""Products of many rows: weights are expanded to fp16 a slab at a time, and go to cuBLAS."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from noria.formats.tensor_types import EXL2
from noria.kernels.interface import Matrix
from noria.kernels.triton import operands, products
from noria.kernels.triton.decoders import DECODERS
from noria.kernels.triton.launcher import Launcher
from noria.kernels.triton.scratch import SLAB_SIDE
from noria.kernels.views import cached_views

_RUN: int = operands.RUN.value


class CublasProducts:
    """Multiplies by matrices whose outputs lie side by side. Small ones share a slab."""

    def __init__(self, launch: Launcher, slab: Tensor, row_scales: Tensor) -> None:
        self._launch, self._slab, self._row_scales = launch, slab, row_scales
        self._view = cached_views(Tensor.as_strided)

    def multiply(
        self, values: Tensor, matrices: Sequence[Matrix], out: Tensor, scale: float, add: bool
    ) -> None:
        """`values` holds an operand's rows in fp16."""
        (rows, outputs), width = out.shape, matrices[0].inputs
        scaled = (out, out.stride(0), outputs, self._row_scales)
        if add:  # What is there already is brought to the operand's scale, exactly.
            self._launch(operands.rescale, (rows,), *scaled, 1, 1024)
        all_runs = math.ceil(width / _RUN)
        run_step = math.ceil(all_runs / math.ceil(width / SLAB_SIDE))
        step = self._slab.numel() // (run_step * _RUN)
        step = step // 256 * 256 or step
        for first in range(0, outputs, step):
            last = min(first + step, outputs)
            target = out if step >= outputs else out[:, first:last]
            for run in range(0, all_runs, run_step):
                runs = min(run_step, all_runs - run)
                self._expand(matrices, range(first, last), run, runs)
                start = values.storage_offset() + run * _RUN
                part = self._view(values, (rows, runs * _RUN), (all_runs * _RUN, 1), start)
                weights = self._view(self._slab, (runs * _RUN, last - first), (1, runs * _RUN))
                if not self._launch.is_rehearsing:
                    _product_in_fp32(part, weights, target, scale, add or run > 0)
        self._launch(operands.rescale, (rows,), *scaled, 0, 1024)

    def _expand(self, matrices: Sequence[Matrix], wanted: range, run: int, runs: int) -> None:
        """Fill the slab with some runs of the `wanted` rows, which count through all matrices."""
        start = 0
        for matrix in matrices:
            first, last = max(wanted.start, start), min(wanted.stop, start + matrix.outputs)
            if first < last:
                lut, row_bytes, groups = self._launch.matrix_layout(matrix)
                # Threads follow the memory.
                tile, lanes = (64, 4) if matrix.type == EXL2 else (8, 32)
                grid = math.ceil(4 * runs / lanes), math.ceil((last - first) / tile)
                self._launch(
                    products.expand, grid,
                    matrix.data.data_ptr() + (first - start) * row_bytes, lut, row_bytes, groups,
                    last - first, run, runs,
                    self._slab.data_ptr() + (first - wanted.start) * runs * _RUN * 2,
                    *DECODERS[matrix.type.name], tile, lanes,
                )  # fmt: skip
            start += matrix.outputs


def _product_in_fp32(x: Tensor, weights: Tensor, out: Tensor, scale: float, add: bool) -> None:
    if x.is_cuda:
        torch.addmm(out, x, weights, torch.float32, beta=int(add), alpha=scale, out=out)
    else:  # Triton's interpreter
        out.addmm_(x.float(), weights.float(), beta=int(add), alpha=scale)

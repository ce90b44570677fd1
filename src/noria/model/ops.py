"""The operations that blocks are made of, with the workspace and weight vectors that they use."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noria.formats.checkpoint import TensorInfo
from noria.formats.config import Config
from noria.formats.reading import read_vector
from noria.kernels.interface import Backend, Matrix
from noria.kernels.views import cached_views
from noria.model.adapters import LowRank
from noria.planning.capacity import Workspace
from noria.planning.plan import Plan


class Ops:
    """Projections and norms by tensor name, so that each gets its bias and its LoRA adapters."""

    def __init__(self, plan: Plan, backend: Backend[Any], sizes: Workspace) -> None:
        self.backend, self.config = backend, plan.checkpoint.config
        self._device = device = torch.device(plan.device.name)
        self.intermediate = memory = torch.empty(sizes.intermediate, device=device)
        self.intermediate_rows = cached_views(
            lambda rows, width: memory[: rows * width].view(-1, width)
        )
        """The start of `intermediate`, as so many rows of some width."""
        self.branch = torch.empty(sizes.branch, device=device).view(-1, self.config.width)
        self.adapters = LowRank(plan.adapters, sizes.low_rank, plan.capacity.pass_rows, device)
        vectors = (info for info in plan.layout.vectors if len(info.shape) == 1)
        self.vectors = {info.name: self._load_vector(info) for info in vectors}

    def project(
        self,
        operand: Any,
        matrices: Mapping[str, Matrix],
        out: Tensor,
        scale: float = 1.0,
        *,
        add: bool = False,
    ) -> None:
        """Write or add the products with these matrices to `out`, side by side."""
        self.backend.multiply(operand, list(matrices.values()), out, scale=scale, add=add)
        self.adapters.apply(self.backend, operand, matrices, out, scale)
        column = 0
        for name, matrix in matrices.items():
            if (bias := self.vectors.get(name + ".bias")) is not None:
                self.backend.add(out[:, column : column + matrix.outputs], bias, scale)
            column += matrix.outputs

    def normed(self, x: Tensor, norm: str, out: Tensor | None = None) -> Any:
        """The RMS norm of `x`, as the operand of the next projection, and also in any `out`."""
        return self.backend.normed(x, self.vectors[norm + ".weight"], self.config.norm_epsilon, out)

    def norm(self, x: Tensor, norm: str, out: Tensor, step: int = 1) -> None:
        """Write the RMS norm of `x` to `out`, as `Backend.norm` does."""
        self.backend.norm(x, self.vectors[norm + ".weight"], self.config.norm_epsilon, out, step)

    def _load_vector(self, info: TensorInfo) -> Tensor:
        return load_vector(info, self.config).to(self._device)


def load_vector(info: TensorInfo, config: Config) -> Tensor:
    """A weight vector as fp32 in RAM, with the offset that a norm's stored weights may lack."""
    has_offset = info.name.endswith("norm.weight") and ".ssm_" not in info.name
    offset = config.norm_offset if has_offset else 0.0
    return torch.from_numpy(read_vector(info) + np.float32(offset))

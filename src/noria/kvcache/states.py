"""The tensors of recurrent state, for the blocks of one pipeline stage."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from noria.kernels.interface import PATH_WIDTH, Backend, Recurrence
from noria.planning.capacity import convolved_rows
from noria.planning.plan import Plan
from noria.streaming.store import WeightStore


class States(Protocol):
    """One stage's share of every slot of state, whether that stage is in this process or not."""

    def copy_state(self, source: int | None, target: int) -> None:
        """Overwrite one slot with another, or with the state before any token."""

    def replay(self, slot: int, log_row: int, depth: int) -> None:
        """Advance a slot by the path that ends at this row of the last pass's trees."""

    def read_state(self, slot: int, buffer: int | None) -> list[Tensor]:
        """A copy of each block's share of a slot: in new RAM, or in this numbered pinned buffer."""

    def write_state(self, slot: int, shares: Sequence[Tensor]) -> None:
        """Fill a slot from what `read_state` gave."""


class RecurrentStates:
    """The slots of recurrent state on one device, and the log of the last pass's trees."""

    def __init__(
        self, plan: Plan, backend: Backend[Any], weights: WeightStore, vectors: Mapping[str, Tensor]
    ) -> None:
        config, capacity = plan.checkpoint.config, plan.capacity
        self._device, self._backend, self._blocks = plan.device, backend, config.recurrent_blocks
        self._weights, self._buffers = weights, dict[int, Tensor]()
        if not (shape := config.state_shape):
            return
        layers, rows, device = len(self._blocks), capacity.log_rows, plan.device.name
        scratch_rows = convolved_rows(config, capacity)
        constants = torch.zeros(layers, shape.constants_size, device=device)
        for own, block in zip(constants, self._blocks, strict=True):
            taps, *others = (
                vectors[f"{config.blocks[block].prefix}ssm_{role}.weight"]
                for role in ("conv1d", "a", "dt", "norm")
            )
            joined = torch.cat([taps.view(-1, shape.taps).T.ravel(), *others])
            own[: len(joined)] = joined
        self._recurrence = Recurrence(
            shape,
            torch.zeros(capacity.states, layers, shape.size, device=device),
            constants,
            torch.zeros(layers, rows, shape.log_width, dtype=torch.float16, device=device),
            torch.zeros(rows, PATH_WIDTH, dtype=torch.int32, device=device),
            torch.zeros(scratch_rows, shape.log_width, dtype=torch.float16, device=device),
            config.norm_epsilon,
        )

    def of_block(self, block: int) -> tuple[Recurrence, int]:
        """The tensors as the kernels take them, and the index of one block in them."""
        return self._recurrence, self._blocks.index(block)

    def copy_state(self, source: int | None, target: int) -> None:
        states = self._recurrence.states
        states[target] = 0 if source is None else states[source]

    def replay(self, slot: int, log_row: int, depth: int) -> None:
        with self._device.current():
            self._backend.replay(self._recurrence, slot, log_row, depth)

    def read_state(self, slot: int, buffer: int | None) -> list[Tensor]:
        state = self._recurrence.states[slot]
        if buffer is None:
            return list(state.to("cpu", copy=True))
        if buffer not in self._buffers:
            memory = self._weights.pinned_buffer(state.nbytes)
            self._buffers[buffer] = memory.view(state.dtype).view(state.shape)
        return list(self._buffers[buffer].copy_(state))

    def write_state(self, slot: int, shares: Sequence[Tensor]) -> None:
        for target, share in zip(self._recurrence.states[slot], shares, strict=True):
            target.copy_(share)

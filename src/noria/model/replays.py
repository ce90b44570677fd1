"""Work that repeats with the same shapes is captured, and from then on replayed."""

from collections.abc import Callable, Hashable
from typing import Any

from noria.kernels.interface import Backend

MOST_KEPT = 96
"""Batches come in many shapes. The one used longest ago is forgotten."""


class Replays:
    def __init__(self, backend: Backend[Any], *, torch_ops: bool = False) -> None:
        self._backend, self._torch_ops = backend, torch_ops
        self._captured: dict[Hashable, Callable[[], None] | None] = {}

    def run(self, key: Hashable, work: Callable[[], None]) -> None:
        """Equal keys promise the same calls on the same tensors."""
        if key not in self._captured:
            work()
            replay = None
        else:
            replay = self._captured.pop(key) or self._backend.capture(
                work, torch_ops=self._torch_ops
            )
            replay()
        self._captured[key] = replay
        if len(self._captured) > MOST_KEPT:
            del self._captured[next(iter(self._captured))]

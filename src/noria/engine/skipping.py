"""`--skip-threshold`: which layers go, and the model that is left."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from noria.base.errors import NoriaError
from noria.base.units import format_size
from noria.engine.altered import Altered
from noria.formats.checkpoint import Checkpoint
from noria.planning.adapters import Adapters

T = TypeVar("T")


@dataclass(frozen=True)
class Skipping:
    whole: Checkpoint
    threshold: float
    similarities: Mapping[int, float]
    """Of the layers that may go."""

    def __post_init__(self) -> None:
        depth = len(self.whole.config.layers)
        if len(self.skipped) > depth // 2:
            one_too_many = sorted(self.similarities.values(), reverse=True)[depth // 2]
            raise NoriaError(
                f"--skip-threshold {self.threshold} would leave out {len(self.skipped)} of the "
                f"{depth} layers of {self.whole.name}, and no model makes sense without most of "
                f"them. Raise it above {one_too_many + 0.00005:.4f}; {self._first_to_go()}."
            )

    @property
    def skipped(self) -> tuple[int, ...]:
        return tuple(n for n, cosine in self.similarities.items() if cosine >= self.threshold)

    @property
    def checkpoint(self) -> Checkpoint:
        if not self.skipped:
            return self.whole
        config, tensors = self.whole.config, self._renumbered(self.whole.tensors)
        return replace(
            Altered.of(self.whole),
            config=replace(config, layers=tuple(config.layers[n] for n in self._kept)),
            tensors={name: replace(info, name=name) for name, info in tensors.items()},
            skipped=self.skipped,
        )

    def adapters(self, whole: Adapters) -> Adapters:
        return replace(whole, updates=self._renumbered(whole.updates))

    def report(self) -> str:
        option = f"--skip-threshold {self.threshold}"
        if not self.skipped:
            return f"{option} skips nothing, so the output is unchanged: {self._first_to_go()}."
        before, after = (
            sum(info.size for info in each.tensors.values())
            for each in (self.whole, self.checkpoint)
        )
        return (
            f"{option} changes the output: it leaves out {len(self.skipped)} of "
            f"{len(self.whole.config.layers)} layers ({', '.join(map(str, self.skipped))}), "
            f"which saves {format_size(before - after)} of {format_size(before)}."
        )

    @property
    def _kept(self) -> Sequence[int]:
        return sorted(set(range(len(self.whole.config.layers))).difference(self.skipped))

    def _first_to_go(self) -> str:
        return f"the first layer goes at {math.floor(max(self.similarities.values()) * 1e4) / 1e4}"

    def _renumbered(self, table: Mapping[str, T]) -> dict[str, T]:
        """A table by tensor name, without the skipped layers and with no gap where they were."""
        numbers = {str(old): new for new, old in enumerate(self._kept)}
        renumbered = {}
        for name, value in table.items():
            match name.split(".", 2):
                case ["blk", layer, rest]:
                    if layer in numbers:
                        renumbered[f"blk.{numbers[layer]}.{rest}"] = value
                case _:
                    renumbered[name] = value
        return renumbered

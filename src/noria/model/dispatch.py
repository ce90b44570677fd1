"""What the link and the CPU each do about missed experts. A pure policy over estimated times."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

LAYER_GAP = 150e-6
"""Seconds from the end of one layer's experts to the next layer's choice."""


@dataclass
class Dispatcher:
    link_rate: float
    cpu_rate: float | None = None
    """Bytes a second for one row. None where the CPU may not help."""
    row_cost: float = 0.0
    """What each further row adds on the CPU, as a share of the first."""
    accuracy: float = 0.8
    """How many of the absent experts that were foreseen were then chosen."""
    _link_free: float = 0.0
    _cpu_seconds: float = 0.0
    _layer_done: float = 0.0

    def divide(self, now: float, size: int, misses: Iterable[tuple[int, int]]) -> list[int]:
        """Of (key, rows), the keys that the CPU would finish sooner. The link takes the others."""
        self._link_free, self._cpu_seconds = max(self._link_free, now), 0.0
        self._layer_done, for_cpu = self._link_free, []
        for key, rows in sorted(misses, key=lambda miss: miss[1]):
            by_link = self._link_free + size / self.link_rate
            on_cpu = size / self.cpu_rate * (1 + self.row_cost * (rows - 1)) if self.cpu_rate else 0
            if on_cpu and now + self._cpu_seconds + on_cpu < by_link:
                self._cpu_seconds += on_cpu
                for_cpu.append(key)
            else:
                self._link_free = by_link
        self._layer_done = max(self._link_free, now + self._cpu_seconds)
        return for_cpu

    def room_ahead(self, size: int) -> int:
        """How many guesses gain more by their head start than a wrong one would hold up."""
        idle = self._layer_done + LAYER_GAP - self._link_free
        return max(math.floor(idle * self.link_rate / size + self.accuracy), 0)

    def note_moved(self, size: int) -> None:
        self._link_free += size / self.link_rate

    def note_guesses(self, right: int, made: int) -> None:
        self.accuracy += (right - self.accuracy * made) / (made + 200)

    def note_cpu_seconds(self, seconds: float) -> None:
        """Other programs come and go. One bad time moves the estimate only a little."""
        assert self.cpu_rate
        self.cpu_rate *= min(max(self._cpu_seconds / seconds, 0.5), 2) ** 0.03

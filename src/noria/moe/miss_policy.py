"""What the link and the CPU each do about missed experts. A pure policy over estimated times."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

DEVICE_TAIL = 100e-6
"""Seconds from the arrival of a layer's last expert to the next layer's choice."""
PREFILL_WEIGHT = 0.2
"""How far one layer of a prompt moves an estimate, as the `weight` of `nudged`."""
SMALL_EXPERT = 16e6
"""Bytes below which ordering an expert, or a disk's first byte, takes as long as moving it."""


def nudged(estimate: float, ratio: float, weight: float = 0.03) -> float:
    """Other programs come and go, so one odd time moves an estimate only a little."""
    return float(estimate * min(max(ratio, 0.5), 2) ** weight)


@dataclass
class MissPolicy:
    """Divides a layer's missed experts between the link and the CPU, and sizes prefetches."""

    link_rate: float
    cpu_rate: float | None = None
    """Bytes a second for one row. None where the CPU may not help."""
    row_cost: float = 0.0
    """What each further row adds on the CPU, as a share of the first."""
    host_seconds: float = 200e-6
    """Python's own time in a layer. The same thread leads the CPU's products."""
    accuracy: float = 0.8
    """How many of the absent experts that were foreseen were then chosen."""
    _now: float = 0.0
    _link_free: float = 0.0
    _arrival: float = 0.0
    _cpu_seconds: float = 0.0

    def divide(self, now: float, size: int, misses: Iterable[tuple[int, int]]) -> list[int]:
        """Of (key, rows), the keys that the CPU would finish sooner. The link takes the others."""
        self._now, self._link_free, self._cpu_seconds = now, max(self._link_free, now), 0.0
        for_cpu = []
        for key, rows in sorted(misses, key=lambda miss: miss[1]):
            by_link = self._link_free + size / self.link_rate
            own = size / self.cpu_rate * (1 + self.row_cost * (rows - 1)) if self.cpu_rate else 0
            if own and self._host_free + own < by_link:
                self._cpu_seconds += own
                for_cpu.append(key)
            else:
                self._link_free = by_link
        self._arrival = self._link_free
        return for_cpu

    @property
    def has_time_to_wait(self) -> bool:
        """Whether the misses take so long that the hits deserve a launch of their own."""
        return self._arrival > self._now + self.host_seconds

    def room_ahead(self, size: int) -> int:
        """How many guesses gain more by their head start than a wrong one would hold up."""
        idle = max(self._arrival, self._host_free) + DEVICE_TAIL - self._link_free
        return max(math.floor(idle * self.link_rate / size + self.accuracy), 0)

    def note_moved(self, now: float, size: int) -> None:
        self._link_free = max(self._link_free, now) + size / self.link_rate

    def note_guesses(self, right: int, made: int) -> None:
        self.accuracy += (right - self.accuracy * made) / (made + 200)

    def note_cpu_seconds(self, seconds: float) -> None:
        assert self.cpu_rate
        self.cpu_rate = nudged(self.cpu_rate, self._cpu_seconds / seconds)
        self._cpu_seconds = seconds

    def note_layer_seconds(self, seconds: float) -> None:
        own = (seconds - self._cpu_seconds) / self.host_seconds
        self.host_seconds = nudged(self.host_seconds, own)

    @property
    def _host_free(self) -> float:
        return self._now + self.host_seconds + self._cpu_seconds

"""Seconds as a function of size, learnt from the work itself."""

import bisect
from collections import deque

_TRUSTED_AFTER = 3
"""The first runs of a size may include compiling or capturing it."""


class Timings:
    def __init__(self) -> None:
        self._samples: dict[int, deque[float]] = {}
        self._sizes: list[int] = []
        self._seconds: list[float] = []

    def __bool__(self) -> bool:
        return bool(self._sizes)

    @property
    def largest(self) -> int:
        return self._sizes[-1]

    def record(self, size: int, seconds: float) -> None:
        self._samples.setdefault(size, deque(maxlen=5)).append(seconds)
        self._sizes, self._seconds = [], []
        for each in sorted(self._samples):
            best = min(self._samples[each])
            # Work is no slower than doing a smaller size several times over...
            if self._sizes:
                best = min(best, self._seconds[-1] * each / self._sizes[-1])
            self._sizes.append(each)
            self._seconds.append(best)
        # ...nor than a larger size; and a size gets the benefit of the doubt until it is trusted.
        for index in reversed(range(len(self._sizes) - 1)):
            self._seconds[index] = min(self._seconds[index : index + 2])
            if index and len(self._samples[self._sizes[index]]) < _TRUSTED_AFTER:
                between = self._on_line(index - 1, index + 1, self._sizes[index])
                self._seconds[index] = min(self._seconds[index], between)

    def __call__(self, size: int) -> float:
        """Outside what was measured the estimate is hopeful, so that it gets measured."""
        index = bisect.bisect_left(self._sizes, size)
        if index == 0:
            return self._seconds[0] * max(size / self._sizes[0], 0.7)
        if index < len(self._sizes):
            return self._on_line(index - 1, index, size)
        return self._on_line(0, index - 1, size) if index > 1 else self._seconds[0]

    def _on_line(self, first: int, second: int, size: int) -> float:
        slope = (self._seconds[second] - self._seconds[first]) / (
            self._sizes[second] - self._sizes[first]
        )
        return self._seconds[first] + max(slope, 0.0) * (size - self._sizes[first])

"""Lists of numbers as ranges of consecutive ones."""

from collections.abc import Iterable
from itertools import groupby


def consecutive_ranges(numbers: Iterable[int]) -> list[range]:
    """The fewest ranges that give these numbers, in their order."""
    runs = (list(run) for _, run in groupby(enumerate(numbers), lambda each: each[1] - each[0]))
    return [range(run[0][1], run[-1][1] + 1) for run in runs]


def range_names(numbers: Iterable[int]) -> list[str]:
    """Each of those ranges as people write it, such as `1-3` or `7`."""
    ranges = consecutive_ranges(numbers)
    return [f"{each[0]}-{each[-1]}" if len(each) > 1 else str(each[0]) for each in ranges]

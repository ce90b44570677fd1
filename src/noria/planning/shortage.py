"""Which budgets to raise, and how far, where only planning again can tell."""

from bisect import bisect_left
from collections.abc import Callable

from noria.base.units import MIB, as_budget, parse_size

_AMPLE = 1 << 42


def least_options(fits: Callable[..., bool]) -> str:
    """Options within 3% of the least that work. `fits` takes `vram`, `ram` or both, in bytes."""
    pairs = (("vram", "ram"), ("ram", "vram"))
    short = [name for name, other in pairs if not fits(**{other: _AMPLE})]
    least, options = dict.fromkeys(short or ["vram"], _AMPLE), []
    ladder = [as_budget(round(MIB * 1.03**step)) for step in range(500)]
    for name in least:
        first = bisect_left(ladder, True, key=lambda at: fits(**least | {name: parse_size(at)}))
        size = ladder[min(first, len(ladder) - 1)]
        least[name] = parse_size(size)
        options.append(f"--{name} {size}")
    return " ".join(options)

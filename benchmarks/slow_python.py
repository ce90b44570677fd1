"""Run a command of noria's as on a PC whose Python is half as fast.

    mkfifo SWITCH; python benchmarks/slow_python.py SWITCH serve MODEL

It runs at full speed until someone reads SWITCH, which gives the measured slowdown. From then on,
another thread holds the interpreter's lock for half of the time. Native code and the GPU run on.
"""

import ctypes
import runpy
import sys
import threading
import time
import timeit
from pathlib import Path

TURN_NS = 100_000
_SET_TIMER_SLACK = 29


def take_turns() -> None:
    holding, yielding = ctypes.PyDLL(None), ctypes.CDLL(None)
    holding.prctl(_SET_TIMER_SLACK, 1, 0, 0, 0)
    held = 0
    start = time.perf_counter_ns()
    while True:
        taken = time.perf_counter_ns()
        holding.usleep(TURN_NS // 1000)
        now = time.perf_counter_ns()
        held += now - taken
        # It gives way for as long as it has held the lock, less any waits to get it back.
        owed = min(2 * held - (now - start), TURN_NS)
        if owed < -10 * TURN_NS:
            start, held = now, 0
        yielding.usleep(max(owed, 0) // 1000)


def loop_seconds() -> float:
    return timeit.timeit("sum(n * n for n in range(1000))", number=2000)


def slow_down_when_read(switch: Path) -> None:
    """A signal might be lost, since LLVM installs handlers of its own as kernels compile."""
    with switch.open("w") as reader:
        before = loop_seconds()
        sys.setswitchinterval(TURN_NS / 4e9)
        threading.Thread(target=take_turns, daemon=True).start()
        print(loop_seconds() / before, file=reader)


def main() -> None:
    switch = Path(sys.argv.pop(1))
    threading.Thread(target=slow_down_when_read, args=[switch], daemon=True).start()
    runpy.run_module("noria", run_name="__main__")


if __name__ == "__main__":
    main()

"""Run a command of noria's as on a PC whose Python is half as fast.

    python benchmarks/slow_python.py serve MODEL

It runs at full speed until it gets SIGUSR1, so one server can be timed both ways. From then on,
another thread holds the interpreter's lock for half of the time. Native code and the GPU run on.
"""

import ctypes
import runpy
import signal
import sys
import threading
import time
import timeit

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


def slow_down(*_: object) -> None:
    before = loop_seconds()
    sys.setswitchinterval(TURN_NS / 4e9)
    threading.Thread(target=take_turns, daemon=True).start()
    print(f"Python takes {loop_seconds() / before:.2f} times as long", file=sys.stderr)


def main() -> None:
    signal.signal(signal.SIGUSR1, slow_down)
    runpy.run_module("noria", run_name="__main__")


if __name__ == "__main__":
    main()

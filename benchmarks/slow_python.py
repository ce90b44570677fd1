"""Run a command of noria's as on a PC whose Python is half as fast.

    python benchmarks/slow_python.py SOCKET serve MODEL

While someone is connected to the Unix socket, another thread holds the interpreter's lock for half
of the time. Native code and the GPU run on. Each connection is sent the measured slowdown.
"""

import ctypes
import runpy
import socket
import sys
import threading
import time
import timeit

TURN_NS = 100_000
_SET_TIMER_SLACK = 29


def take_turns(stop: threading.Event) -> None:
    holding, yielding = ctypes.PyDLL(None), ctypes.CDLL(None)
    holding.prctl(_SET_TIMER_SLACK, 1, 0, 0, 0)
    held = 0
    start = time.perf_counter_ns()
    while not stop.is_set():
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


def slow_down_while_connected(switch: socket.socket) -> None:
    """A signal might be lost, since LLVM installs handlers of its own as kernels compile."""
    usual_interval = sys.getswitchinterval()
    while True:
        with switch.accept()[0] as connection:
            before, stop = loop_seconds(), threading.Event()
            sys.setswitchinterval(TURN_NS / 4e9)
            threading.Thread(target=take_turns, args=[stop], daemon=True).start()
            connection.sendall(str(loop_seconds() / before).encode())
            connection.recv(1)
            stop.set()
            sys.setswitchinterval(usual_interval)


def main() -> None:
    switch = socket.create_server(sys.argv.pop(1), family=socket.AF_UNIX)
    threading.Thread(target=slow_down_while_connected, args=[switch], daemon=True).start()
    runpy.run_module("noria", run_name="__main__")


if __name__ == "__main__":
    main()

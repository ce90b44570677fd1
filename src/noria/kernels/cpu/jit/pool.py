"""Threads that run steps, without the GIL."""

import ctypes
import threading
import weakref

from noria.kernels.cpu.jit import scheduler
from noria.kernels.cpu.jit.compiler import Compiler, Kernel
from noria.kernels.cpu.jit.scheduler import SharedState

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


class Pool:
    """A thread pool for compiled kernels. The caller of `run` counts among the `threads`."""

    def __init__(self, compiler: Compiler, threads: int) -> None:
        if threads < 1:
            raise ValueError(f"A pool cannot have {threads} threads.")
        self._state = state = SharedState(threads=threads, spin_ns=scheduler.HELPER_SPIN_NS)
        self._lead_code = compiler.kernel(scheduler.lead)
        self._lead = _Entry(self._lead_code.address)
        self._leading = threading.RLock()
        libc = ctypes.CDLL(None)
        libc.sem_init(state.work_came, 0, 0)
        libc.sem_init(state.work_ended, 0, 0)
        assist = compiler.kernel(scheduler.assist)
        helpers: list[threading.Thread] = []
        self.close = weakref.finalize(self, _shut_down, libc, state, helpers, self._leading)
        for _ in range(threads - 1):
            helper = threading.Thread(target=_help, args=(assist, state), name="noria-cpu")
            helper.daemon = True
            helper.start()
            helpers.append(helper)

    @property
    def addresses(self) -> tuple[int, int, int]:
        """For native code that leads in place of `run`: `lead`, the state, and its `next_step`."""
        state = ctypes.addressof(self._state)
        return self._lead_code.address, state, state + SharedState.next_step.offset

    def stay_awake(self, seconds: float) -> None:
        """Let the helpers wait this long for work before they sleep."""
        self._state.spin_ns = int(seconds * 1e9)

    def run(self, steps: bytes) -> None:
        """Run the steps in order, each on all threads."""
        state = self._state
        start = ctypes.c_void_p.from_buffer(ctypes.c_char_p(steps)).value or 0
        end = start + len(steps)
        with self._leading:
            state.next_step = start
            while state.next_step < end:
                if state.closing:
                    raise _closed()
                self._lead(ctypes.addressof(state), 0, end)


def _closed() -> BaseException:
    """A daemon that printed a traceback while Python exits could make it abort."""
    if threading.current_thread().daemon and not threading.main_thread().is_alive():
        return SystemExit()
    return RuntimeError("The CPU back end is closed.")


def _help(assist: Kernel, state: SharedState) -> None:
    _Entry(assist.address)(ctypes.addressof(state), 0, 0)


def _shut_down(
    libc: ctypes.CDLL,
    state: SharedState,
    helpers: list[threading.Thread],
    leading: "threading.RLock",
) -> None:
    """Afterwards no kernel runs, so memory may be freed. Python also calls this as it exits."""
    state.closing = 1
    for _ in helpers:
        libc.sem_post(state.work_came)
    with leading:
        for helper in helpers:
            helper.join()

"""Threads that run steps, without the GIL."""

import ctypes
import threading
import weakref

from noria.kernels.cpu.jit import scheduler
from noria.kernels.cpu.jit.compiler import Compiler, Kernel
from noria.kernels.cpu.jit.scheduler import Board

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


class Pool:
    """The caller of `run` is one of the `threads`."""

    def __init__(self, compiler: Compiler, threads: int) -> None:
        if threads < 1:
            raise ValueError(f"A pool cannot have {threads} threads.")
        self._board = board = Board(threads=threads)
        self._lead_code = compiler.kernel(scheduler.lead)
        self._lead = _Entry(self._lead_code.address)
        self._leading = threading.RLock()
        libc = ctypes.CDLL(None)
        libc.sem_init(board.work_came, 0, 0)
        libc.sem_init(board.work_ended, 0, 0)
        assist = compiler.kernel(scheduler.assist)
        helpers: list[threading.Thread] = []
        self.close = weakref.finalize(self, _dismiss, libc, board, helpers, self._leading)
        for _ in range(threads - 1):
            helper = threading.Thread(target=_help, args=(assist, board), name="noria-cpu")
            helper.daemon = True
            helper.start()
            helpers.append(helper)

    def run(self, steps: bytes) -> None:
        """Run the steps in order, each on all threads."""
        board = self._board
        start = ctypes.c_void_p.from_buffer(ctypes.c_char_p(steps)).value or 0
        end = start + len(steps)
        with self._leading:
            board.next_step = start
            while board.next_step < end:
                if board.closing:
                    raise _closed()
                self._lead(ctypes.addressof(board), 0, end)


def _closed() -> BaseException:
    """A daemon that printed a traceback while Python exits could make it abort."""
    if threading.current_thread().daemon and not threading.main_thread().is_alive():
        return SystemExit()
    return RuntimeError("The CPU back end is closed.")


def _help(assist: Kernel, board: Board) -> None:
    _Entry(assist.address)(ctypes.addressof(board), 0, 0)


def _dismiss(
    libc: ctypes.CDLL, board: Board, helpers: list[threading.Thread], leading: "threading.RLock"
) -> None:
    """Afterwards no kernel runs, so memory may be freed. Python also calls this as it exits."""
    board.closing = 1
    for _ in helpers:
        libc.sem_post(board.work_came)
    with leading:
        for helper in helpers:
            helper.join()

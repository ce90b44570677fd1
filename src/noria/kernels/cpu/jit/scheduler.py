"""The native half of the thread pool: one thread leads through the steps, and the others help.

A step ends when its units are done, not when every thread has seen it. So a helper that is asleep,
or has lost its core, holds nobody up unless it is in the middle of some units.
"""

import ctypes
import time

from noria.kernels.cpu.jit.compiler import STEP_BYTES
from noria.kernels.cpu.jit.ir import ADDRESS, I32, I64, SLOT_BYTES, Function, Like, Value

HELPER_SPIN_NS = 300_000
"""Long enough to bridge the Python between two calls, and short beside a wait for the disk."""
_LEADER_SPIN_NS = 200_000
_TURN_NS = 50_000_000
"""The leader returns to Python this often, which is when Ctrl-C is noticed."""
_LEADER_ASLEEP = 1 << 62

_SHARES_PER_THREAD = 4

_Semaphore = ctypes.c_int64 * 8
_Gap = ctypes.c_int64 * 15
"""Keeps a counter that all threads change apart from other data's cache lines."""


class SharedState(ctypes.Structure):
    """The counters and semaphores that the pool's threads share."""

    _fields_ = (
        ("unclaimed", ctypes.c_int64),
        ("after_unclaimed", _Gap),
        ("unfinished", ctypes.c_int64),
        ("after_unfinished", _Gap),
        ("step", ctypes.c_int64),
        ("shares", ctypes.c_int64),
        ("threads", ctypes.c_int64),
        ("spin_ns", ctypes.c_int64),
        ("sleepers", ctypes.c_int64),
        ("closing", ctypes.c_int64),
        ("next_step", ctypes.c_int64),
        ("work_came", _Semaphore),
        ("work_ended", _Semaphore),
    )


def lead(f: Function) -> None:
    """Run the steps from `next_step` up to the address `last`, or as many as fit in one turn."""
    deadline = _now_ns(f) + _TURN_NS
    with f.repeat() as steps:
        step = _at(f, "next_step").load(ADDRESS)
        units = step.item(I64, 1)
        alone = (units < 2) | _at(f, "threads").load(I64).equals(1)
        with f.when(alone):
            run_units(step, f.value(I64, 0), units)
        with f.when(alone ^ 1):
            _at(f, "step").store(step)
            shares = units.min(_at(f, "threads").load(I64) * _SHARES_PER_THREAD)
            _at(f, "shares").store(shares)
            _write(f, "unfinished", shares)
            _write(f, "unclaimed", shares)
            with f.when(_read(f, "sleepers") > 0), f.range(0, _change(f, "xchg", "sleepers", 0)):
                f.call(I32, "sem_post", _at(f, "work_came"))
            _work(f)
            _await_helpers(f)
        _at(f, "next_step").store(step + STEP_BYTES)
        steps.only_while((_at(f, "next_step").load(I64) < f.last) & (_now_ns(f) < deadline))


def lead_to_end(f: Function) -> None:
    """Lead through all steps from `start` to `end`, and store the time taken at `elapsed_ns`.

    Only the slots are read, so a foreign thread may call this as `void f(void *slots)`.
    """
    lead, state, next_step, start, end, elapsed_ns = f.arguments(
        lead=ADDRESS, state=ADDRESS, next_step=ADDRESS, start=I64, end=I64, elapsed_ns=ADDRESS
    )
    began = _now_ns(f)
    next_step.store(start)
    with f.repeat() as turns:
        turns.only_while(next_step.load(I64) < end)
        f.emit(f"call void {lead.name}({state}, i64 0, {end})")
    f.emit(f"store atomic {(_now_ns(f) - began).max(1)}, {elapsed_ns} release, align 8")


def assist(f: Function) -> None:
    """Help with every step until the pool closes."""
    with f.repeat() as life:
        life.only_while(_read(f, "closing").equals(0))
        _work(f)
        deadline = _now_ns(f) + _at(f, "spin_ns").load(I64)
        with f.repeat() as spin:
            with f.range(0, 64):
                spin.only_while(_read(f, "unclaimed") < 1)
                _pause(f)
            f.call(I32, "sched_yield")
            spin.only_while(_now_ns(f) < deadline)
        with f.when((_now_ns(f) > deadline) & (_read(f, "unclaimed") < 1)):
            # A step that starts just now is missed, and the next one brings the wake-up.
            _change(f, "add", "sleepers", 1)
            _sleep(f, "work_came")


def together(f: Function) -> None:
    """The units of the steps that follow this one, `each` of them apiece, as one step.

    Those steps have no units of their own, so the leader passes them by.
    """
    (each,) = f.arguments(each=I64)
    with f.range(f.first // each, (f.last - 1) // each + 1) as member:
        step = f.slots + ((member + 1) * STEP_BYTES - 2 * SLOT_BYTES)
        run_units(step, (f.first - member * each).max(0), (f.last - member * each).min(each))


def _work(f: Function) -> None:
    """Claim and do shares of the units while there are any: large ones first, and then small.

    A claim is one subtraction, which cannot fail and be tried again however many threads race.
    """
    done = f.variable(I64, 0)
    with f.repeat() as loop:
        loop.only_while(_read(f, "unclaimed") > 0)
        left = _change(f, "sub", "unclaimed", 1)
        loop.only_while(left > 0)
        # Only now is it safe to look at the step: it cannot end while this share is ours.
        step, shares = _at(f, "step").load(ADDRESS), _at(f, "shares").load(I64)
        units = step.item(I64, 1)
        first, last = (
            units - n - (units - shares) * n * n // (shares * shares) for n in (left, left - 1)
        )
        run_units(step, first, last)
        done.value += 1
    with f.when(done.value > 0):
        unfinished = _change(f, "sub", "unfinished", done.value) - done.value
        with f.when(unfinished.equals(_LEADER_ASLEEP)):
            f.call(I32, "sem_post", _at(f, "work_ended"))


def _await_helpers(f: Function) -> None:
    deadline = _now_ns(f) + _LEADER_SPIN_NS
    with f.repeat() as spin:
        spin.only_while((_read(f, "unfinished") > 0) & (_now_ns(f) < deadline))
        _pause(f)
    with f.when(_change(f, "add", "unfinished", _LEADER_ASLEEP) > 0):
        _sleep(f, "work_ended")


def run_units(step: Value, first: Value, last: Value) -> None:
    """Call the kernel of the step at an address, for the units `first..last - 1`."""
    kernel, slots = step.load(ADDRESS), step + 2 * SLOT_BYTES
    step.function.emit(f"call void {kernel.name}({slots}, {first}, {last})")


def _sleep(f: Function, semaphore: str) -> None:
    with f.repeat() as interrupted:
        interrupted.only_while(f.call(I32, "sem_wait", _at(f, semaphore)).differs(0))


def _pause(f: Function) -> None:
    if f.target.is_x86:
        f.do("llvm.x86.sse2.pause")
    else:
        f.do("llvm.aarch64.isb", f.value(I32, 15))


def _now_ns(f: Function) -> Value:
    clock = f.stack(2 * I64.bytes)
    f.call(I32, "clock_gettime", f.value(I32, time.CLOCK_MONOTONIC), clock)
    return clock.item(I64, 0) * 1_000_000_000 + clock.item(I64, 1)


def _at(f: Function, field: str) -> Value:
    offset: int = getattr(SharedState, field).offset
    return f.slots + offset


def _read(f: Function, field: str) -> Value:
    return f.compute(I64, f"load atomic i64, {_at(f, field)} acquire, align 8")


def _write(f: Function, field: str, value: Value) -> None:
    f.emit(f"store atomic {value}, {_at(f, field)} release, align 8")


def _change(f: Function, operation: str, field: str, operand: Like) -> Value:
    """Returns what the field held before."""
    return f.compute(I64, f"atomicrmw {operation} {_at(f, field)}, {f.value(I64, operand)} acq_rel")

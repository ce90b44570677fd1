import gc
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from noria.kernels.cpu.backend import CpuBackend
from noria.kernels.cpu.scratch import scratch_bytes

PATIENCE_S = 120

ENDLESS = """
import sys, threading, numpy as np
from noria.kernels.cpu import elementwise
from noria.kernels.cpu.jit.compiler import Compiler
from noria.kernels.cpu.jit.pool import Pool
from noria.kernels.cpu.jit.targets import host_targets
from noria.base.progress import silent

compiler = Compiler(host_targets()[0], silent)
pool, x = Pool(compiler, 3), np.zeros((64, 1 << 18), np.float32)
at, width = x.ctypes.data, x.shape[1]
step = compiler.kernel(elementwise.add).step(
    64, x=at, stride=width, other=at, other_stride=width, width=width, scale=1.0
)
steps = step * 400_000
pool.run(step)
print(flush=True)
"""


def helpers():
    return {thread for thread in threading.enumerate() if thread.name == "noria-cpu"}


def count_up(backend, steps):
    """Each step reads what the last wrote into other rows, so none may overlap, repeat or drop."""
    x, one = torch.zeros(40, 40), torch.ones(1600)

    def work():
        for _ in range(50):
            backend.add(x, one[:40])
            backend.add(x.view(16, 100), one[:100])

    replay = backend.capture(work)
    assert not x.any()
    for _ in range(steps // 100):
        replay()
    return x


def test_every_unit_runs_once_while_pools_compete_for_cores(backends):
    with ThreadPoolExecutor() as executor:
        for x in executor.map(count_up, backends, [30_000] * 3):
            assert (x == 30_000).all()


def test_a_capture_may_replay_another(backend):
    x, one = torch.zeros(2, 8), torch.ones(8)
    inner = backend.capture(lambda: backend.add(x, one))
    outer = backend.capture(lambda: (inner(), inner()))
    outer()
    backend.capture(lambda: None)()
    assert (x == 2).all()


def test_calls_run_again_after_a_capture_fails(backend):
    with pytest.raises(ZeroDivisionError):
        backend.capture(lambda: 1 / 0)
    x = torch.zeros(2, 8)
    backend.add(x, torch.ones(8))
    assert x.all()


def test_idle_helpers_sleep_and_work_wakes_them(limits):
    others = helpers()
    backend = CpuBackend(limits, 2)
    (helper,) = helpers() - others
    status = Path(f"/proc/self/task/{helper.native_id}/status")

    def sleeps_so_far():
        deadline = time.monotonic() + PATIENCE_S
        while time.monotonic() < deadline:
            before = status.read_text()
            time.sleep(0.02)
            if (
                "sleeping" in before
                and before.splitlines()[-2:] == status.read_text().splitlines()[-2:]
            ):
                return int(before.split("\nvoluntary_ctxt_switches:")[1].split()[0])
        raise AssertionError("the helper never slept")

    first = sleeps_so_far()
    count_up(backend, 100)
    assert sleeps_so_far() > first
    backend.close()


@pytest.mark.parametrize("closed", [True, False])
def test_helpers_end_with_their_back_end(limits, closed):
    others = helpers()
    backend = CpuBackend(limits, 3)
    own = helpers() - others
    assert len(own) == 2
    if closed:
        backend.close()
        with pytest.raises(RuntimeError, match="closed"):
            count_up(backend, 100)
    else:
        del backend
        gc.collect()
    assert not own & helpers()


def test_ctrl_c_interrupts_a_long_replay():
    script = ENDLESS + "pool.run(steps)"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as child:
        try:
            child.stdout.readline()
            time.sleep(0.2)
            child.send_signal(signal.SIGINT)
            _, errors = child.communicate(timeout=PATIENCE_S)
        finally:
            child.kill()
    assert "pool.py" in errors
    assert errors.strip().endswith("KeyboardInterrupt")


def test_python_exits_cleanly_in_the_middle_of_a_replay():
    """The first hook to be registered runs last, and gives the thread time to say something."""
    script = "import atexit; atexit.register(lambda: thread.join())\n" + ENDLESS
    script += "(thread := threading.Thread(target=pool.run, args=(steps,), daemon=True)).start()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=PATIENCE_S)
    assert (done.returncode, done.stderr) == (0, b"")


def test_scratch_bytes_bounds_the_allocations_and_needs_no_heavy_import(limits):
    limits = replace(limits, inputs=28_672)
    tracemalloc.start()
    CpuBackend(limits, 2).close()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert scratch_bytes(limits, 2) / 2 < peak < scratch_bytes(limits, 2)
    script = "import sys, noria.kernels.cpu.scratch\n"
    script += "assert not {'torch', 'llvmlite'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", script], check=True)

"""The two kinds of device. Describing one imports nothing heavy; using it does."""

import ctypes
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

import psutil

from noria.base.errors import NoriaError, warn
from noria.base.progress import Progress
from noria.kernels.interface import Backend, Limits
from noria.kernels.requirements import load_driver, missing_for_triton, unseen_gpu


@dataclass(frozen=True)
class Cpu:
    """The CPU as a device to run a model on."""

    threads: int
    name = "cpu"
    chunk_rows = 128
    """Longer passes are looped over inside each layer."""
    tree_rows = 64
    """The largest tree that is worth trying unasked."""
    is_synchronous = True
    """Whether the host can look at a result at no cost."""
    quantised_speedup = 3
    """How much faster than its float arithmetic a device can multiply quantised weights."""

    def scratch_bytes(self, limits: Limits) -> int:
        from noria.kernels.cpu.scratch import scratch_bytes

        return scratch_bytes(limits, self.threads)

    def open(self, limits: Limits, progress: Progress) -> Backend[Any]:
        """Create the back end, with scratch memory for calls within `limits`."""
        from noria.kernels.cpu.backend import CpuBackend

        return CpuBackend(limits, self.threads, progress)

    def prepare(self, backend: Any, work: Callable[[], None], progress: Progress) -> None:
        """Do nothing: the CPU back end compiles a type when it first meets it."""

    def current(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def synchronize(self) -> None:
        """Do nothing: every call has finished by the time it returns."""

    def timestamp(self) -> Any:
        """The moment at which the arithmetic so far ends, for `seconds_between`."""
        return time.perf_counter()

    def seconds_between(self, start: Any, end: Any) -> float:
        """The time from one `timestamp` to another."""
        return float(end - start)

    def release_memory(self) -> None:
        """Do nothing: freed memory goes back to the system at once."""


@dataclass(frozen=True)
class Gpu:
    """One NVIDIA GPU as a device to run a model on."""

    threads: int
    index: int = 0
    chunk_rows = 2048
    tree_rows = 1024
    is_synchronous = False
    quantised_speedup = 1

    @property
    def name(self) -> str:
        return f"cuda:{self.index}"

    def scratch_bytes(self, limits: Limits) -> int:
        from noria.kernels.triton.scratch import scratch_bytes

        return scratch_bytes(limits)

    def open(self, limits: Limits, progress: Progress) -> Backend[Any]:
        """Create the back end, with scratch memory for calls within `limits`."""
        import torch

        from noria.kernels.triton.backend import TritonBackend
        from noria.kernels.triton.tuning import tuned_card

        device = torch.device(self.name)
        return TritonBackend(limits, device, tuned_card(device, progress))

    def prepare(self, backend: Any, work: Callable[[], None], progress: Progress) -> None:
        """Compile and load every kernel that `work` would launch."""
        import torch

        from noria.kernels.triton.compiling import compile_all

        for kernel in compile_all(backend.rehearse(work), min(self.threads, 8), progress):
            kernel[1, 1, 1]  # Asking for a launcher builds it, and loads the kernel.
        square = torch.ones(256, 256, dtype=torch.float16, device=self.name)
        torch.mm(square, square, torch.float32).topk(2)  # cuBLAS and torch load theirs when used.

    @contextmanager
    def current(self) -> Iterator[None]:
        """Select this GPU and its default stream, on which all arithmetic is queued."""
        import torch

        try:
            if (
                torch.cuda.current_device() == self.index
                and not torch.cuda.current_stream(self.index).cuda_stream
            ):
                yield  # Selecting them again would take a part of a quick pass.
                return
            with torch.cuda.device(self.index), torch.cuda.stream(torch.cuda.default_stream()):
                yield
        except torch.OutOfMemoryError as error:
            raise NoriaError(
                "the GPU ran out of memory, perhaps to another program. Close it, or lower --vram."
            ) from error

    def synchronize(self) -> None:
        """Wait for the arithmetic queued so far, but not for the ring's copies."""
        import torch

        torch.cuda.current_stream(self.index).synchronize()

    def timestamp(self) -> Any:
        """The moment at which the arithmetic queued so far ends, as a CUDA event."""
        import torch

        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.index))
        return event

    def seconds_between(self, start: Any, end: Any) -> float:
        """The time from one `timestamp` to another. This waits for the later one."""
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def release_memory(self) -> None:
        import torch

        torch.cuda.empty_cache()


Device: TypeAlias = Cpu | Gpu


def default_threads() -> int:
    """The default thread count: one for each physical core that this process may use."""
    return min(psutil.cpu_count(logical=False) or 1, len(os.sched_getaffinity(0)))


def gpu_count() -> int:
    """The number of NVIDIA GPUs that torch can use."""
    import torch

    return torch.cuda.device_count() if torch.version.cuda and torch.cuda.is_available() else 0


def choose_device(name: str, threads: int | None) -> Device:
    """The device that `--device` names. `auto` is the first GPU, or the CPU if there is none."""
    threads = threads or default_threads()
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d{1,3}))?", name)
    if not match:
        raise NoriaError(f"{name!r} is not a device. Use auto, cpu, cuda or cuda:N.")
    if name == "cpu":
        return Cpu(threads)
    index = int(match[1] or 0)
    starting = threading.Thread(target=_start_driver, args=(index,))
    starting.start()
    import torch

    starting.join()
    count = gpu_count()
    unseen = None if count else unseen_gpu(torch.version.cuda)
    if name == "auto" and not count:
        if unseen:
            warn(f"the GPU is unused, and the model runs on the CPU: {unseen}.")
        return Cpu(threads)
    obstacle = _obstacle(index) if index < count else unseen or f"torch sees {count} NVIDIA GPUs"
    if obstacle:
        raise NoriaError(f"cuda:{index} cannot be used: {obstacle}. --device cpu runs without it.")
    return Gpu(threads, index)


def _start_driver(index: int) -> None:
    """Initialise CUDA, which takes about as long as importing torch and can happen meanwhile."""
    if (driver := load_driver()) and not driver.cuInit(0):
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), index)


def _obstacle(index: int) -> str | None:
    import torch

    if torch.cuda.get_device_capability(index) < (8, 0):
        return f"the {torch.cuda.get_device_name(index)} is older than the RTX 30 series"
    return missing_for_triton()

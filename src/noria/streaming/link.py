"""The way from RAM to the GPU: a queue of copies that runs beside the queue of arithmetic."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

from noria.base.errors import NoriaError
from noria.base.units import MIB
from noria.kernels.devices import Device, Gpu
from noria.kernels.host_memory import allocate_host
from noria.kernels.requirements import load_driver

_LEAST_BATCH = 12
"""A batch costs the host as much as this many copies, and leaves no gaps on the link."""
_NOT_SUPPORTED = 801
_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM = 91
_HEADROOM_BYTES = 64 * MIB
"""Left for torch's pinned buffers, where pinning is capped. A prompt's CPU share takes half."""


class Event(Protocol):
    """A point in the queue of copies or of arithmetic, like a CUDA event."""

    def synchronize(self) -> None:
        """Block this thread until the queue has reached the event."""


class Link(Protocol):
    """Asynchronous copies between RAM and a device, ordered against its arithmetic by events."""

    def allocate(self, size: int) -> Tensor: ...

    def pin(self, host: Tensor) -> bool:
        """Let copies read whole pages of RAM directly, until `close`. False if refused."""

    def is_reachable(self, host: Tensor) -> bool:
        """Whether kernels find pinned RAM at the host's own address."""

    def unpin(self, host: Tensor) -> None:
        """Undo `pin`, once no copy from that memory is still queued."""

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Queue a copy of bytes from RAM, or back to it."""

    def copy_all(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        """Queue many copies, which may happen in any order."""

    def copied(self) -> Event:
        """Mark the copies queued so far."""

    def computed(self) -> Event:
        """Mark the arithmetic queued so far."""

    def copy_after(self, event: Event) -> None: ...

    def compute_after(self, event: Event) -> None: ...

    def close(self) -> None: ...


def maps_host_addresses(driver: ctypes.CDLL, index: int) -> bool:
    """Whether a GPU finds RAM that noria pinned at the host's own addresses. Under WSL2 it cannot.

    There a batch of copies is accepted, and then faults and ruins the context. So this is asked of
    the driver, and never found out by a trial.
    """
    answer, attribute = ctypes.c_int(), _CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
    return not driver.cuDeviceGetAttribute(ctypes.byref(answer), attribute, index) and bool(answer)


class CudaLink:
    """The `Link` to an NVIDIA GPU: a CUDA stream for copies, driven through the driver API."""

    def __init__(self, device: Gpu) -> None:
        self._device = torch.device(device.name)
        self._arithmetic = torch.cuda.default_stream(self._device)  # See `Gpu.current`.
        # torch hands out streams from a small pool for each priority; graph capture uses the other.
        self._copies = torch.cuda.Stream(self._device, priority=-1)
        self._pinned: dict[int, Tensor] = {}
        # The driver, unlike the runtime, leaves no last error behind for torch to trip over.
        driver = load_driver()
        assert driver
        self._driver = driver
        self._driver.cuMemcpyAsync.argtypes = [ctypes.c_uint64] * 4
        self._is_mapped = maps_host_addresses(self._driver, device.index)
        # Batches came with CUDA 13.
        self._has_batches = self._is_mapped and hasattr(self._driver, "cuMemcpyBatchAsync_v2")
        self._headroom = None if self._is_mapped else allocate_host(_HEADROOM_BYTES)
        self._context = ctypes.c_void_p()
        self._driver.cuStreamGetCtx(
            ctypes.c_void_p(self._copies.cuda_stream), ctypes.byref(self._context)
        )

    def allocate(self, size: int) -> Tensor:
        memory = torch.empty(size, dtype=torch.uint8, device=self._device)
        # torch may recycle memory that queued arithmetic is still using.
        self.copy_after(self.computed())
        return memory

    def pin(self, host: Tensor) -> bool:
        if self._headroom is None:
            return self._register(host)
        # Windows caps pinned memory. Weights can do without it, and torch's buffers cannot.
        if not self._register(self._headroom):
            return False
        try:
            return self._register(host)
        finally:
            self.unpin(self._headroom)

    def is_reachable(self, host: Tensor) -> bool:
        address, found = ctypes.c_void_p(host.data_ptr()), ctypes.c_void_p()
        with self._in_context():
            self._driver.cuMemHostGetDevicePointer_v2(ctypes.byref(found), address, 0)
        return self._is_mapped and found.value == address.value

    def unpin(self, host: Tensor) -> None:
        with self._in_context():
            self._driver.cuMemHostUnregister(ctypes.c_void_p(host.data_ptr()))
        del self._pinned[host.data_ptr()]

    def copy(self, target: Tensor, source: Tensor) -> None:
        self.copy_all([target], [source])

    def copy_all(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        """torch would take longer to queue a small expert than the link takes to move it."""
        copy, stream = self._driver.cuMemcpyAsync, self._copies.cuda_stream
        sizes = [source.nbytes for source in sources]
        assert sizes == [target.nbytes for target in targets]
        jobs = [each.data_ptr() for each in targets], [each.data_ptr() for each in sources], sizes
        with self._in_context():
            if len(sizes) < _LEAST_BATCH or not self._copy_batch(*jobs):
                for job in zip(*jobs, strict=True):
                    _check(copy(*job, stream))

    def copied(self) -> Event:
        event = torch.cuda.Event(blocking=True)
        event.record(self._copies)
        return event

    def computed(self) -> Event:
        return self._arithmetic.record_event()  # type: ignore[no-any-return]

    def copy_after(self, event: Event) -> None:
        self._copies.wait_event(event)  # type: ignore[arg-type]

    def compute_after(self, event: Event) -> None:
        self._arithmetic.wait_event(event)  # type: ignore[arg-type]

    def close(self) -> None:
        self._copies.synchronize()
        for host in list(self._pinned.values()):
            self.unpin(host)

    def _register(self, host: Tensor) -> bool:
        address, size = ctypes.c_void_p(host.data_ptr()), ctypes.c_size_t(len(host))
        with self._in_context():
            if self._driver.cuMemHostRegister_v2(address, size, 0):
                return False
        self._pinned[host.data_ptr()] = host
        return True

    def _copy_batch(self, *columns: list[int]) -> bool:
        """Of targets, sources and sizes. False if the driver takes no batches."""
        if self._has_batches:
            count, in_stream_order = len(columns[0]), (ctypes.c_int * 6)(1)
            code = self._driver.cuMemcpyBatchAsync_v2(
                *((ctypes.c_uint64 * count)(*each) for each in columns), ctypes.c_size_t(count),
                in_stream_order, (ctypes.c_size_t * 1)(0), ctypes.c_size_t(1),
                ctypes.c_void_p(self._copies.cuda_stream),
            )  # fmt: skip
            self._has_batches = code != _NOT_SUPPORTED
            _check(code if self._has_batches else 0)
        return self._has_batches

    @contextmanager
    def _in_context(self) -> Iterator[None]:
        """This GPU's context, whichever thread calls."""
        self._driver.cuCtxPushCurrent_v2(self._context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


def _check(code: int) -> None:
    if code:
        raise NoriaError(f"a copy to the GPU failed with CUDA error {code}. Start again.")


def open_link(device: Device) -> Link | None:
    """The link to a GPU, or None for the CPU, which computes from RAM."""
    return CudaLink(device) if isinstance(device, Gpu) else None

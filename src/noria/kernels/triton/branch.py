"""A second CUDA stream, on which work runs beside the arithmetic."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from noria.base.errors import NoriaError
from noria.kernels.requirements import load_driver


class Branch:
    """Work that follows all earlier arithmetic, and runs beside later arithmetic until `join`.

    In Triton's interpreter it is simply done in turn.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, is_cuda = device, device.type == "cuda"
        self._stream = torch.cuda.Stream(device) if is_cuda else None
        self._driver = load_driver() if is_cuda else None
        self._is_forked = False

    @contextmanager
    def forked(self) -> Iterator[None]:
        """Put these launches on the branch."""
        self._fork()
        with torch.cuda.stream(self._stream):
            yield

    def fork_to_host(self, function: int, argument: int) -> None:
        """Put a call of a native function on the branch. A thread of the driver's makes it."""
        if not (self._stream and self._driver):
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(argument)
            return
        self._fork()
        addresses = map(ctypes.c_void_p, (self._stream.cuda_stream, function, argument))
        if code := self._driver.cuLaunchHostFunc(*addresses):
            raise NoriaError(f"the GPU could not call the CPU: CUDA error {code}. Start again.")

    def join(self) -> None:
        """Make later arithmetic wait for the branch."""
        if self._stream and self._is_forked:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
            self._is_forked = False

    def _fork(self) -> None:
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
            self._is_forked = True

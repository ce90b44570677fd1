"""Kernels are launched, captured in graphs, or only listed so that they can be compiled."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from noria.formats.tensor_types import EXL2, TensorType
from noria.kernels.codebooks import packed_codebook
from noria.kernels.interface import Matrix
from noria.kernels.triton.compiled import CompiledVariants
from noria.kernels.triton.compiling import Launch

_PAUSING_COLLECTOR = threading.RLock()


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Freeing a closed model's graphs or pinned RAM in the middle of a capture would ruin it."""
    with _PAUSING_COLLECTOR:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


class Launcher:
    """Launches Triton kernels on one device, and keeps the codebooks that they read."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._codebooks: dict[str, Tensor] = {}
        self._kernels: dict[int, CompiledVariants] = {}
        self._capturing: tuple[torch.cuda.Stream, Any] | None = None
        self._last_graph: torch.cuda.CUDAGraph | None = None
        self._rehearsed: list[Launch] | None = None

    @property
    def is_rehearsing(self) -> bool:
        return self._rehearsed is not None

    @property
    def may_replay(self) -> bool:
        """Whether launches run at once, so that a CUDA graph may stand in for them."""
        is_capturing = self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        return not (is_capturing or self.is_rehearsing)

    def __call__(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        options["enable_fp_fusion"] = True  # Triton 3.10 is to drop this default, and 3.9 warns.
        if self._rehearsed is None:
            if not (variants := self._kernels.get(id(kernel))):
                variants = self._kernels[id(kernel)] = CompiledVariants(kernel)
            variants.launch(grid, arguments, options)
        else:
            self._rehearsed.append(Launch(kernel, arguments, options))

    def layout(self, kind: TensorType, inputs: int) -> tuple[int, int, int]:
        """The codebook's address, the bytes from row to row, and the groups in a row."""
        if kind.name not in self._codebooks:
            lut = torch.from_numpy(packed_codebook(kind.name))
            self._codebooks[kind.name] = lut.to(self.device)
        return self._codebooks[kind.name].data_ptr(), kind.row_step(inputs), inputs // 32

    def matrix_layout(self, matrix: Matrix) -> tuple[int, int, int]:
        """As `layout`. An EXL2 matrix's own table takes the place of a codebook."""
        lut, row_bytes, groups = self.layout(matrix.type, matrix.inputs)
        return matrix.data.data_ptr() if matrix.type == EXL2 else lut, row_bytes, groups

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Capture `work` in a CUDA graph, and return the function that replays it."""
        if self.device.type != "cuda":  # Triton's interpreter
            return work
        if self._capturing is None:
            self._capturing = torch.cuda.Stream(self.device), torch.cuda.graph_pool_handle()
        (stream, pool), graph = self._capturing, torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would also wait for the ring's copies.
        with _without_garbage_collection(), torch.cuda.stream(stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        self._last_graph = graph  # torch drops a pool with its last graph, and cannot revive it.
        return graph.replay

    def rehearse(self, work: Callable[[], None]) -> list[Launch]:
        """Do a dry run of `work`: list its launches, and run none of them."""
        launches: list[Launch] = []
        self._rehearsed = launches
        try:
            work()
        finally:
            self._rehearsed = None
        return launches

"""Measure, once for each card, which way of multiplying is fastest at each row count.

Consumer cards have four times the rate in int8 that they have in fp16 with fp32 sums, and memory
too slow to expand weights cheaply. Datacentre cards are the other way round.
"""

import hashlib
import json
import math
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
import triton

from noria.base.errors import warn
from noria.base.folders import cache_folder
from noria.base.progress import Progress
from noria.formats.tensor_types import TYPES
from noria.kernels.codebooks import GRID_TYPES
from noria.kernels.graphs import GRAPH_ROWS
from noria.kernels.interface import SLACK_BYTES, Limits, Matrix
from noria.kernels.triton.backend import TritonBackend
from noria.kernels.triton.compiling import compile_all
from noria.kernels.triton.tiles import Card, Method

TRIED_ROWS = (16, 32, 64, 128, 320, 1024)
MOST_EXACT_ROWS = 15
INT8_HANDICAP = 1.15
"""int8 activations are less exact, so they must be clearly faster."""
CUBLAS_LAUNCH_SECONDS = 70e-6
"""Python's time to launch the timed product by way of cuBLAS, where no CUDA graph replays it."""
WAYS = {"fp16": (False, False), "cublas": (True, False), "int8": (False, True)}


def graph_seconds(backend: TritonBackend, work: Callable[[], None]) -> float:
    """The device's time for `work`, without the host's."""
    work()
    replay, best = backend.capture(work), math.inf
    for _ in range(4):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        replay()
        start.record()
        replay()
        end.record()
        end.synchronize()
        best = min(best, start.elapsed_time(end) / 1e3)
    return best


def time_products(
    device: torch.device, type_name: str, outputs: int, inputs: int, row_counts: tuple[int, ...],
    progress: Progress, ways: tuple[str, ...] = tuple(WAYS),
) -> dict[str, dict[int, float]]:  # fmt: skip
    """The seconds that a product takes, for each way of multiplying and each row count."""
    size = TYPES[type_name].bytes_for(outputs * inputs)
    # Bytes under 40 make every fp16 scale small and finite. But they would flatter a grid, by
    # touching few of its entries.
    bound = 256 if type_name in GRID_TYPES else 40
    data = torch.randint(bound, (size + SLACK_BYTES,), dtype=torch.uint8, device=device)
    matrices = [Matrix(data, TYPES[type_name], outputs, inputs)]
    x = torch.randn(max(row_counts), inputs, device=device)
    out = torch.empty(max(row_counts), outputs, device=device)
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    seconds: dict[str, dict[int, float]] = {}
    for way in ways:
        card = Card(multiprocessors, (Method(0, *WAYS[way]),))
        backend = TritonBackend(Limits(len(x), inputs, 1, 2, 0), device, card)

        def product(rows: int, backend: TritonBackend = backend) -> None:
            backend.multiply(backend.operand(x[:rows]), matrices, out[:rows])

        launches = [
            each for rows in row_counts for each in backend.rehearse(partial(product, rows))
        ]
        compile_all(launches, len(row_counts), progress)
        seconds[way] = {}
        for rows in row_counts:
            work = partial(backend.multiply, backend.operand(x[:rows]), matrices, out[:rows])
            seconds[way][rows] = graph_seconds(backend, work)
    return seconds


def choose_methods(seconds: dict[str, dict[int, float]]) -> tuple[Method, ...]:
    """The fastest method for each row count, given the result of `time_products`."""
    methods = [Method(MOST_EXACT_ROWS, expands=False, int8=False)]
    for rows in TRIED_ROWS:
        fp16, cublas, int8 = (seconds[way][rows] for way in WAYS)
        if rows > GRAPH_ROWS:
            cublas = max(cublas, CUBLAS_LAUNCH_SECONDS)
        methods.append(Method(rows, cublas < fp16, int8 * INT8_HANDICAP < min(fp16, cublas)))
    return tuple(methods)


def remembered(path: Path, measure: Callable[[], tuple[Method, ...]]) -> tuple[Method, ...]:
    """The methods saved at `path`, or new ones. Rounding depends on them, so the first stand."""
    if methods := _read(path):
        return methods
    methods = measure()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:
            json.dump(methods, file)
            file.flush()
            if not _read(path):
                path.unlink(missing_ok=True)
                with suppress(FileExistsError):
                    os.link(file.name, path)
    except OSError as error:
        warn(f"cannot write {path} ({error.strerror}), so the GPU is measured again.")
    return _read(path) or methods


def _read(path: Path) -> tuple[Method, ...]:
    try:
        rows = json.loads(path.read_text())
        return tuple(Method(int(most), bool(expands), bool(int8)) for most, expands, int8 in rows)
    except (OSError, ValueError, TypeError):
        return ()


def tuned_card(device: torch.device, progress: Progress) -> Card:
    """The GPU's description, with methods that are measured on first use and then cached."""
    facts = torch.cuda.get_device_properties(device)
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    key = hashlib.sha256(
        repr((facts.name, torch.__version__, triton.__version__, sources)).encode()
    )
    methods = remembered(
        cache_folder() / "tuning" / f"{key.hexdigest()[:24]}.json",
        lambda: choose_methods(time_products(device, "Q4_K", 8192, 4096, TRIED_ROWS, progress)),
    )
    torch.cuda.empty_cache()
    return Card(facts.multi_processor_count, methods)

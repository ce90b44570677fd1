"""Carry out a plan. Weights are read while kernels are made ready."""

import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from noria.base.progress import Progress, silent
from noria.kernels.devices import Cpu
from noria.model.transformer import Transformer
from noria.planning.capacity import FEW_ROWS, limits
from noria.planning.plan import Plan
from noria.planning.trees import ROW_LADDER
from noria.streaming.link import Link, open_link
from noria.streaming.store import WeightStore


def load_transformer(
    plan: Plan, progress: Progress = silent, link: Link | None = None
) -> Transformer:
    device, capacity = plan.device, plan.capacity
    abandoned = threading.Event()
    with ExitStack() as on_failure, device.current():
        weights = WeightStore(plan.layout, plan.placement, link or open_link(device), plan.reader)
        on_failure.callback(weights.close)
        label = f"Loading {plan.checkpoint.name}"
        with progress(label, weights.load_bytes, "bytes") as advance, ThreadPoolExecutor(1) as pool:

            def advance_unless_abandoned(size: int) -> None:
                if abandoned.is_set():
                    raise CancelledError
                advance(size)

            loading = pool.submit(weights.load, advance_unless_abandoned)
            try:
                backend = device.open(limits(plan.checkpoint.config, capacity), progress)
                on_failure.callback(backend.close)
                model = Transformer(plan, backend, weights)
                most = min(capacity.chunk_rows, capacity.context)
                sizes = [rows for rows in ROW_LADDER if rows < most] + [most]
                device.prepare(backend, partial(model.rehearse, sizes), progress)
                loading.result()
                if model.mixture:
                    on_failure.callback(model.mixture.close)
                    few = replace(limits(plan.checkpoint.config, capacity), rows=FEW_ROWS)
                    cpu = Cpu(device.threads).open(few, progress) if plan.cpu_experts else None
                    model.mixture.start(cpu)
            finally:
                abandoned.set()
        on_failure.pop_all()
    return model

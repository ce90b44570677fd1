"""Carry out a plan. Weights are read while kernels are made ready."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from noria.base.progress import Progress, silent
from noria.formats.heads.head import DraftHead
from noria.kernels.devices import Cpu
from noria.model.head_stage import HeadStage
from noria.model.stage import LocalStage
from noria.model.transformer import Transformer
from noria.moe.store import MoeWeightStore
from noria.planning.capacity import FEW_ROWS, limits
from noria.planning.plan import Plan
from noria.planning.stages import SplitPlan
from noria.planning.trees import ROW_LADDER
from noria.streaming.link import Link, open_link
from noria.streaming.mirrors import verify_mirrors
from noria.streaming.store import WeightStore


def load_transformer(
    plan: Plan,
    progress: Progress = silent,
    link: Link | None = None,
    meanwhile: Callable[[], None] = lambda: None,
) -> Transformer:
    """Load all stages of a plan: remote ones side by side, and those in this process in turn.

    `meanwhile` is called once the first stage's kernels are ready, while its weights are read.
    """
    remotes = [site.remote for site in plan.workers] if isinstance(plan, SplitPlan) else [None]
    others = list(zip(plan.stages, remotes, strict=True))[1:]
    with ExitStack() as on_failure:
        for remote in filter(None, remotes):
            on_failure.callback(remote.close)
        pool = ThreadPoolExecutor(len(remotes), "noria-load")
        far = [pool.submit(remote.open, part, progress) for part, remote in others if remote]
        pool.shutdown(wait=False)
        lead = on_failure.enter_context(
            closing(load_stage(plan.stages[0], progress, link, meanwhile))
        )
        near = (load_stage(part, progress, link) for part, remote in others if not remote)
        rest = [on_failure.enter_context(closing(stage)) for stage in near]
        for each in as_completed(far):
            each.result()
        model = Transformer(plan, lead, [*rest, *(each.result() for each in far)])
        on_failure.pop_all()
    return model


def load_stage(
    plan: Plan,
    progress: Progress = silent,
    link: Link | None = None,
    meanwhile: Callable[[], None] = lambda: None,
) -> LocalStage:
    """Load one stage's weights, and compile its kernels meanwhile."""
    device, capacity = plan.device, plan.capacity
    verify_mirrors(plan.mirrors, progress)
    abandoned = threading.Event()
    with ExitStack() as on_failure, device.current():
        store = MoeWeightStore if plan.layout.experts else WeightStore
        weights = store(
            plan.layout, plan.placement, link or open_link(device), plan.reader, plan.mirrors
        )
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
                kind = HeadStage if isinstance(plan.checkpoint, DraftHead) else LocalStage
                stage = kind(plan, backend, weights)
                most = min(capacity.chunk_rows, capacity.context)
                sizes = [rows for rows in ROW_LADDER if rows < most] + [most]
                device.prepare(backend, partial(stage.rehearse, sizes), progress)
                meanwhile()
                loading.result()
                if stage.experts:
                    on_failure.callback(stage.experts.close)
                    few = replace(limits(plan.checkpoint.config, capacity), rows=FEW_ROWS)
                    # Python launches the GPU's work meanwhile, and would hold up a thread.
                    threads = max(min(device.threads, len(os.sched_getaffinity(0)) - 1), 1)
                    cpu = Cpu(threads).open(few, progress) if plan.cpu_experts else None
                    stage.experts.start(cpu)
                    if stage.device_routing:
                        stage.device_routing.start()
            finally:
                abandoned.set()
        on_failure.pop_all()
    return stage

"""Load a model together with its drafters, and capture their CUDA graphs."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from torch import Tensor

from noria.base.errors import warn
from noria.base.progress import Progress
from noria.formats.heads.head import DraftHead
from noria.kernels.trees import CANDIDATES
from noria.kvcache.page_tables import CachedSequence
from noria.model.loading import load_transformer
from noria.model.passes import Segment
from noria.model.timing import measure_pass
from noria.model.transformer import Transformer
from noria.planning.capacity import draft_width
from noria.planning.plan import Plan
from noria.planning.trees import ROW_LADDER
from noria.speculative.drafter import Drafter
from noria.speculative.head_drafter import HeadDrafter
from noria.speculative.model_drafter import ModelDrafter
from noria.speculative.ngrams import NgramDrafter
from noria.speculative.speculator import Speculator
from noria.speculative.successors import SuccessorDrafter

CAPTURED_AHEAD = 16
"""In a short answer, capturing passes up to this size would take back what small trees bring."""
TRIAL_TOKENS = 16


def load_with_drafters(
    plan: Plan, fixed_nodes: int | None, progress: Progress
) -> tuple[Transformer, Speculator | None]:
    """Load a plan's model, and the speculator that it calls for. The caller closes both."""
    with ExitStack() as on_failure:
        drafter: ModelDrafter | None = None
        is_head = plan.draft and isinstance(plan.draft.checkpoint, DraftHead)

        def load_draft() -> None:
            nonlocal drafter
            if plan.draft:
                kind = HeadDrafter if is_head else ModelDrafter
                drafter = kind(load_transformer(plan.draft, progress), plan)
                on_failure.callback(drafter.close)

        model = load_transformer(plan, progress, meanwhile=load_draft)
        on_failure.callback(model.close)
        if isinstance(drafter, HeadDrafter):
            drafter.stage.attach(model.lead)
        drafters = [NgramDrafter(), drafter or SuccessorDrafter(plan.device.tree_rows)]
        speculator = Speculator(plan, drafters, fixed_nodes, _time_arithmetic(model))
        speculator.on_dismissal = partial(_reclaim_draft, model, drafters=speculator.drafters)
        if drafter and not plan.device.is_synchronous:
            sizes = [fixed_nodes] if fixed_nodes else [rows - 1 for rows in ROW_LADDER[1:]]
            drafter.warm_up({draft_width(nodes) for nodes in sizes})
        if plan.is_bound_by_launches:
            for rows in speculator.ladder if plan.capacity.tree_rows else [1]:
                if rows <= min(CAPTURED_AHEAD, plan.capacity.context):
                    measure_pass(model, rows, depth=0, repeats=1)
            if drafter and not (is_head or fixed_nodes) and plan.capacity.context >= TRIAL_TOKENS:
                _try_draft(model, drafter)
                speculator.dismiss_useless()
        on_failure.pop_all()
    return model, speculator if plan.capacity.tree_rows else None


def _time_arithmetic(model: Transformer) -> dict[int, float]:
    """By row count, for a model that streams or may come to as its KV cache grows."""
    plan, capacity = model.plan, model.plan.capacity
    may_stream = plan.has_free_rows or any(stage.placement.evictable for stage in plan.stages)
    if plan.layout.experts or not may_stream:
        return {}
    most = max(min(capacity.tree_rows, capacity.context, capacity.pass_rows), 1)
    sizes = [rows for rows in ROW_LADDER if rows < most and rows.bit_count() == 1] + [most]
    return dict(zip(sizes, model.time_arithmetic(sizes), strict=True))


def _try_draft(target: Transformer, drafter: ModelDrafter) -> None:
    """Beside a resident target, finding a useless draft on the way would cost an answer dearly.

    The text is four common tokens, over and over. Any two trained models agree on how that goes on.
    """
    size = min(each.config.vocabulary_size for each in (target, drafter.model))
    tokens = [(size // 100 + 7 * (number % 4)) % size for number in range(TRIAL_TOKENS)]
    choices = _logits(target, tokens).argmax(1, keepdim=True)
    offers = _logits(drafter.model, tokens).topk(CANDIDATES).indices
    drafter.acceptance.note_trial(int((offers == choices).sum()), len(tokens))


def _logits(model: Transformer, tokens: Sequence[int]) -> Tensor:
    sequence = CachedSequence()
    try:
        model.forward([Segment(sequence, tokens)])
    finally:
        model.cache.trim(sequence, 0)
    return model.head(0, len(tokens))


def _reclaim_draft(model: Transformer, drafters: list[Drafter]) -> None:
    """A dismissed draft's memory goes to weights that it displaced, unless -ngl forbids."""
    plan = model.plan
    assert plan.draft
    warn(f"{plan.draft.checkpoint.name} does not predict this model, so it is not used.")
    plan.device.release_memory()
    drafters.append(SuccessorDrafter(plan.device.tree_rows))
    if plan.stages[0].has_free_rows and not plan.stages[0].has_layer_limit:
        model.lead.weights.widen(plan.draft.device_bytes)

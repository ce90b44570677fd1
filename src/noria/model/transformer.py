"""The forward pass: embedding, blocks and output head, on any number of pipeline stages."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

from torch import Tensor

from noria.base.progress import Advance
from noria.base.units import MIB
from noria.kvcache.page_tables import KVCache
from noria.kvcache.state_pool import StatePool
from noria.model.passes import Segment
from noria.model.stage import Activations, LocalStage, Stage
from noria.planning.capacity import page_layouts
from noria.planning.plan import Plan

_MOST_EXPORT_BYTES = 256 * MIB
"""Of the pinned buffer through which pages leave a GPU."""


class Transformer:
    """A loaded model of any family, with its KV cache."""

    def __init__(self, plan: Plan, lead: LocalStage, others: Sequence[Stage] = ()) -> None:
        self.plan, self.config, self.device = plan, plan.checkpoint.config, lead.device
        self.lead = lead
        """The first stage. It has the embedding and the output matrix, and perhaps no layer."""
        self.traffic: Counter[str] = Counter()
        """What all stages' `WeightStore.traffic` have counted."""
        self.is_streaming = plan.has_free_rows
        """Whether the last pass waited for a ring."""
        self.arithmetic_seconds = 0.0
        """If so, what its blocks took without those waits."""
        self._stages: list[Stage] = [lead, *others]
        layouts = page_layouts(self.config, plan.capacity.cache_types)
        parts = [
            (stage.pages, [n for n in layouts if self.config.blocks[n].layer in layers])
            for stage, layers in zip(self._stages, plan.layers_of_stages, strict=True)
        ]
        self.cache = KVCache(
            [(pages, blocks) for pages, blocks in parts if blocks],
            plan.capacity.pages,
            {block: layout.size_bytes for block, layout in layouts.items()},
            self._state_pool(),
            0 if plan.device.is_synchronous else min(plan.prefix_ram // 8, _MOST_EXPORT_BYTES),
        )

    def forward(
        self,
        segments: Sequence[Segment],
        advance: Advance | None = None,
        hooks: Mapping[int, Callable[[Tensor], object]] | None = None,
    ) -> None:
        """Run a pass. Its rows are numbered through all segments; `head` gives their logits.

        Nothing joins a sequence until `cache.keep` says so, and a recurrent model needs that
        before the sequence's next pass. `advance` hears of each block, and each of `hooks` is
        shown the residual stream after the layer with its number.
        """
        for segment in segments:
            self.cache.reserve(segment.sequence, len(segment.tokens))
        self.cache.begin_pass((s.sequence, s.chain_length, len(s.parents)) for s in segments)
        for stage in self._stages:
            stage.begin(segments)
        x: Activations = self.lead.embed()
        done, hooks = 0, hooks or {}
        for number, layers in self.plan.layer_ranges:
            first, offset = layers.start, done - layers.start
            for last in sorted({layers[-1], *(n - offset for n in hooks if n - offset in layers)}):
                x = self._stages[number].run(range(first, last + 1), x, advance)
                if hook := hooks.get(last + offset):
                    self.lead.receive(x)
                    hook(x := self.lead.x)
                first = last + 1
            done += len(layers)
        self.lead.receive(x)
        reports = [stage.report() for stage in self._stages]
        self.is_streaming = any(report.is_streaming for report in reports)
        self.arithmetic_seconds = sum(report.arithmetic_seconds for report in reports)
        for report in reports:
            self.traffic.update(report.traffic)

    def head(self, first_row: int, count: int) -> Tensor:
        """Logits of up to `LOGIT_ROWS` rows of the last pass, valid until the next call."""
        return self.lead.head(first_row, count)

    def time_arithmetic(self, row_counts: Sequence[int]) -> list[float]:
        """The seconds of passes of these sizes if no weight were late. The cache must be empty."""
        times = [stage.time_arithmetic(row_counts) for stage in self._stages]
        return list(map(sum, zip(*times, strict=True)))

    def close(self) -> None:
        """Free the memory and threads of all stages."""
        with ExitStack() as stack:
            for stage in self._stages:
                stack.callback(stage.close)

    def _state_pool(self) -> StatePool | None:
        config, capacity = self.config, self.plan.capacity
        if not config.state_shape:
            return None
        parts = [
            (stage.states, [n for n in config.recurrent_blocks if config.blocks[n].layer in layers])
            for stage, layers in zip(self._stages, self.plan.layers_of_stages, strict=True)
        ]
        used = [(states, blocks) for states, blocks in parts if blocks]
        return StatePool(used, capacity.states, capacity.log_rows, 4 * config.state_shape.size)

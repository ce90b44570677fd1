"""Small passes in which the device chooses and fetches experts without waiting for the host.

For a small expert, Python takes longer to order it than the link takes to move it.
"""

import time
from collections.abc import Callable, Hashable
from enum import Enum, auto
from functools import partial

from torch import Tensor

from noria.kernels.replays import Replays
from noria.model.contest import Contest
from noria.model.dispatch import SMALL_EXPERT
from noria.model.mixture import Mixture
from noria.planning.plan import Plan
from noria.streaming.experts import ExpertCache


class Way(Enum):
    ALONE = auto()
    WITH_HOST = auto()
    """The host fetches its guesses while the device computes."""
    WITH_CPU = auto()
    """It also multiplies some missed experts."""


class Autopilot:
    def __init__(self, plan: Plan, mixture: Mixture, cache: ExpertCache, replays: Replays) -> None:
        self._plan, self._mixture, self._cache, self._replays = plan, mixture, cache, replays
        self.contest = Contest([way for way in Way if plan.cpu_experts or way is not Way.WITH_CPU])

    def run(
        self,
        layers: range,
        x: Tensor,
        shape: Hashable,
        up_to_choice: Callable[[int], None],
        with_host: Callable[[bool], None],
    ) -> None:
        """Run `layers` in the quickest way. `with_host` is told whether the CPU may help."""
        alone = partial(self._run_alone, layers, x, shape, up_to_choice)
        absent = self._cache.survey() if self._plan.may_route_alone(len(x)) else None
        if absent == 0:
            alone(fetches=False)
        elif absent is None or len(x) > 1 or self._cache.size(0) >= SMALL_EXPERT:
            with_host(True)
        else:
            start, way = time.perf_counter(), self.contest.way
            alone(fetches=True) if way is Way.ALONE else with_host(way is Way.WITH_CPU)
            self.contest.note((time.perf_counter() - start) / len(layers))

    def _run_alone(
        self,
        layers: range,
        x: Tensor,
        shape: Hashable,
        up_to_choice: Callable[[int], None],
        *,
        fetches: bool,
    ) -> None:
        def work() -> None:
            for layer in layers:
                up_to_choice(layer)
                self._mixture.apply_alone(layer, x, fetches=fetches)

        if not layers.start:
            self._cache.begin_pass(is_long=False)
        with self._cache.lending():
            self._replays.run((layers, shape, fetches), work)

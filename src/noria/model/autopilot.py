"""Small passes in which the device chooses and fetches experts without waiting for the host.

For a small expert, Python takes longer to order it than the link takes to move it.
"""

import time
from collections.abc import Callable, Hashable
from enum import Enum, auto
from functools import partial

from torch import Tensor

from noria.kernels.interface import Chooser, Handover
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


class Autopilot:
    def __init__(
        self, plan: Plan, chooser: Chooser, mixture: Mixture, cache: ExpertCache, replays: Replays
    ) -> None:
        self._plan, self._chooser, self._mixture = plan, chooser, mixture
        self._cache, self._replays = cache, replays
        self.contest = Contest(list(Way))

    def run(
        self,
        layers: range,
        x: Tensor,
        shape: Hashable,
        up_to_choice: Callable[[int], None],
        with_host: Callable[[], None],
    ) -> None:
        """Run `layers` in the quickest way."""
        alone = partial(self._run_alone, layers, x, shape, up_to_choice)
        absent = self._cache.survey() if self._plan.may_route_alone(len(x)) else None
        if absent == 0:
            alone(fetches=False)
        elif absent is None or len(x) > 1 or self._cache.size(0) >= SMALL_EXPERT:
            with_host()
        else:
            start = time.perf_counter()
            alone(fetches=True) if self.contest.way is Way.ALONE else with_host()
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
                errand = self._mixture.errand(layer, len(x), fetches=fetches)
                self._chooser.post(errand)
                self._chooser.multiply(errand)
                self._chooser.combine(x)

        if not layers.start:
            self._cache.begin_pass(is_long=False)
        with self._cache.lending():
            if fetches and (handover := self._mixture.handover()):
                self._run_helped(layers, x, shape, up_to_choice, handover)
            else:
                self._replays.run((layers, shape, fetches), work)

    def _run_helped(
        self,
        layers: range,
        x: Tensor,
        shape: Hashable,
        up_to_choice: Callable[[int], None],
        handover: Handover,
    ) -> None:
        """The device still decides. While it fetches its share, the CPU multiplies the rest.

        A layer's sum is launched with the next layer, once the CPU's results are there.
        """
        chooser, errand = self._chooser, partial(self._mixture.errand, rows=1, fetches=True)

        def up_to_post(layer: int) -> None:
            if layer > layers.start:
                chooser.combine(x)
            up_to_choice(layer)
            chooser.post(errand(layer)._replace(handover=handover))

        for layer in layers:
            self._replays.run((layers, layer, shape, "post"), partial(up_to_post, layer))
            wait_for_post, own = chooser.mark(), errand(layer)
            self._replays.run(own.kind, partial(chooser.multiply, own))
            wait_for_post()
            self._mixture.take_over(layer)
        chooser.combine(x)

"""The driver's end of remote stages: a pass as a chain of calls, and recovery from a loss."""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor

from noria.base.errors import StageLostError, warn
from noria.base.progress import Advance, Progress, silent
from noria.cluster.actor import HEARTBEAT_S, Actor, LostError, Ref, fetch, is_ready
from noria.cluster.actor_group import ActorGroup, lost_at_start
from noria.cluster.copies import LocalModel
from noria.cluster.served import PageChange, ServedStage, as_tensor
from noria.kvcache.pages import Move, Pages
from noria.kvcache.states import States
from noria.model.passes import Segment
from noria.model.stage import Activations, Report
from noria.planning.plan import Plan

_UNNAMED = "a stage"


class Pipeline:
    """All the remote stages of a model. Whichever is waited for, all are watched."""

    def __init__(self, group: ActorGroup, copy: LocalModel) -> None:
        self.group, self.copy = group, copy
        self.stages = [RemoteStage(self, actor) for actor in group.actors]
        self._loss: LostError | None = None
        """One that the engine has not heard of, so that it still trusts the cache."""
        self._losses = 0

    @contextmanager
    def recovering(self) -> Iterator[None]:
        """Turn a loss in the `with` block into `StageLostError`, once all stages are reloaded."""
        try:
            if not self._loss:
                yield
                return
        except LostError as loss:
            self._loss = loss
        self._recover(self._loss)

    def _recover(self, loss: LostError) -> NoReturn:
        absent = self.stages
        for stage in absent:
            stage.actor.expect_return()
        while absent := [stage for stage in absent if not stage.actor.has_returned()]:
            time.sleep(HEARTBEAT_S / 5)
        empty = [stage for stage in self.stages if stage.is_empty]
        why = str(loss)
        if why.startswith(_UNNAMED):
            names = " and ".join(stage.actor.name for stage in empty)
            why = f"{names} died" if names else "the link to a stage broke"
        self._losses += 1
        warn(f"{why} (loss {self._losses}). The stages are restored, and the answers go on.")
        try:
            for stage, loading in [(stage, stage.load()) for stage in empty]:
                with stage.actor.progress_relay.onto(stage.progress):
                    self.group.wait(loading)
                stage.loaded(loading)
        except LostError as another:  # The next pass meets it again, and the engine counts it.
            why = str(another)
        self._loss = None
        raise StageLostError(f"{why}, over and over. If that machine lacks memory, lower --ram.")


@dataclass(frozen=True)
class _PendingRows:
    """A stage's output to come. Given to the next stage, it goes there without the driver."""

    pipeline: Pipeline
    ref: Ref

    def result(self) -> Tensor:
        with self.pipeline.recovering():
            for stage in self.pipeline.stages:
                stage.ask_for_report()
            self.pipeline.group.wait(self.ref)
            return as_tensor(fetch(self.ref, _UNNAMED))


class RemoteStage:
    """A stage in an actor, as the driver sees it: a `Remote`, then a `Stage` and its caches."""

    def __init__(self, pipeline: Pipeline, actor: Actor) -> None:
        self.actor = actor
        self.progress: Progress = silent
        self._pipeline, self._packed, self._room = pipeline, b"", 0
        self._process_id: str | None = None
        """The id of the process that holds its weights."""
        self._changes: list[PageChange] = []
        self._begun: Ref | None = None
        self._report: Ref | None = None
        self._opening, self._is_closed = threading.Lock(), False

    def open(self, plan: Plan, progress: Progress) -> "RemoteStage":
        """Load the stage. Each may be opened on its own thread, and `close` cuts that short."""
        self._packed, self.progress = self._pipeline.copy.pack(plan), progress
        with self._opening, self.actor.progress_relay.onto(progress), lost_at_start():
            loading = None if self._is_closed else self.load()
            while loading and not self._is_closed:
                if is_ready(loading, HEARTBEAT_S):
                    self.loaded(loading)
                    return self
                self.actor.check()
        raise CancelledError

    @property
    def is_empty(self) -> bool:
        """Whether the actor was restarted, and so has lost its weights."""
        return self._process_id != self.actor.process_id

    def load(self) -> Ref:
        self._changes = []
        return self.actor.install(
            ServedStage, self._pipeline.copy.original, self._packed, self._room
        )

    def loaded(self, loading: Ref) -> None:
        self.actor.result(loading)
        self._process_id = self.actor.process_id

    @property
    def pages(self) -> Pages:
        return self

    @property
    def states(self) -> States:
        return self

    def begin(self, segments: Sequence[Segment]) -> None:
        with self._pipeline.recovering():
            self._begun, self._report = self._call_after_changes("begin", segments), None

    def run(self, layers: range, x: Activations, advance: Advance | None) -> Activations:
        self.actor.progress_relay.advance = advance
        if isinstance(x, _PendingRows):
            rows: Any = x.ref
        else:
            rows = (x if isinstance(x, Tensor) else x.result()).cpu().numpy()
        return _PendingRows(self._pipeline, self.actor.relay("run", rows, layers, bool(advance)))

    def ask_for_report(self) -> Ref:
        """Queue the report behind the pass's last layers, so it is there when the pass ends."""
        self._report = self._report or self.actor.call("report")
        return self._report

    def report(self) -> Report:
        assert self._begun
        with self._pipeline.recovering():
            self._pipeline.group.result(self.actor, self._begun)
            report: Report = self._pipeline.group.result(self.actor, self.ask_for_report())
        self.actor.progress_relay.advance = None
        return report

    def time_arithmetic(self, row_counts: Sequence[int]) -> list[float]:
        with self._pipeline.recovering():
            asked = self._call_after_changes("time_arithmetic", row_counts)
            return list(self._pipeline.group.result(self.actor, asked))

    def make_room(self, pages: int) -> int:
        self._room = pages
        with self._pipeline.recovering():
            asked = self._call_after_changes("make_room", pages)
            return int(self._pipeline.group.result(self.actor, asked))

    def copy_page(self, source: int, target: int) -> None:
        self._changes.append(("pages", "copy_page", (source, target)))

    def move_rows(self, moves: Sequence[Move]) -> None:
        self._changes.append(("pages", "move_rows", (moves,)))

    def read_pages(self, pages: Sequence[int], tokens: int, most: int) -> list[Tensor]:
        raise AssertionError("pages never leave a cluster")

    def write_page(self, page: int, shares: Sequence[Tensor]) -> None:
        raise AssertionError("pages never enter a cluster")

    def copy_state(self, source: int | None, target: int) -> None:
        self._changes.append(("states", "copy_state", (source, target)))

    def replay(self, slot: int, log_row: int, depth: int) -> None:
        self._changes.append(("states", "replay", (slot, log_row, depth)))

    def read_state(self, slot: int, buffer: int | None) -> list[Tensor]:
        raise AssertionError("states never leave a cluster")

    def write_state(self, slot: int, shares: Sequence[Tensor]) -> None:
        raise AssertionError("states never enter a cluster")

    def close(self) -> None:
        self._is_closed = True
        with self._opening:
            self._pipeline.group.remove(self.actor)

    def _call_after_changes(self, method: str, argument: object) -> Ref:
        ref = self.actor.call(method, self._changes, argument)
        self._changes = []
        return ref

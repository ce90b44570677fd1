"""A loaded model that any number of threads may stream answers from.

There is no loop in the background: a reader that has nothing to read runs the next pass for all.
"""

import atexit
import logging
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial

from noria.base.errors import NoriaError, RequestError
from noria.base.progress import Progress
from noria.engine.answer import Answer
from noria.engine.events import EventStream
from noria.engine.request import Request
from noria.engine.results import Status
from noria.engine.scheduler import Scheduler
from noria.kvcache.prefix_cache import PrefixCache
from noria.kvcache.prefix_files import open_prefix_files, private_folder
from noria.model.transformer import Transformer
from noria.planning.plan import Plan
from noria.speculative.setup import load_with_drafters
from noria.text.tokenizers.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class Engine:
    """A loaded model with its scheduler. `noria.loading.load.load_engine` makes one."""

    def __init__(
        self, plan: Plan, tokenizer: Tokenizer, fixed_nodes: int | None, progress: Progress
    ) -> None:
        self.plan, self._tokenizer = plan, tokenizer
        self._changed = threading.Condition()
        self._is_open = True
        self._turn: object = None
        """The thread or worker that may use the model now, if any."""
        self._waiting = 0
        """The threads that wait for the turn, or for a pass's events."""
        self._last_thread: threading.Thread | None = None
        """Once Python is exiting, no other may run a pass."""
        # cuBLAS takes a workspace for each thread that calls it. So only the thread that loads
        # the model runs passes itself, and all others share one worker. It does so only for a
        # single request, since Ctrl-C in that thread would fail every request in the pass.
        self._loader, self._worker = threading.current_thread(), ThreadPoolExecutor(1, "noria-pass")
        self._background = ThreadPoolExecutor(1, "noria-async")
        folder = private_folder(plan.cache_folder) if plan.cache_folder else None
        with ExitStack() as on_failure, plan.device.current():
            self.model, self.speculator = load_with_drafters(plan, fixed_nodes, progress)
            on_failure.callback(self.model.close)
            if self.speculator:
                on_failure.callback(self.speculator.close)
            cache = self.model.cache
            files = open_prefix_files(folder, plan, cache) if folder else {}
            self._prefixes = PrefixCache(cache, plan.prefix_ram, files)
            self._scheduler = Scheduler(self.model, self.speculator, self._prefixes, progress)
            on_failure.pop_all()
        self._totals, self._requests = self._scheduler.totals, self._scheduler.requests
        self._arrivals = self._scheduler.arrivals
        # Threads and pinned memory must end before the memory does, even if nobody closes this.
        self._close_model = weakref.finalize(self, self.model.close)
        self._at_exit = atexit.register(partial(Engine._halt, weakref.ref(self)))

    def submit(self, *requests: Request) -> EventStream:
        """Queue the requests for the next pass, all or none. Reading their events runs passes."""
        context, names = self.plan.capacity.context, self.plan.adapters.names
        for name in (each.adapter for each in requests if each.adapter not in (None, *names)):
            remedy = f"Name one of these: {', '.join(names)}" if names else "Load it in adapters"
            raise RequestError(f"there is no adapter {name!r:.200}. {remedy}.", param="adapter")
        answers = [Answer(each, self._tokenizer, context, i) for i, each in enumerate(requests)]
        stream = EventStream(self, answers)
        with self._changed:
            self.check_open()
            for state in stream.states:
                if state.answer.finish_reason:
                    state.finish()
                else:
                    self._arrivals.append(state)
        return stream

    def advance(self, streams: Collection[EventStream]) -> bool:
        """Run one pass, unless one of `streams` is over. The result is whether a pass succeeded."""
        passes = self._totals.passes
        self.run_until(lambda: self._totals.passes > passes or any(s.is_over for s in streams))
        return self._totals.passes > passes

    def run_until(self, is_done: Callable[[], bool]) -> None:
        """Run passes, or wait for those that another thread runs, until `is_done`."""
        self._run_until(is_done, self._step)

    def run_in_background(self, is_done: Callable[[], bool]) -> Future[None]:
        """`run_until` on a thread of the engine's, for readers that must not block."""
        with self._changed:
            if self._is_open:
                steps = partial(self._steps_while_unopposed, is_done)
                return self._background.submit(self._run_until, is_done, steps)
        return Future()  # Closing has ended every request.

    @contextmanager
    def exclusive(self) -> Iterator[Transformer]:
        """The model itself, for measurements. No request's pass runs meanwhile."""
        self._take_turn(self.check_open)
        try:
            with self.plan.device.current():
                yield self.model
        finally:
            self._end_turn()

    def check_open(self) -> None:
        """Raise a `NoriaError` if the engine has been closed."""
        if not self._is_open:
            raise NoriaError("the model is closed. Load it again.")

    def status(self) -> Status:
        """The requests that are running and waiting now, and the totals so far."""
        live = [each for each in (*self._requests, *self._arrivals.copy()) if not each.is_cancelled]
        running = [len(request.tokens) for request in live if request.sequence]
        waiting, used = len(live) - len(running), sum(running)
        return replace(self._totals, running=len(running), waiting=waiting, cache_tokens_used=used)

    def close(self) -> None:
        """Wait for the running pass, fail the unfinished requests, and free the memory."""
        with self._changed:
            was_open, self._is_open = self._is_open, False
            self._changed.wait_for(lambda: not self._turn)
            if not was_open:
                return
            atexit.unregister(self._at_exit)
            try:
                self._scheduler.finish_all(NoriaError("the model was closed during this answer."))
                self._prefixes.close()
            finally:
                self._changed.notify_all()
                if self.speculator:
                    self.speculator.close()
                self._worker.shutdown()
                self._background.shutdown(wait=False)
                self._close_model()
                self.speculator = None
                del self.model, self._scheduler, self._prefixes
                self.plan.device.release_memory()

    @staticmethod
    def _halt(reference: "weakref.ref[Engine]") -> None:
        """A daemon thread that was still computing would crash as Python takes its memory away."""
        if engine := reference():
            with engine._changed:
                engine._last_thread = threading.current_thread()
                engine._changed.wait_for(lambda: not engine._turn)

    def _run_until(self, is_done: Callable[[], bool], work: Callable[[], None]) -> None:
        thread = threading.current_thread()
        try:
            while self._take_turn(is_done):
                step = work
                if thread is not self._loader or len(self._requests) + len(self._arrivals) > 1:
                    with suppress(RuntimeError):  # Python stops pools when the main thread ends.
                        self._turn = self._worker
                        step = self._worker.submit(work).result
                step()
        finally:
            if self._turn is thread:  # Ctrl-C came just before the pass.
                self._end_turn()

    def _take_turn(self, is_done: Callable[[], bool | None]) -> bool:
        """Wait for the right to use the model, or return False as soon as `is_done`."""
        with self._changed:
            while not is_done():
                may_step = self._last_thread in (None, threading.current_thread())
                if self._is_open and may_step and not self._turn:
                    self._turn = threading.current_thread()
                    return True
                self._waiting += 1
                try:
                    self._changed.wait()
                finally:
                    self._waiting -= 1
        return False

    def _end_turn(self) -> None:
        with self._changed:
            self._turn = None
            self._changed.notify_all()

    def _step(self, goes_on: Callable[[], bool] = lambda: False) -> None:
        """The thread that runs a pass ends the turn, so Ctrl-C elsewhere cannot end it early."""
        try:
            with self.plan.device.current():
                while True:
                    self._scheduler.step()
                    logger.debug("pass %d: %d requests", self._totals.passes, len(self._requests))
                    if not goes_on():
                        return
        finally:
            self._end_turn()

    def _steps_while_unopposed(self, is_done: Callable[[], bool]) -> None:
        """Keep the turn while nobody else wants it. Handing it over would slow a quick pass."""
        self._step(lambda: self._is_open and not (self._waiting or self._last_thread or is_done()))

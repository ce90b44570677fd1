"""The reading end of requests, for threads and for asyncio."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Protocol, Self

from noria.engine.answer import Answer
from noria.engine.results import Event
from noria.engine.state import RequestState

POLL_S = 0.02
"""While events come faster than this, asyncio fetches them at this interval.

A reader that each event woke would take the interpreter's lock just as the next pass is launched.
"""


class PassRunner(Protocol):
    """What a stream needs of the `Engine`."""

    def run_until(self, is_done: Callable[[], bool]) -> None: ...

    def run_in_background(self, is_done: Callable[[], bool]) -> Future[None]: ...


class _Inbox:
    """Events that wait for their reader. The scheduler holds this, and never the stream."""

    def __init__(self, unfinished: int) -> None:
        self.events: deque[Event] = deque()
        self.unfinished = unfinished
        self.error: Exception | None = None
        self.is_closed = False
        self.wake: Callable[[], object] = lambda: None
        self.is_polled = False
        """Whether the reader will soon look again by itself."""

    def is_over(self) -> bool:
        return self.is_closed or not self.unfinished or self.error is not None

    def put(self, item: Event | Exception) -> None:
        if isinstance(item, Exception):
            self.error = self.error or item
        else:
            self.events.append(item)
            self.unfinished -= item.completion is not None
        if not self.is_polled or self.is_over():
            self.wake()


class EventStream:
    """The events of requests that were submitted together, read with `for` or from `events`.

    Reading runs the engine. A request's error is raised after the events before it, and cancels
    the other requests. Closing the stream from any thread, or dropping it, cancels them all.
    """

    def __init__(self, engine: PassRunner, answers: list[Answer]) -> None:
        self._engine, self._inbox = engine, _Inbox(len(answers))
        self.states = [RequestState(answer, self._inbox.put) for answer in answers]

    @property
    def error(self) -> Exception | None:
        """The first error of any request."""
        return self._inbox.error

    @property
    def is_over(self) -> bool:
        """Whether the rest of the stream can be read without another pass."""
        return self._inbox.is_over()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        self._engine.run_until(lambda: bool(self._inbox.events) or self.is_over)
        if event := self._take():
            return event
        raise StopIteration

    async def events(self, timeout_s: float | None = None) -> AsyncGenerator[Event | None]:
        """The events, for asyncio, and None after each `timeout_s` without one."""
        loop, arrived = asyncio.get_running_loop(), asyncio.Event()

        def wake(*_: object) -> None:
            with suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(arrived.set)

        inbox = self._inbox
        inbox.wake = wake
        running = self._engine.run_in_background(inbox.is_over)
        running.add_done_callback(wake)
        try:
            while True:
                arrived.clear()
                is_over = self.is_over
                if event := self._take():
                    inbox.is_polled = True
                    yield event
                elif is_over:
                    return
                elif running.done():
                    running.result()
                elif inbox.is_polled:
                    await _wait(arrived, POLL_S)
                    inbox.is_polled = bool(inbox.events)
                elif not await _wait(arrived, timeout_s):
                    yield None
        finally:
            self.close()

    def close(self) -> None:
        """Cancel the requests. A pass that is under way ends first."""
        self._inbox.is_closed = True
        for state in self.states:
            state.is_cancelled = True
        self._inbox.wake()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    __del__ = close

    def _take(self) -> Event | None:
        error = self.error
        if self._inbox.is_closed:
            return None
        if self._inbox.events:
            return self._inbox.events.popleft()
        if error:
            self.close()
            if _is_python_exiting(error) and threading.current_thread().daemon:
                threading.Event().wait()  # A traceback now could make it abort.
            raise error
        return None


async def _wait(event: asyncio.Event, timeout_s: float | None) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    return event.is_set()


def _is_python_exiting(error: Exception) -> bool:
    """Python's first step in exiting is to stop all thread pools, and it gives no other sign."""
    return isinstance(error, RuntimeError) and str(error).startswith("cannot schedule new futures")

"""The answers to one request, carried from the engine's threads to the event loop."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import CancelledError

from noria.api import Stream
from noria.engine.engine import Engine
from noria.protocol.errors import ApiError
from noria.protocol.pieces import Choice, Piece
from noria.server.errors import failure_error


class Job:
    """Pieces wait in a queue of their own, so a client that does not read holds up nobody."""

    def __init__(self, choices: int) -> None:
        self.choices = choices
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[Piece | ApiError] = asyncio.Queue()
        self._cancelled = threading.Event()

    def work(self, engine: Engine, index: int, choice: Choice, began: Callable[[], None]) -> None:
        """Run one choice to its end, on a thread that is not the loop's."""
        answer, sent = choice.answer, 0
        try:
            with Stream(engine.stream(answer, self._cancelled)) as stream:
                for number, text in enumerate(stream):
                    if not number:
                        began()
                    logprobs = answer.logprobs[sent:]
                    sent += len(logprobs)
                    self._post(Piece(index, choice.delta(text), logprobs))
            self._post(Piece(index, choice.delta(None), answer.logprobs[sent:], stream.completion))
        except CancelledError:
            pass
        except Exception as error:
            self._post(failure_error(error))
            self.cancel()

    async def pieces(self, patience_s: float | None = None) -> AsyncIterator[Piece | None]:
        """Every piece of every choice, and None after each `patience_s` without one."""
        unfinished = self.choices
        while unfinished:
            try:
                async with asyncio.timeout(patience_s):
                    item = await self._queue.get()
            except TimeoutError:
                yield None
                continue
            if isinstance(item, ApiError):
                raise item
            unfinished -= item.completion is not None
            yield item

    def cancel(self) -> None:
        self._cancelled.set()

    def _post(self, item: Piece | ApiError) -> None:
        if not self._cancelled.is_set():
            self._loop.call_soon_threadsafe(self._queue.put_nowait, item)

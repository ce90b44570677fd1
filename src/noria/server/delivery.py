"""A job's reply on its way to the client. The job ends when the client goes."""

import asyncio
import json
from collections.abc import AsyncIterator

from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from noria.protocol.errors import ApiError
from noria.protocol.shapes import Json, Shaper
from noria.server.errors import error_response
from noria.server.job import Job
from noria.server.metrics import Metrics

KEEP_ALIVE_S = 2.0
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Delivery(Response):
    def __init__(self, job: Job, shaper: Shaper, is_stream: bool, metrics: Metrics) -> None:
        super().__init__()
        self._job, self._shaper, self._is_stream, self._metrics = job, shaper, is_stream, metrics
        self._outcome = "cancelled"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                sending = tasks.create_task(self._send(scope, receive, send))
                # The server also reports a disconnect once the reply is complete.
                while (await receive())["type"] != "http.disconnect":
                    pass
                sending.cancel()
        finally:
            self._job.cancel()
            self._metrics.requests.labels(self._outcome).inc()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._is_stream:
            response = StreamingResponse(self._events(), 200, _STREAM_HEADERS, "text/event-stream")
            await response.stream_response(send)
        else:
            await (await self._whole())(scope, receive, send)

    async def _whole(self) -> Response:
        try:
            pieces = [piece async for piece in self._job.pieces() if piece]
        except ApiError as error:
            self._outcome = "failed"
            return error_response(error)
        response = await asyncio.to_thread(lambda: JSONResponse(self._shaper.whole(pieces)))
        self._outcome = "answered"
        return response

    async def _events(self) -> AsyncIterator[str]:
        """Empty chunks come first and fill any silence: some clients fail on SSE comments."""
        shaper, choices = self._shaper, range(self._job.choices)
        try:
            for index in choices:
                yield _event(shaper.empty_chunk(index))
            async for piece in self._job.pieces(KEEP_ALIVE_S):
                if piece:
                    yield _event(shaper.chunk(piece))
                else:
                    yield _event(shaper.empty_chunk(min(choices, key=shaper.is_over)))
            for chunk in shaper.last_chunks():
                yield _event(chunk)
            self._outcome = "answered"
        except ApiError as error:
            self._outcome = "failed"
            yield _event(error.body())
        yield "data: [DONE]\n\n"


def _event(chunk: Json) -> str:
    # ASCII, because some clients also end a line at U+2028 and its kin.
    return f"data: {json.dumps(chunk, separators=(',', ':'), ensure_ascii=True)}\n\n"

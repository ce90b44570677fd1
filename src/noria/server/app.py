"""The routes."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from noria.protocol.errors import ApiError
from noria.protocol.parsing import parse
from noria.protocol.pieces import Choice
from noria.protocol.requests import ChatRequest, Generation, TextRequest
from noria.protocol.shapes import ChatShaper, Shaper, TextShaper
from noria.server.bodies import read_body
from noria.server.delivery import Delivery
from noria.server.errors import error_response, failure_error, routing_error
from noria.server.guard import Guard
from noria.server.page import page_response
from noria.server.service import Service

Asked = TypeVar("Asked", bound=Generation)


def build_app(service: Service, host: str, api_key: str | None) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Guard, host=host, api_key=api_key)
    name, page, started = service.source.checkpoint.name, page_response(), int(time.time())

    async def complete(
        request: Request,
        kind: type[Asked],
        choose: Callable[[Asked], Sequence[Choice]],
        shaper: type[Shaper],
    ) -> Response:
        try:
            body = await read_body(request)
            asked = await service.prepare(lambda: parse(body, kind))
            job = service.start(await service.prepare(lambda: choose(asked)))
        except Exception as error:
            refusal = error if isinstance(error, ApiError) else failure_error(error)
            service.metrics.requests.labels("refused" if refusal is error else "failed").inc()
            return error_response(refusal)
        shapes = shaper(name, service.source.tokenizer, asked)
        return Delivery(job, shapes, asked.stream, service.metrics)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await complete(request, ChatRequest, service.chooser.for_chat, ChatShaper)

    @app.post("/v1/completions")
    async def text(request: Request) -> Response:
        return await complete(request, TextRequest, service.chooser.for_text, TextShaper)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        model = {"id": name, "object": "model", "created": started, "owned_by": "noria"}
        return {"object": "list", "data": [model | {"max_model_len": service.chooser.context}]}

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/")
    async def home() -> Response:
        return page

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        response = error_response(routing_error(error))
        response.headers.update(error.headers or {})
        return response

    return app

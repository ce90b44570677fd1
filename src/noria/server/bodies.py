"""A request's body, read and parsed within the limits."""

import asyncio
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from noria.server.errors import ApiError
from noria.server.limits import BODY_S, MOST_BODY_BYTES, MOST_NESTING

Shape = TypeVar("Shape", bound=BaseModel)


async def read_body(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_S):
            async for chunk in request.stream():
                body += chunk
                _check_size(len(body))
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {BODY_S} seconds.") from None
    except ClientDisconnect:
        raise ApiError(400, "The connection closed before the body ended.") from None
    return bytes(body)


def parse(body: bytes, shape: type[Shape]) -> Shape:
    try:
        value = from_json(body, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ApiError(400, "The body must be a JSON object.")
    _check_nesting(value)
    try:
        return shape.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = ".".join(f"{step!s:.64}" for step in first["loc"])
        reason = first["msg"].removeprefix("Value error, ")
        raise ApiError(400, f"{param}: {reason}.", param=param) from None


def _check_size(size: int) -> None:
    if size > MOST_BODY_BYTES:
        message = f"The body has more than {MOST_BODY_BYTES} bytes. Send less."
        raise ApiError(413, message, code="request_too_large")


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MOST_NESTING):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for children in inner for child in children if type(child) in (dict, list)]
    if level:
        raise ApiError(400, f"The body is nested more than {MOST_NESTING} levels deep.")

"""From JSON to a checked request."""

import codecs
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from noria.protocol.errors import ApiError
from noria.protocol.limits import MAX_NESTING

Shape = TypeVar("Shape", bound=BaseModel)
_NESTING = frozenset((dict, list))


def parse(body: bytes, shape: type[Shape]) -> Shape:
    """A JSON body, checked against `shape`. A fault is a 400 that names its field."""
    try:
        value = from_json(
            body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings=False
        )
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    return validate(value, shape)


def validate(value: Any, shape: type[Shape]) -> Shape:
    """`parse`, for JSON that has been decoded already."""
    if not isinstance(value, dict):
        raise ApiError(400, "The body must be a JSON object.")
    if is_too_deep(value):
        raise ApiError(400, f"The body is nested more than {MAX_NESTING} levels deep.")
    try:
        return shape.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = ".".join(f"{step!s:.64}" for step in first["loc"])
        reason = first["msg"].removeprefix("Value error, ")
        raise ApiError(400, f"{param}: {reason}.", param=param) from None


def is_too_deep(value: dict[str, Any] | list[Any]) -> bool:
    """Whether JSON is nested past the limit. This does not recurse."""
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for children in inner for child in children if type(child) in _NESTING]
        if not level:
            return False
    return True

"""A forced tool call, as a JSON schema that the reply must follow."""

from noria.protocol.errors import ApiError
from noria.protocol.requests import ChatRequest, Function, Schema


def forced_schema(request: ChatRequest) -> Schema | None:
    """None when the model is free to call or not. Demands that cannot both hold are refused."""
    choice, functions = request.tool_choice, [tool.function for tool in request.offered_tools()]
    if functions and request.response_format.type != "text":
        message = "A reply cannot both follow response_format and call tools. Leave one out."
        raise ApiError(400, message, param="response_format")
    if choice.type in ("none", "auto"):
        if any(function.strict for function in functions):
            message = (
                "A strict tool's schema can be enforced only when tool_choice is 'required' or "
                "names a tool. Force the call, or leave strict out."
            )
            raise ApiError(400, message, param="tools")
        return None
    if choice.type == "function":
        functions = [f for f in functions if choice.function and f.name == choice.function.name]
    if not functions:
        raise ApiError(
            400, "tool_choice asks for a tool that is not in tools.", param="tool_choice"
        )
    return {"anyOf": [_call_of(function, index) for index, function in enumerate(functions)]}


def _call_of(function: Function, index: int) -> Schema:
    # With an $id of its own, a tool's schema stays the root that its $refs start from.
    own = {"$id": f"urn:noria:tool:{index}", "type": "object"}
    arguments = own | (function.parameters or {"additionalProperties": False})
    return {
        "type": "object",
        "properties": {"name": {"const": function.name}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }

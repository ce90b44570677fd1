"""A fact is a key with a JSON value. A key that ends in ` type` holds the types at one path."""

MODEL = "models/dense.gguf"
MESSAGES = [{"role": "user", "content": "Hello"}]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
TOOL = {"type": "function", "function": {"name": "lift", "parameters": _NO_PARAMETERS}}
_JSON_TYPES = {
    type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string",
    list: "array", dict: "object",
}  # fmt: skip


def differences(recorded, observed):
    """The recorded facts that no longer hold. New facts are allowed."""
    return [
        f"{key}: was {was!r}, is {repr(observed[key]) if key in observed else 'missing'}"
        for key, was in recorded.items()
        if key not in observed or not _holds(key, was, observed[key])
    ]


_WIDENED = {("ask --docs", "value, default None"): "repeatable, default []"}
"""Flags that have since been made repeatable. Given once, each does what it did."""


def _holds(key, was, now):
    if key.endswith(" type"):
        return set(now) <= {*was, *(["integer"] if "number" in was else [])}
    return now == _WIDENED.get((key, was), was) if isinstance(was, str) else now == was


def json_types(name, *values):
    """The types at each path of these JSON values. `[]` stands for every item of an array."""
    found = {}

    def visit(path, value):
        found.setdefault(f"{path} type", set()).add(_JSON_TYPES[type(value)])
        if isinstance(value, list):
            for item in value:
                visit(f"{path}[]", item)
        elif isinstance(value, dict):
            # The keys of these two objects are data: tokens, and row counts.
            is_map = path.endswith(("logprobs.top_logprobs[]", "predicted.pass_s"))
            for key, item in value.items():
                visit(f"{path}.{'*' if is_map else key}", item)

    for value in values:
        visit(f"{name}: $", value)
    return {key: sorted(types) for key, types in found.items()}

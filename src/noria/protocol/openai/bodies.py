"""OpenAI's request bodies. Null means absent, and a field that no known server has is ignored."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import (
    AliasChoices,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from noria.base.errors import RequestError
from noria.protocol import limits
from noria.protocol.fields import Body, Schema, only, text_as
from noria.protocol.openai import extensions
from noria.protocol.parsing import validate
from noria.sampling.grammar import Grammar
from noria.sampling.logits import MAX_BIAS, MAX_PENALTY, MAX_TOP_LOGPROBS


def _as_biases(value: Any) -> Any:
    """llama.cpp also takes a list of pairs, and `false` for a token that is never to be drawn."""
    if isinstance(value, list) and all(isinstance(p, list) and len(p) == 2 for p in value):
        value = {str(token): bias for token, bias in value}
    if isinstance(value, dict):
        return {token: -MAX_BIAS if bias is False else bias for token, bias in value.items()}
    return value


def _as_prompts(value: Any) -> list[str | list[int]]:
    def is_ids(each: object) -> bool:
        return isinstance(each, list) and set(map(type, each)) <= {int}

    if is_ids(value):
        return [value]
    prompts = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) or is_ids(each) for each in prompts):
        raise ValueError("give a string, a list of token ids, or a list of either")
    return prompts


Penalty: TypeAlias = Annotated[float, Field(ge=-MAX_PENALTY, le=MAX_PENALTY)]
Bias: TypeAlias = Annotated[float, Field(ge=-MAX_BIAS, le=MAX_BIAS)]
Share: TypeAlias = Annotated[float, Field(ge=0, le=1)]
TopLogprobs: TypeAlias = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
TokenLimit: TypeAlias = Annotated[int, Field(ge=-1)]
Stop: TypeAlias = Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]
TokenKey: TypeAlias = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_MEANINGFUL_EMPTIES: list[tuple[str, object]] = [
    ("stop", []), ("json_schema", {}), ("guided_json", {}), ("guided_choice", []),
]  # fmt: skip


class _StreamOptions(Body):
    """`stream_options`."""

    include_usage: bool = False


class _JsonSchema(Body):
    """`response_format.json_schema`."""

    definition: Schema = Field(alias="schema")


class _ResponseFormat(Body):
    """`response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None
    bare_schema: Schema | None = Field(default=None, alias="schema")
    """llama.cpp's place for the schema."""

    @model_validator(mode="after")
    def _has_its_schema(self) -> "_ResponseFormat":
        count = (self.json_schema is not None) + (self.bare_schema is not None)
        if count not in {"text": (0,), "json_object": (0, 1), "json_schema": (1,)}[self.type]:
            raise ValueError("the type json_schema and the field json_schema need each other")
        return self

    def json_schema_or_none(self) -> Schema | None:
        """The schema that the answer must follow."""
        if self.json_schema:
            return self.json_schema.definition
        if self.type == "json_schema":
            return self.bare_schema
        return None if self.type == "text" else self.bare_schema or {"type": "object"}


class GenerationBody(Body):
    """The fields that chat completions and completions share."""

    model_config = ConfigDict(extra="allow")

    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    return_progress: bool = False
    n: int = Field(1, ge=1, le=limits.MAX_CHOICES)
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    temperature: float | None = Field(None, ge=0, le=1000)
    top_k: int | None = Field(None, ge=-1)
    top_p: Share | None = None
    min_p: Share | None = None
    repeat_penalty: float | None = Field(None, ge=0.01, le=100)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    repeat_last_n: int | None = Field(None, ge=-1)
    ignore_eos: bool = False
    stop_token_ids: list[Annotated[int, Field(ge=0)]] = Field([], max_length=limits.MAX_BIASES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[list[Stop], text_as(lambda text: [text])] | None = Field(
        None, max_length=limits.MAX_STOPS
    )
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[dict[TokenKey, Bias], BeforeValidator(_as_biases)] = Field(
        {}, max_length=limits.MAX_BIASES
    )
    response_format: _ResponseFormat = _ResponseFormat(type="text")

    @model_validator(mode="before")
    @classmethod
    def _as_programs_write_it(cls, body: dict[str, Any]) -> dict[str, Any]:
        """Some languages have no integers, and some cannot tell `[]` from `{}`."""
        cleaned = {}
        for name, value in body.items():
            may_be_empty = name in ("messages", "prompt") or (name, value) in _MEANINGFUL_EMPTIES
            if value is not None and (may_be_empty or value not in ([], {})):
                cleaned[name] = int(value) if type(value) is float and value.is_integer() else value
        return extensions.with_usual_names(cleaned, cls.model_fields)

    def constraint(self) -> Grammar | Schema | None:
        """The one schema or grammar that the answer must follow, whichever field gave it."""
        given = extensions.constraints(self.model_extra or {})
        if (schema := self.response_format.json_schema_or_none()) is not None:
            # Clients of vLLM add `json_object` to a schema.
            is_implied = schema == {"type": "object"} and dict in map(type, given.values())
            given |= {} if is_implied else {"response_format": schema}
        first = next(iter(given.values()), None)
        if any(other != first for other in given.values()):
            message = f"An answer can follow only one of {' and '.join(given)}. Leave one out."
            raise RequestError(message, param=min(given))
        return first

    def unknown_fields(self) -> set[str]:
        """The names of the fields that were ignored."""
        return set(self.model_extra or ()) - extensions.KNOWN

    @abstractmethod
    def top_count(self) -> int | None:
        """How many alternatives go with each token's log probability. None if it is not wanted."""


class TextBody(GenerationBody):
    """The body of /v1/completions."""

    prompt: Annotated[list[str | list[int]], BeforeValidator(_as_prompts)]
    logprobs: Annotated[
        TopLogprobs | None, BeforeValidator(lambda v: (0 if v else None) if type(v) is bool else v)
    ] = None
    echo: Annotated[bool, BeforeValidator(lambda value: value or False)] = False
    special: bool | None = None
    add_special_tokens: Annotated[bool, only("Give the prompt as token ids", True)] = True

    def top_count(self) -> int | None:
        return self.logprobs


class _Part(Body):
    """One part of a message's content."""

    type: Annotated[str, only("The model reads only parts of the type text", "text")]
    text: str


class _CalledFunction(Body):
    """The name and arguments of a past tool call."""

    name: str
    arguments: Any = None


class _Call(Body):
    """A past tool call."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class _Message(Body):
    """One message of a conversation."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: (
        Annotated[
            list[_Part],
            Field(fail_fast=True),
            text_as(lambda text: [{"type": "text", "text": text}]),
        ]
        | None
    ) = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = Field(None, max_length=limits.MAX_TOOLS)
    tool_call_id: str | None = None
    prefix: bool = Field(False, validation_alias=AliasChoices("prefix", "partial"), exclude=True)
    """Mistral's, DeepSeek's and Kimi's way to ask for `continue_final_message`."""
    function_call: Annotated[Any, only("Use tool_calls")] = None
    audio: Annotated[Any, only("The model reads only text")] = None

    @model_validator(mode="after")
    def _has_content(self) -> "_Message":
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self

    def for_template(self) -> dict[str, Any]:
        text = "\n".join(part.text for part in self.content or ())
        return self.model_dump(exclude={"content"}) | {"content": text}


class Function(Body):
    """A tool's name, description and parameters."""

    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False


class _Tool(Body):
    """One entry of `tools`."""

    type: Literal["function"]
    function: Function


class _AllowedTools(Body):
    """`tool_choice.allowed_tools`."""

    mode: Literal["auto", "required"] = "auto"
    tools: list[_Tool] = Field(max_length=limits.MAX_TOOLS)


class _ToolChoice(Body):
    """`tool_choice`."""

    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: _AllowedTools | None = None

    @model_validator(mode="after")
    def _has_its_tools(self) -> "_ToolChoice":
        if (self.type == "allowed_tools") != (self.allowed_tools is not None):
            raise ValueError("the type allowed_tools and the field allowed_tools need each other")
        return self


class ChatBody(GenerationBody):
    """The body of /v1/chat/completions."""

    messages: list[_Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: list[_Tool] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: Annotated[_ToolChoice, text_as(lambda text: {"type": text})] = _ToolChoice(
        type="auto"
    )
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field({})
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    functions: Annotated[Any, only("Use tools", [])] = None
    function_call: Annotated[Any, only("Use tool_choice", "none", "auto")] = None
    modalities: Annotated[Any, only("The model writes only text", ["text"])] = None
    audio: Annotated[Any, only("The model writes only text")] = None
    web_search_options: Annotated[Any, only("Offer a search as one of the tools")] = None
    verbosity: Annotated[Any, only("Ask for it in a message", "medium")] = None
    reasoning_effort: Effort | None = None
    reasoning_budget: TokenLimit = -1

    def top_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


def one_chat(translated: Mapping[str, Any], others: Mapping[str, Any] | None) -> ChatBody:
    """A chat request for one answer, from another protocol's fields and those it passes on."""
    given = {name: value for name, value in translated.items() if value is not None}
    body = validate({**(others or {}), **given}, ChatBody)
    if body.n != 1 or body.logprobs:
        message = "This route gives one answer, without logprobs. Use /v1/chat/completions."
        raise RequestError(message, param="logprobs" if body.logprobs else "n")
    return body

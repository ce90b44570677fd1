"""The names in `noria`, and what their options do."""

import asyncio
import dataclasses
import inspect
import json
import re
import warnings
from pathlib import Path

from compatibility.surface.facts import MESSAGES, MODEL, TOOL, json_types

import noria


def _outcome(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except (noria.NoriaError, TypeError) as error:
        return "NoriaError" if isinstance(error, noria.NoriaError) else "TypeError"
    return "returns"


def python_names():
    facts = {}
    for name in noria.__all__:
        value = getattr(noria, name)
        facts[name] = "class" if inspect.isclass(value) else "function"
        facts |= _class_facts(name, value) if inspect.isclass(value) else _parameters(name, value)
    return facts


def _class_facts(name, cls):
    if issubclass(cls, BaseException):
        bases = [base for base in cls.__mro__[1:] if base.__module__ == "builtins"]
        return {f"{name} is a {base.__name__}": True for base in bases}
    facts = {f"{name}[{key}]": "key" for key in getattr(cls, "__optional_keys__", ())}
    for member, value in inspect.getmembers(cls, inspect.isfunction):
        if not member.startswith("_"):
            facts |= {f"{name}.{member}": "method"} | _parameters(f"{name}.{member}", value)
        elif re.fullmatch("__a?(enter|exit|iter|next)__", member):
            facts[f"{name}.{member}"] = "method"
    facts |= {f"{name}.{field} index": n for n, field in enumerate(getattr(cls, "_fields", ()))}
    if dataclasses.is_dataclass(cls):
        facts |= {f"{name}.{field.name}": "field" for field in dataclasses.fields(cls)}
        facts |= _parameters(name, cls)
    return facts


def _parameters(name, function):
    facts, required = {}, []
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            continue
        if each.kind is not each.KEYWORD_ONLY:
            facts[f"{name}({each.name}) position"] = index
        if each.kind is not each.POSITIONAL_ONLY:
            facts[f"{name}({each.name}) by keyword"] = True
        if each.default is each.empty:
            required.append(each.name)
        else:
            is_json = isinstance(each.default, str | int | float | None)
            facts[f"{name}({each.name}) default"] = each.default if is_json else repr(each.default)
    return facts | {f"{name} requires": sorted(required)}


LOAD_OPTIONS = {
    # The default, a value to use, and a value to refuse. A refusal shows that the option is read.
    "vram": (None, None, "lots"),
    "ram": (None, "1G", "lots"),
    "device": ("auto", "cpu", "abacus"),
    "threads": (None, 1, 0),
    "n_gpu_layers": (None, 1, -1),
    "ctx_size": (None, 64, 1),
    "cache_type_k": ("f16", "q8_0", "f1"),
    "cache_type_v": ("f16", "q8_0", "f1"),
    "draft": ("auto", "ngram", "./missing.gguf"),
    "draft_nodes": (None, 2, 0),
    "lora": ((), Path("models/adapter"), ["./missing"]),
    "cache_dir": (None, Path("prefixes"), f"{MODEL}/folder"),
    "tokenizer_rule": (None, "gpt-2", "unknown"),
    "cluster": (None, None, None),
    "stages": (None, None, 0),
    "reader": ("auto", "buffered", "unknown"),
    "no_cpu_experts": (False, True, None),
    "skip_threshold": (None, 1, 2),
    "requant": (None, "Q4_0", "Q0"),
}
SAMPLING_OPTIONS = {
    # The default, and a value that changes the text.
    "max_tokens": (None, 3),
    "temp": (0.8, 0.9),
    "top_k": (40, 39),
    "top_p": (0.95, 0.9),
    "min_p": (0.05, 0.1),
    "repeat_penalty": (1.0, 1.1),
    "stop": ((), list("aeiouAEIOU")),
}
PROMPT_OPTIONS = {"system": (None, "Be brief."), "raw": (False, True)}


def python_load_options():
    def answer(**options):
        with noria.load(Path(MODEL), **{"device": "cpu"} | options) as model:
            completion = model.generate("Hello", temp=0, max_tokens=8)
        return completion.token_ids, completion.stats.bytes_from_disk

    facts = {"load(unknown)": _outcome(answer, unknown=1)}
    defaults = {name: values[0] for name, values in LOAD_OPTIONS.items() if name != "device"}
    facts["load() uses the defaults"] = answer() == answer(**defaults)
    facts["load(device='auto')"] = _outcome(lambda: noria.load(MODEL, device="auto").close())
    facts["load(ram=bytes)"] = _outcome(answer, ram=2**30)
    with warnings.catch_warnings(action="ignore", category=noria.NoriaWarning):
        for name, (_, *values) in LOAD_OPTIONS.items():
            for value in (each for each in values if each is not None):
                facts[f"load({name}={value!s})"] = _outcome(answer, **{name: value})
    return facts


def python_answer_options():
    facts = {}
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        noria.load(MODEL, device="cpu", ctx_size=192) as model,
    ):

        def streamed(prompt, **options):
            with model.stream(prompt, **options) as stream:
                assert "".join(stream) == stream.completion.text
            return stream.completion

        calls = {
            "generate": (model.generate, "Hello", SAMPLING_OPTIONS | PROMPT_OPTIONS),
            "stream": (streamed, "Hello", SAMPLING_OPTIONS | PROMPT_OPTIONS),
            "chat": (model.chat, MESSAGES, SAMPLING_OPTIONS),
        }
        for method, (call, prompt, table) in calls.items():
            # With the other filters off, a change in one option's default shows in the tokens.
            neutral = {"seed": 1, "top_k": 0, "top_p": 1, "min_p": 0}
            for name, values in table.items():
                others = {key: value for key, value in neutral.items() if key != name}
                if name == "top_k":  # Only a flat distribution reaches the fortieth token.
                    others["temp"] = 2
                omitted = call(prompt, **others).token_ids
                for value in values:
                    is_same = call(prompt, **others, **{name: value}).token_ids == omitted
                    facts[f"{method}({name}={value!r}) is as the default"] = is_same
            seeds = [call(prompt, max_tokens=1, **each).seed for each in ({}, {}, {"seed": 7})]
            facts[f"{method}(seed) is random by default"] = seeds[0] != seeds[1]
            facts[f"{method}(seed=7)"] = seeds[2]
            facts[f"{method}(unknown)"] = _outcome(call, prompt, unknown=1)
            facts[f"{method}(temp=-1)"] = _outcome(call, prompt, temp=-1)
        for options in ({}, {"special": False}, {"special": True}):
            completion = model.generate("</s>", raw=True, max_tokens=1, **options)
            facts[f"generate(raw=True, {options}) prompt_ids"] = completion.prompt_ids
        facts["generate(stop=str)"] = _outcome(model.generate, "Hello", stop="a", max_tokens=1)
        facts["generate(messages)"] = _outcome(model.generate, MESSAGES)
        facts["chat(str)"] = _outcome(model.chat, "Hello")
        with model.stream(MESSAGES) as stream:
            facts["Stream.completion at the start"] = stream.completion
        caught.clear()
        full = model.generate("a" * 190, raw=True, temp=0)
        facts["a full context: finish_reason"] = full.finish_reason
        facts["a full context warns"] = any(
            issubclass(each.category, noria.NoriaWarning) for each in caught
        )
    facts["generate after close"] = _outcome(model.generate, "Hello")
    return facts | json_types("Completion", dataclasses.asdict(full))


def python_calls():
    """Lists, asyncio, scores, tokens, constraints and named adapters."""
    short = {"temp": 0, "max_tokens": 4}

    async def without_blocking(model):
        pieces = [piece async for piece in model.astream("Hello", **short)]
        answers = await model.agenerate("Hello", **short), await model.achat(MESSAGES, **short)
        return ["".join(pieces), *(each.text for each in answers)]

    adapters = {"tuned": "models/adapter"}
    with noria.load(MODEL, device="cpu", parallel=2, adapters=adapters) as model:
        plain, tuned = (model.generate("Hello", **short, **a) for a in ({}, {"adapter": "tuned"}))
        facts = {
            "generate(list)": [each.token_ids for each in model.generate(["Hello", "a"], **short)],
            "asyncio gives the same text": asyncio.run(without_blocking(model)) == [plain.text] * 3,
            "generate(adapter) changes the tokens": tuned.token_ids != plain.token_ids,
            "generate(adapter=unknown)": _outcome(model.generate, "Hello", adapter="unknown"),
            "tokenize": model.tokenize("the</s>"),
            "tokenize(special=True)": model.tokenize("the</s>", special=True),
            "detokenize": model.detokenize([258, 1]),
            "detokenize(special=True)": model.detokenize([258, 1], special=True),
        }
        constraints = {"choices": ["up"], "regex": "up", "grammar": 'root ::= "up"'}
        for name, value in (constraints | {"json_schema": {"const": 7}}).items():
            answer = model.generate("Hello", temperature=0, **{name: value})
            facts[f"generate({name})"] = answer.content.strip()
        called = model.chat(MESSAGES, temp=0, tools=[TOOL], tool_choice="required", logprobs=2)
        score = model.score("a", "b")
    facts["chat(tools)"] = [[each.name, json.loads(each.arguments)] for each in called.tool_calls]
    facts["chat(logprobs=2)"] = [type(each).__name__ for each in called.logprobs[0].top[1]]
    return facts | json_types("Score", dataclasses.asdict(score))

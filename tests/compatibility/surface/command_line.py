"""Commands, their flags, their exit codes and what they print."""

import csv
import io
import os
from pathlib import Path
from unittest import mock

import typer
from compatibility.harness import (
    EXAMPLES,
    GREEDY,
    invoke,
    read_jsonl,
    run,
    run_json,
    write_json,
    write_jsonl,
)
from compatibility.surface.facts import CHAT, COMPLETIONS, MESSAGES, MODEL, json_types
from compatibility.surface.variables import write_hub_cache


def commands():
    """Read from the parser that `main` builds, since help texts are not frozen."""
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as call:
        invoke("")
    root, facts = typer.main.get_command(call.call_args.args[0]), {}
    for name, command in {"noria": root, **root.commands}.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        facts[f"{name} requires"] = sum(each.required for each in command.params)
        facts |= {f"{name} argument {index}": True for index in range(len(arguments))}
        for each in (each for each in command.params if each not in arguments):
            kind = "switch" if each.is_flag else "repeatable" if each.multiple else "value"
            long, *others = sorted([*each.opts, *each.secondary_opts], key=len, reverse=True)
            default = list(each.default or ()) if each.multiple else each.default
            for flag in (long, *others):
                facts[f"{name} {flag}"] = f"{kind}, default {default!r}"
            facts |= {f"{name} {flag} is {long}": True for flag in others}
        prefix = "" if command is root else name
        facts |= {f"{name} {flag}": invoke(f"{prefix} {flag}").status for flag in ("-h", "--help")}
    return facts


class _Interrupted(io.BytesIO):
    def read(self, *_):
        raise KeyboardInterrupt


def exit_codes():
    write_jsonl("some.jsonl", [{"prompt": "Hello"}, {}])
    write_jsonl("none.jsonl", [{}])
    Path("text.txt").write_text("Hello")
    lines = [
        "", "--version", "unknown", "run --unknown", f"run {MODEL} --temp warm", "run -p Hello",
        "run ./missing.gguf -p Hello", f"run {MODEL} -p Hello --temp -1", f"run {MODEL}",
        f"run -m {MODEL} -f text.txt {GREEDY}", f"chat {MODEL} {GREEDY}", f"batch {MODEL}",
        f"batch -m {MODEL} some.jsonl -o some.out {GREEDY}",
        f"batch {MODEL} some.jsonl -o some.out {GREEDY} --seed 1",
        f"batch {MODEL} none.jsonl -o none.out {GREEDY}", f"ask {MODEL} -p Hello",
        f"quantize {MODEL}", f"serve {MODEL} --port 65536",
    ]  # fmt: skip
    facts = {f"noria {line}": invoke(line).status for line in lines}
    facts["text on stdin"] = invoke(f"run {MODEL} {GREEDY}", "Hello").status
    return facts | {"Ctrl-C": invoke(f"run {MODEL}", _Interrupted()).status}


def json_outputs():
    Path("text.txt").write_text("A noria lifts water. " * 60)
    Path("docs").mkdir()
    Path("docs/wheel.txt").write_text("A noria lifts water.")
    write_hub_cache(Path("cache/huggingface/hub"))
    scoring = f"perplexity {MODEL} -f text.txt --device cpu"
    lines = {
        "run": f"run {MODEL} -p Hello {GREEDY}",
        "ask": f"ask {MODEL} -p Why? --docs docs --embedder models/embedder {GREEDY}",
        "tokenize": f"tokenize {MODEL} -p Hello",
        "plan": f"plan {MODEL} --gpu rtx3090",
        "plan with experts": "plan models/moe --gpu rtx3090",
        "plan with stages": f"plan {MODEL} --gpu rtx3090 --stages 2",
        "bench": f"bench {MODEL} --device cpu",
        "perplexity": scoring,
        "perplexity --against": f"{scoring} --against models/dense",
        "quantize": "quantize models/dense out.gguf --type Q8_0 --device cpu",
        "models": "models --device cpu",
    }
    with mock.patch.dict(os.environ, HOME=str(Path.cwd())):
        outputs = {name: run_json(line) for name, line in lines.items()}
    facts = {}
    for name, output in outputs.items():
        facts |= json_types(name, output)
    return facts | {
        "bench: default rows": [each["rows"] for each in outputs["bench"]["passes"]],
        "bench: default prompt": outputs["bench"]["prompt"]["rows"],
        "perplexity: tokens in default windows": outputs["perplexity"]["scored_tokens"],
        "models: fit": [each["fit"] for each in outputs["models"]["models"]],
        "tokenize: plain output": run(lines["tokenize"]),
    }


def adapter_outputs():
    write_jsonl("examples.jsonl", EXAMPLES)
    write_json("schema.json", {"type": "object"})
    checks = "--match exact --match contains --schema schema.json"
    lines = {
        "plan --train": f"plan --train {MODEL} examples.jsonl --gpu rtx3090",
        "train": f"train {MODEL} examples.jsonl -o trained --steps 1 --held-out 0.25 --device cpu",
        "eval": f"eval {MODEL} examples.jsonl --lora trained {checks} {GREEDY}",
    }
    facts = {}
    for name, line in lines.items():
        facts |= json_types(name, run_json(line))
    return facts | {f"train writes {path.name}": True for path in Path("trained").iterdir()}


def each_document_output():
    Path("docs").mkdir()
    Path("docs/wheel.txt").write_text("A noria lifts water.")
    command = f"ask {MODEL} -p Why? --docs docs --embedder models/embedder --each {GREEDY}"
    facts = json_types("summary", run_json(f"{command} -o out.jsonl"))
    run(f"{command} -o out.csv")
    columns = next(csv.reader(Path("out.csv").read_text("utf-8-sig").splitlines()))
    facts |= {f"column {index}": name for index, name in enumerate(columns)}
    return facts | json_types("row", *read_jsonl("out.jsonl"))


def doctor_output():
    """Which values are null depends on the machine, and the fields below `facts` may change."""
    report = run_json(f"doctor {MODEL} --device cpu")
    facts = json_types("doctor", report | {"facts": {}, "rates": {}, "findings": []})
    for part in ("facts", "rates"):
        facts |= {f"doctor: $.{part}.{name}": "present" for name in report[part]}
    # A machine may have no findings, so their fields are listed here and not recorded.
    nullable = {"remedy": str, "command": str, "tokens_per_s": int | float}
    fields = {"topic": str, "text": str} | {name: kind | None for name, kind in nullable.items()}
    for name, kind in fields.items():
        facts[f"doctor: $.findings[].{name}"] = all(
            isinstance(finding[name], kind) for finding in report["findings"]
        )
    return facts


def batch_output():
    requests = {
        "prompt": {"id": "a", "prompt": "Hello"},
        "messages": {"messages": MESSAGES},
        "choices": {"prompt": "Hello", "n": 2},
        "OpenAI chat": {"custom_id": "b", "url": CHAT, "body": {"messages": MESSAGES}},
        "OpenAI completion": {"custom_id": "c", "url": COMPLETIONS, "body": {"prompt": "Hello"}},
        "OpenAI error": {"custom_id": "d", "method": "POST", "url": CHAT, "body": {}},
        "repeated id": {"id": "a", "prompt": "Hello"},
        "long prompt": {"prompt": "a" * 2000},
    }
    write_jsonl("in.jsonl", requests.values())
    with Path("in.jsonl").open("a") as file:
        file.write("not JSON\n")
    facts = json_types("summary", run_json(f"batch {MODEL} in.jsonl -o out.jsonl {GREEDY}"))
    records = sorted(read_jsonl("out.jsonl"), key=lambda record: record["line"])
    for name, record in zip([*requests, "not JSON"], records, strict=True):
        facts |= json_types(name, record) | {f"{name}: id": record["id"]}
        facts[f"{name}: error code"] = (record.get("error") or {}).get("code")
    return facts

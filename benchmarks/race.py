"""Time whole answers by the clock, from any server with OpenAI's API.

    python benchmarks/race.py --vram 24 greedy sampled:4 -- noria serve MODEL --port {port}

It starts the server on this machine, and prints a line of JSON for each case. `CASE:N` takes only
N of the prompts, which were written by a language model. `tokens_per_s` counts the tokens after
each answer's first text, over the time after it. `overall` counts all tokens over all the time.
"""

import argparse
import hashlib
import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import smaller_pc

PROMPTS = Path(__file__).with_name("race_prompts.jsonl")
LONG_TEXT, LONG_LETTERS = Path("/usr/share/common-licenses/GPL-3"), 28_000
STEPS = {
    "type": "object",
    "properties": {
        "topic": {"type": "string"},
        "steps": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["topic", "steps"],
    "additionalProperties": False,
}
CASES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "short": {"max_tokens": 24},
    "sampled": {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "seed": 1},
    "schema": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": STEPS}}
    },
    "crowd": {},
    "long": {},
}
TIMEOUT_S = 300


class Answer(NamedTuple):
    """One streamed reply: the seconds until its first text, and those after it."""

    wait: float
    seconds: float
    text: str
    usage: dict[str, Any]


def ask(url: str, prompt: str, **fields: object) -> Answer:
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 128, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}, **fields}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(
        f"{url}/v1/chat/completions", json.dumps(body).encode(), headers
    )
    start, first, text, usage = time.perf_counter(), 0.0, "", {}
    with urllib.request.urlopen(request, timeout=TIMEOUT_S) as events:
        for chunk in (json.loads(line[6:]) for line in events if line.startswith(b"data: {")):
            if "error" in chunk:
                raise RuntimeError(chunk["error"])
            usage = chunk.get("usage") or usage
            text += "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
            if text and not first:
                first = time.perf_counter()
    return Answer(first - start, time.perf_counter() - first, text, usage)


def run_case(url: str, case: str, prompts: Sequence[str]) -> dict[str, Any]:
    name, _, count = case.partition(":")
    prompts = prompts[:: len(prompts) // int(count or len(prompts))]
    if name == "long":
        prompts = [f"{LONG_TEXT.read_text()[:LONG_LETTERS]}\n\n{each}".lstrip() for each in prompts]
    start = time.perf_counter()
    with ThreadPoolExecutor(len(prompts) if name == "crowd" else 1) as pool:
        answers = list(pool.map(partial(ask, url, **CASES[name]), prompts))
    tokens = [each.usage["completion_tokens"] for each in answers]
    return {
        "case": case,
        "tokens_per_s": round((sum(tokens) - len(tokens)) / sum(a.seconds for a in answers), 2),
        "overall": round(sum(tokens) / (time.perf_counter() - start), 2),
        "each": [round((n - 1) / a.seconds, 1) for n, a in zip(tokens, answers, strict=True)],
        "waits": [round(each.wait, 2) for each in answers],
        "prompt_tokens": answers[0].usage["prompt_tokens"],
        "texts": [hashlib.sha256(each.text.encode()).hexdigest()[:4] for each in answers],
    }


class ServerError(Exception):
    """The server ended before it was ready."""


def wait_until_ready(server: subprocess.Popen[bytes], url: str) -> None:
    while server.poll() is None:
        try:
            urllib.request.urlopen(f"{url}/health", timeout=TIMEOUT_S).close()
            return
        except OSError:
            time.sleep(0.1)
    raise ServerError(f"{server.args} ended before it was ready")


@contextmanager
def serving(
    command: Sequence[object], vram: float | None, ram: float | None = None
) -> Iterator[tuple[str, float]]:
    """Run a server within so many GiB, on `{port}`. Yields its address, and its time to start."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, words = f"http://127.0.0.1:{port}", [str(word).format(port=port) for word in command]
    with smaller_pc.free_vram(vram), smaller_pc.memory_group(ram) as prefix:
        start = time.perf_counter()
        with subprocess.Popen([*prefix, *words], stdout=sys.stderr) as server:
            try:
                wait_until_ready(server, url)
                yield url, time.perf_counter() - start
            finally:
                server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", help=", ".join(CASES))
    parser.add_argument("--prompts", type=Path, default=PROMPTS)
    parser.add_argument("--vram", type=float, help="leave the server only this many GiB")
    divide = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, command = parser.parse_args(sys.argv[1:divide]), sys.argv[divide + 1 :]
    if not command or any(case.partition(":")[0] not in CASES for case in args.cases):
        parser.error("give known cases, then --, then the server's command")
    prompts = [json.loads(line)["prompt"] for line in args.prompts.read_text().splitlines()]
    with serving(command, args.vram) as (url, ready):
        first = ready + ask(url, "Count from one to twenty.", max_tokens=12).wait
        print(json.dumps({"ready_s": round(ready, 1), "first_token_s": round(first, 1)}))
        for case in args.cases:
            print(json.dumps(run_case(url, case, prompts)), flush=True)


if __name__ == "__main__":
    main()

"""Models with experts through `noria serve` and llama-server, as on a smaller PC.

    python benchmarks/experts.py FOLDER [CASE ...] --llama-server PATH [--cpu-shares 0.5 0.7]

It writes the Q4_K_M models that FOLDER lacks, and needs root for a limit on RAM. One client times
both servers. Prompts are random tokens, and answers are sampled at a temperature that keeps them
varied. llama-server runs with as many layers resident as fit, and with its expert cache at each CPU
share. With a limit on RAM it maps the file, and a read-ahead of megabytes makes it thrash.
"""

import argparse
import itertools
import json
import random
import re
import socket
import statistics
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import race
import smaller_pc
import synthetic_recent

from noria.base.units import MIB
from noria.kernels.devices import default_threads
from noria.kernels.pages import CacheTypes
from noria.loading.model_files import ModelFiles
from noria.planning.capacity import cache_bytes, state_bytes
from noria.planning.layout import Layout


class Case(NamedTuple):
    """A model, and the GiB that it may have. None is no limit."""

    model: str
    vram: int | None
    ram: int | None = None


CASES = {
    "30b": Case("qwen3-30b-a3b", 8),
    "30b-resident": Case("qwen3-30b-a3b", None),
    "mixtral": Case("mixtral-8x7b", 12),
    "80b": Case("qwen3-next", 12),
    "80b-disk": Case("qwen3-next", 12, 24),
    "flash-next": Case("flash-next", 12, 64),
}
PROMPT, CONTEXT, SECONDS, MOST_TOKENS = 2048, 4096, 2.0, 512
ANSWERS, PROMPTS = 3, 5
THRASHING_S = 10
"""A server whose answer takes this much longer than was meant is not warmed up any further."""
SLOW_PYTHON = Path(__file__).with_name("slow_python.py")
COUNTERS = (
    "expert_hits_total",
    "expert_uses_total",
    'streamed_bytes_total{tier="disk"}',
    "generated_tokens_total",
)
LLAMA_OVERHEADS_MIB = (900, 1300, 1700)
"""What to leave beside llama.cpp's cache for CUDA and its buffers, until it runs."""


class Speeds(NamedTuple):
    """Tokens a second, and how noria's cache did while it decoded."""

    decode: float
    prompt: float | None
    hits: float | None = None
    disk_bytes_per_token: float | None = None


def complete(url: str, prompt: int, answer: int) -> float:
    """The seconds for a whole request with so many tokens."""
    body = {"prompt": random.choices(range(300, 30_000), k=prompt), "n_predict": answer}
    body |= {"temperature": 2, "top_k": 40, "top_p": 1, "min_p": 0, "ignore_eos": True}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/completion", json.dumps(body).encode(), headers)
    start = time.perf_counter()
    with urllib.request.urlopen(request, timeout=race.TIMEOUT_S) as reply:
        assert json.load(reply)["tokens_predicted"] >= answer
    return time.perf_counter() - start


def expert_counts(url: str) -> list[float]:
    """noria's hits, uses, bytes from the disk and tokens so far. llama-server has no such page."""
    with suppress(OSError), urllib.request.urlopen(f"{url}/metrics") as reply:
        text = reply.read().decode()
        return [float(re.findall(rf"^noria_{name} (\S+)", text, re.M)[0]) for name in COUNTERS]
    return []


def warmed_count(url: str, warm_up_s: float) -> int:
    """Let the caches learn the model's favourites. Returns the tokens for the timed answer."""
    count, warmed = 4, complete(url, 1, 1)
    for number in itertools.count():
        seconds = complete(url, 1, count)
        warmed, rate = warmed + seconds, count / seconds
        print(f"after {warmed:.0f} s: {count} tokens at {rate:.2f} a second", file=sys.stderr)
        count = min(max(int(rate * max(SECONDS, warm_up_s / 4)), 4), MOST_TOKENS)
        if seconds > THRASHING_S + warm_up_s / 4 or (number >= 2 and warmed >= warm_up_s):
            break
    return count


def in_turns(work: Callable[[], float], repeats: int, switch: str | None) -> list[list[float]]:
    """Repeated results of `work`; and with a `switch`, those with slow Python between them."""
    usual, slow = [], []
    for _ in range(repeats):
        usual.append(work())
        if switch:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(switch)
                slowdown = float(connection.recv(64))
                print(f"Python takes {slowdown:.2f} times as long", file=sys.stderr)
                slow.append(work())
    print("tokens a second:", *(f"{each:.1f}" for each in usual + slow), file=sys.stderr)
    return [usual, slow] if switch else [usual]


def measure(
    url: str, warm_up_s: float, *, prompts: bool, switch: str | None = None
) -> list[Speeds]:
    """The median answer and the best prompt; and with a `switch`, the same with slow Python."""
    count, before = warmed_count(url, warm_up_s), expert_counts(url)
    answers = in_turns(
        lambda: count / (complete(url, 1, count + 1) - complete(url, 1, 1)), ANSWERS, switch
    )
    counts = [new - old for new, old in zip(expert_counts(url), before, strict=True)]
    traffic = (counts[0] / counts[1], counts[2] / counts[3]) if counts else ()
    reads = in_turns(lambda: PROMPT / complete(url, PROMPT, 1), PROMPTS if prompts else 0, switch)
    return [
        Speeds(statistics.median(rates), max(reads[n], default=None), *traffic)
        for n, rates in enumerate(answers)
    ]


@contextmanager
def serving(command: Sequence[object], case: Case, path: Path) -> Iterator[str]:
    random.seed(0)
    if case.ram:
        smaller_pc.evict(path)
    with race.serving(command, case.vram, case.ram) as (url, _):
        yield url


def llama_settings(path: Path, case: Case, shares: Sequence[float]) -> list[list[list[object]]]:
    """Each way to run llama-server, as flags to try in turn until it has enough VRAM."""
    loading = ["-lm", "mmap" if case.ram else "none"]
    fitted = [[*loading, "-b", PROMPT, "-ub", PROMPT, "-fitt", 256]]
    if not case.vram:
        return [fitted]
    checkpoint = ModelFiles(path).checkpoint
    layout = Layout.of(checkpoint)
    dense = sum(info.size for info in (*layout.layer_matrices, layout.ends[0]))
    kept = cache_bytes(checkpoint.config, CacheTypes(), CONTEXT) + state_bytes(checkpoint.config)
    # Its prompts copy one matrix of all of a layer's experts at a time.
    copied = max(len(layer) * info.size for layer in layout.experts for info in layer[0])
    room = case.vram * 1024 - (dense + kept + copied) // MIB
    cached = [*loading, "-ngl", 99, "-cmoe", "-fit", "off", "-ub", 128, "--moe-cache-cpu-share"]
    return [fitted] + [
        [[*cached, share, "--moe-cache-mib", room - spare] for spare in LLAMA_OVERHEADS_MIB]
        for share in shares
    ]


def report(name: str, engine: str, speeds: Speeds) -> None:
    prompt = f"{speeds.prompt:,.0f}" if speeds.prompt else ""
    hits = f"{speeds.hits:.0%}" if speeds.hits else ""
    disk = f"{speeds.disk_bytes_per_token / 1e6:.0f}" if speeds.disk_bytes_per_token else ""
    print(f"| {name} | {engine} | {speeds.decode:.2f} | {prompt} | {hits} | {disk} |", flush=True)


def compare(name: str, args: argparse.Namespace) -> None:
    case = CASES[name]
    path, prompts = synthetic_recent.ensure(args.folder, case.model), name != "80b-disk"
    model = [path, "-c", CONTEXT, "--draft", "none"]
    if args.plan:
        planning = sys.executable, "-m", "noria", "plan", *model, "--json"
        plan = smaller_pc.result_of(*planning, vram=case.vram, ram=case.ram)
        report(
            name, "noria plan", Speeds(plan["predicted"]["tokens_per_s"], None, plan["hit_rate"])
        )
    serve = ["serve", *model, "--port", "{port}", "--parallel", 1]
    with tempfile.TemporaryDirectory() as folder:
        switch = f"{folder}/switch" if args.slow_python else None
        program = [SLOW_PYTHON, switch] if switch else ["-m", "noria"]
        with serving([sys.executable, *program, *serve], case, path) as url:
            measured = measure(url, args.warm_up, prompts=prompts, switch=switch)
    for engine, speeds in zip(["noria", "noria with slow Python"], measured, strict=False):
        report(name, engine, speeds)
    server = [args.llama_server, "-m", path, "--port", "{port}", "-c", CONTEXT, "-np", 1]
    server += ["-fa", "on", "-t", default_threads(), "--cache-ram", 0, "--no-warmup"]
    for tries in llama_settings(path, case, args.cpu_shares) if args.llama_server else ():
        for flags in tries:
            with suppress(race.ServerError, OSError):
                takes_prompts = prompts and PROMPT in flags
                with serving([*server, *flags], case, path) as url:
                    (speeds,) = measure(url, args.warm_up, prompts=takes_prompts)
                report(name, " ".join(map(str, ["llama-server", *flags])), speeds)
                break
        else:
            print(f"| {name} | llama-server did not run with {tries[-1]} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--llama-server")
    parser.add_argument("--cpu-shares", nargs="*", type=float, default=[0, 0.5, 0.7, 0.95])
    parser.add_argument("--slow-python", action="store_true", help="time noria that way too")
    parser.add_argument("--plan", action="store_true", help="show what `noria plan` predicts")
    parser.add_argument("--warm-up", type=float, default=0, help="the least seconds of decoding")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(unknown)}")
    args.folder.mkdir(parents=True, exist_ok=True)
    print(f"| case | engine | decode | prompt of {PROMPT:,} | hits | MB a token from the disk |")
    print("|---|---|---|---|---|---|")
    for name in args.cases or CASES:
        compare(name, args)


if __name__ == "__main__":
    main()

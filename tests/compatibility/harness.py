"""Run noria as a user does, in a temporary folder that holds the tiny models."""

import fcntl
import io
import json
import os
import shlex
import shutil
import sys
import warnings
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import noria
from noria.cli.main import main

RELEASES = Path(__file__).resolve().parent / "releases"
MODELS = RELEASES.with_name("models")
FIXED_PATH = Path("/tmp/noria-compatibility")
"""Some stored formats are keyed by absolute paths, so their tests run where they were recorded."""
MTIME_NS = 1_700_000_000 * 10**9
"""The modification time of each model file. Git does not keep it, but some formats depend on it."""
GREEDY = "--device cpu --temp 0 -n 8"
EXAMPLES = [{"prompt": f"After {n}?", "answer": str(n + 1)} for n in range(4)]
NORIA = [sys.executable, "-m", "noria"]


class Result(NamedTuple):
    status: int
    stdout: str
    stderr: str


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def write_json(path, value):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", "utf-8")


def write_jsonl(path, values):
    Path(path).write_text("".join(f"{json.dumps(value)}\n" for value in values))


def invoke(command, stdin=""):
    """Run a command line in this process. `stdin` is text or a binary stream."""
    stream = io.BytesIO(stdin.encode()) if isinstance(stdin, str) else stdin
    stdout, stderr, status = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["noria", *shlex.split(command)]),
        mock.patch.object(sys, "stdin", io.TextIOWrapper(stream, "utf-8")),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        warnings.catch_warnings(),
    ):
        try:
            main()
        except SystemExit as end:
            status = end.code or 0
    return Result(status, stdout.getvalue(), stderr.getvalue())


def run(command, stdin=""):
    """The stdout of a command that must succeed."""
    result = invoke(command, stdin)
    assert result.status == 0, f"noria {command}\n{result.stderr}"
    return result.stdout


def run_json(command):
    return json.loads(run(f"{command} --json"))


def copy_private(source, target):
    """Copy a folder with the permissions that noria requires of its caches."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    for path in (Path(target), *Path(target).rglob("*")):
        if not path.is_symlink():
            path.chmod(0o700 if path.is_dir() else 0o600)


@contextmanager
def workspace(folder):
    """Work in `folder`, with the tiny models in `models` and an empty cache in `cache`."""
    shutil.copytree(MODELS, folder / "models")
    for path in (folder / "models").rglob("*"):
        os.utime(path, ns=(MTIME_NS, MTIME_NS))
    # The compiled CPU kernels stay shared, since compiling them again would take most of the time.
    kernels = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "noria/cpu"
    kernels.mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder / "cache/noria").mkdir(parents=True)
    (folder / "cache/noria/cpu").symlink_to(kernels)
    foreign = ("HF_", "HUGGING", "NORIA_")
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(foreign) and not name.lower().endswith("_proxy")
    } | {
        "XDG_CACHE_HOME": str(folder / "cache"),
        "OLLAMA_MODELS": str(folder / "no-ollama"),
        "PYTHONPATH": str(Path(noria.__file__).resolve().parents[1]),
    }
    with mock.patch.dict(os.environ, environment, clear=True), chdir(folder):
        yield


@contextmanager
def fixed_workspace():
    """A workspace at `FIXED_PATH`. A lock makes parallel test processes take turns."""
    lock_path = FIXED_PATH.with_suffix(".lock")
    if not lock_path.exists():
        lock_path.touch()
    with lock_path.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(FIXED_PATH, ignore_errors=True)
        FIXED_PATH.mkdir(mode=0o700)
        try:
            with workspace(FIXED_PATH):
                yield
        finally:
            shutil.rmtree(FIXED_PATH)

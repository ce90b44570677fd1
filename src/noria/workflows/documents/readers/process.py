"""Documents are parsed in another process, so one that hangs or crashes its parser can be named."""

import json
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from typing import NamedTuple

from noria.base.errors import NoriaError
from noria.base.units import format_size
from noria.workflows.documents import limits
from noria.workflows.documents.passages import Passage
from noria.workflows.documents.readers.kinds import Kind

_WORKER = "noria.workflows.documents.readers.worker"
_INSTALL = "In noria's source folder, run: pip install '.[ask]'"


class Reading(NamedTuple):
    passages: list[Passage]
    problem: str = ""
    """Why some or all of the document is not among them."""


class StoppedError(Exception):
    """The process was ended from outside, which says nothing about the document."""


def require_libraries() -> None:
    if not (find_spec("pypdfium2") and find_spec("docx")):
        raise NoriaError(f"reading documents needs the extra `ask`. {_INSTALL}")


class Reader:
    """The process starts on first use, and ends on `close()` or with this one."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def read(self, kind: Kind, data: bytes) -> Reading:
        process = self._process or self._start()
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.writelines([f"{kind} {len(data)}\n".encode(), data])
            process.stdin.flush()
        if (line := process.stdout.readline()).endswith(b"\n"):
            reply = json.loads(line)
            return Reading([Passage(*fields) for fields in reply["passages"]], reply["problem"])
        status = process.wait()
        self.close()
        if status in (-signal.SIGKILL, -signal.SIGTERM):
            raise StoppedError("its reader was killed, perhaps for lack of memory. Try again.")
        if status == -signal.SIGPROF:
            return Reading([], f"reading it takes over {limits.READING_CPU_S} s. Split it.")
        cause = f"it is damaged, or needs over {format_size(limits.READING_BYTES)} of memory"
        return Reading([], f"its reader crashed (status {status}): {cause}. Get another copy.")

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()

    def _start(self) -> "subprocess.Popen[bytes]":
        bounds = map(str, (limits.READING_BYTES, limits.READING_CPU_S))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", _WORKER, *bounds],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the caller to handle
        )
        assert self._process.stdout
        if self._process.stdout.readline() != b"ready\n":
            raise NoriaError(f"the document libraries do not load. {_INSTALL} --force-reinstall")
        return self._process

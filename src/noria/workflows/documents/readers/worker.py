"""The process that parses documents, with limits on its time and memory.

It reads a line `KIND SIZE` and that many bytes, and answers with a line of JSON.
"""

import json
import resource
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from noria.base.errors import NoriaError, NoriaWarning
from noria.base.units import format_size
from noria.workflows.documents import limits
from noria.workflows.documents.passages import Run, split
from noria.workflows.documents.readers.html import read_html
from noria.workflows.documents.readers.pdf import read_pdf
from noria.workflows.documents.readers.plain import read_markdown, read_text
from noria.workflows.documents.readers.word import read_word

_READERS: dict[str, Callable[[bytes], Iterator[Run]]] = {
    "text": read_text,
    "markdown": read_markdown,
    "html": read_html,
    "pdf": read_pdf,
    "word": read_word,
}


def parse(kind: str, data: bytes) -> dict[str, Any]:
    """The passages, and a problem that says what is not among them."""
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            passages = list(split(_bounded(_READERS[kind](data))))
    except NoriaError as error:
        return {"passages": [], "problem": str(error)}
    except MemoryError:
        limit = format_size(limits.READING_BYTES)
        return {"passages": [], "problem": f"reading it takes over {limit} of memory. Split it."}
    # A damaged file can make a parser raise anything, and must not stop the other files.
    except Exception as error:
        cause = f"{type(error).__name__}: {error!s:.100}"
        return {"passages": [], "problem": f"it is damaged ({cause}). Get another copy."}
    assert caught is not None
    problem = " ".join(str(each.message) for each in caught if each.category is NoriaWarning)
    if not passages and not problem and (kind == "word" or (kind == "html" and data.strip())):
        problem = "it has no text, and pictures and scripts are not read."
    return {"passages": passages, "problem": problem}


def _bounded(runs: Iterator[Run]) -> Iterator[Run]:
    size = 0
    for run in runs:
        size += len(run.text.encode(errors="replace"))
        if size > limits.TEXT_BYTES:
            raise NoriaError(f"it has over {format_size(limits.TEXT_BYTES)} of text. Split it.")
        yield run


def _serve(memory_bytes: int, cpu_s: float) -> None:
    inherited = resource.getrlimit(resource.RLIMIT_AS)[0]
    if inherited == resource.RLIM_INFINITY or inherited > memory_bytes:
        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file would hold the document.
    print("ready", flush=True)
    while request := sys.stdin.buffer.readline():
        kind, size = request.decode().split()
        signal.setitimer(signal.ITIMER_PROF, cpu_s)
        print(json.dumps(parse(kind, sys.stdin.buffer.read(int(size)))), flush=True)


if __name__ == "__main__":
    _serve(int(sys.argv[1]), float(sys.argv[2]))

"""Bring an index up to date with its folder."""

import hashlib
from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from noria.base.progress import Progress
from noria.workflows.documents.folder import File, refusal
from noria.workflows.documents.index import Index
from noria.workflows.documents.readers.process import Reader, StoppedError

if TYPE_CHECKING:
    from noria.workflows.documents.embedding.embedder import Embedder

READING = 1
"""Raise this when the same bytes would give other passages or terms. Files are then read again."""
BATCH = 16


def read_changes(index: Index, files: Sequence[File], progress: Progress) -> dict[str, str]:
    """The result says, by name, why a file or a part of it is not in the index."""
    known = index.stamps()
    changed = [file for file in files if not file.stamp or _stamp(file) != known.get(file.name)]
    failures = {}
    with closing(Reader()) as reader, progress("Reading", len(changed), "steps") as advance:
        for file in changed:
            try:
                _read(index, file, reader)
            except OSError as error:
                failures[file.name] = refusal(error)
            except StoppedError as error:
                failures[file.name] = str(error)
            advance(1)
    # This comes last, since a file that has gone may have been met under a new name.
    index.forget(known.keys() - {file.name for file in files} | failures.keys())
    return index.problems() | failures


def embed_changes(index: Index, embedder: "Embedder", progress: Progress) -> None:
    missing = index.unembedded(embedder.identity)
    with progress(f"Indexing {len(missing):,} passages", len(missing), "steps") as advance:
        for start in range(0, len(missing), BATCH):
            keys = missing[start : start + BATCH]
            vectors = embedder.passages([index.passage(key).headed for key in keys])
            index.add_vectors(embedder.identity, keys, vectors)
            advance(len(keys))


def _stamp(file: File) -> str | None:
    return file.stamp and f"{READING} {file.stamp}"


def _read(index: Index, file: File, reader: Reader) -> None:
    """The stamp is older than the bytes, so a write in between shows on the next run."""
    data = file.read()
    digest = f"{READING} {file.kind} ".encode() + hashlib.sha256(data).digest()
    if not index.has_document(digest):
        index.add_document(digest, *reader.read(file.kind, data))
    index.set_file(file.name, _stamp(file), digest)

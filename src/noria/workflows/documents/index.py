"""What is known of a folder. Each change is one transaction, so a kill leaves it consistent.

A file names a document, which is known by its bytes, so a renamed file is not read again. A vector
is known by its passage's text, so an edit costs only the passages that it touches.
"""

import hashlib
import os
import sqlite3
from collections.abc import Collection, Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from noria.workflows.documents import terms
from noria.workflows.documents.passages import Passage

Vectors: TypeAlias = NDArray[np.float32]

_STORED = np.dtype("<f2")
_FIELDS = ", ".join(Passage._fields)
_BATCH = 4096


class Index:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._run = database.execute

    def stamps(self) -> dict[str, str | None]:
        rows = self._run("SELECT name, stamp FROM files")
        return {os.fsdecode(name): stamp for name, stamp in rows}

    def has_document(self, digest: bytes) -> bool:
        return bool(self._run("SELECT 1 FROM documents WHERE digest = ?", [digest]).fetchone())

    def add_document(self, digest: bytes, passages: Sequence[Passage], problem: str) -> None:
        with self._database:
            document = self._run("INSERT INTO documents VALUES (NULL, ?, ?)", [digest, problem])
            for passage in passages:
                text_digest = hashlib.sha256(passage.headed.encode()).digest()[:16]
                row = self._run(
                    f"INSERT INTO passages (document, digest, {_FIELDS}) VALUES (?,?,?,?,?,?,?)",
                    [document.lastrowid, text_digest, *passage],
                )
                self._run(
                    "INSERT INTO words (rowid, terms) VALUES (?, ?)",
                    [row.lastrowid, terms.indexed(passage.headed)],
                )

    def set_file(self, name: str, stamp: str | None, digest: bytes) -> None:
        with self._database:
            self._run(
                "REPLACE INTO files SELECT ?, ?, id FROM documents WHERE digest = ?",
                [os.fsencode(name), stamp, digest],
            )

    def forget(self, names: Collection[str]) -> None:
        """Remove these files, and every trace of the documents that no file names any more."""
        unnamed = "SELECT id FROM documents WHERE id NOT IN (SELECT document FROM files)"
        orphans = f"SELECT id FROM passages WHERE document IN ({unnamed})"
        with self._database:
            for name in names:
                self._run("DELETE FROM files WHERE name = ?", [os.fsencode(name)])
            if not self._run(unnamed).fetchone():
                return
            self._run(f"DELETE FROM words WHERE rowid IN ({orphans})")
            self._run(f"DELETE FROM passages WHERE id IN ({orphans})")
            self._run(f"DELETE FROM documents WHERE id IN ({unnamed})")
            self._run("DELETE FROM vectors WHERE digest NOT IN (SELECT digest FROM passages)")
            # Deleted words stay in the table's segments until those are merged.
            self._run("INSERT INTO words (words) VALUES ('optimize')")

    def problems(self) -> dict[str, str]:
        rows = self._run(
            "SELECT name, problem FROM files JOIN documents ON id = document WHERE problem != ''"
        )
        return {os.fsdecode(name): problem for name, problem in rows}

    def size(self) -> int:
        return int(self._run("SELECT count(*) FROM passages").fetchone()[0])

    def unembedded(self, embedder: bytes) -> list[int]:
        """One passage for each text that has no vector."""
        rows = self._run(
            "SELECT min(id) FROM passages WHERE NOT EXISTS "
            "(SELECT 1 FROM vectors WHERE digest = passages.digest AND embedder = ?) "
            "GROUP BY digest ORDER BY 1",
            [embedder],
        )
        return [key for (key,) in rows]

    def add_vectors(self, embedder: bytes, keys: Sequence[int], vectors: Vectors) -> None:
        with self._database:
            for key, vector in zip(keys, vectors.astype(_STORED), strict=True):
                self._run(
                    "INSERT INTO vectors SELECT digest, ?, ? FROM passages WHERE id = ?",
                    [embedder, vector.tobytes(), key],
                )

    def vectors(self, embedder: bytes) -> Iterator[tuple[Sequence[int], Vectors]]:
        """All passages' keys and vectors, a batch at a time."""
        rows = self._run(
            "SELECT id, vector FROM passages JOIN vectors USING (digest) WHERE embedder = ?",
            [embedder],
        )
        while batch := rows.fetchmany(_BATCH):
            keys, blobs = zip(*batch, strict=True)
            stored = np.frombuffer(b"".join(blobs), _STORED)
            yield keys, stored.reshape(len(keys), -1).astype(np.float32)

    def matches(self, phrase: str) -> list[tuple[int, float]]:
        """The passages that hold the phrase, each with its BM25 score."""
        query = "SELECT rowid, -bm25(words) FROM words WHERE words MATCH ?"
        return self._run(query, [phrase]).fetchall()

    def passage(self, key: int) -> Passage:
        return Passage(*self._run(f"SELECT {_FIELDS} FROM passages WHERE id = ?", [key]).fetchone())

    def file_of(self, key: int) -> str:
        """Of identical files, the first by name."""
        query = "SELECT min(name) FROM passages JOIN files USING (document) WHERE id = ?"
        return os.fsdecode(self._run(query, [key]).fetchone()[0])

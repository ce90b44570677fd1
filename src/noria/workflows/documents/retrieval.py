"""From a folder and a question to the passages that best answer it."""

from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path

from noria.base.errors import NoriaError, warn
from noria.base.progress import Progress, silent
from noria.workflows.documents.citations import Citation
from noria.workflows.documents.database import index_path, open_database
from noria.workflows.documents.embedding.embedder import Embedder
from noria.workflows.documents.folder import Listing, list_folder, shown
from noria.workflows.documents.index import Index
from noria.workflows.documents.ranking import Scores, best_first, by_meaning, by_words, joined
from noria.workflows.documents.readers.kinds import DESCRIPTION
from noria.workflows.documents.refresh import embed_changes, read_changes

_MOST_SUFFIXES = 8


def retrieve(
    folder: Path,
    question: str,
    count: int,
    embedding_model: str,
    *,
    threads: int | None = None,
    progress: Progress = silent,
    tell: Callable[[str], None] = lambda line: None,
) -> list[Citation]:
    """Best first. Each unreadable file is a warning, and `tell` gets a line about the rest."""
    listing = list_folder(folder)
    if not listing.files:
        # This may be a drive that is not mounted, so its index is left as it is.
        _name_problems(listing.problems)
        raise _nothing_to_search(folder, listing)
    with open_database(index_path(folder)) as database:
        index = Index(database)
        _name_problems(listing.problems | read_changes(index, listing.files, progress))
        if not index.size():
            raise _nothing_to_search(folder, listing)
        tell(f"passages: {index.size():,}{_others(listing)}")
        with closing(Embedder(embedding_model, threads, progress)) as embedder:
            embed_changes(index, embedder, progress)
            meaning = by_meaning(index, embedder.identity, embedder.question(question))
        return best(index, joined(by_words(index, question), meaning), count)


def best(index: Index, scores: Scores, count: int) -> list[Citation]:
    """A text that many files repeat takes only one of the places."""
    found: dict[str, Citation] = {}
    for key in best_first(scores):
        if len(found) == count:
            break
        passage = index.passage(key)
        found.setdefault(passage.headed, Citation(index.file_of(key), passage))
    return list(found.values())


def _name_problems(problems: Mapping[str, str]) -> None:
    for name, problem in sorted(problems.items()):
        warn(f"{shown(name)}: {problem}")


def _others(listing: Listing) -> str:
    common = listing.others.most_common(_MOST_SUFFIXES)
    counts = [f"{count:,} {shown(suffix)}" for suffix, count in common]
    if rest := listing.others.total() - sum(count for _, count in common):
        counts.append(f"{rest:,} more")
    return f"; not searched: {', '.join(counts)}" if counts else ""


def _nothing_to_search(folder: Path, listing: Listing) -> NoriaError:
    return NoriaError(
        f"{shown(str(folder))} has no text that can be read{_others(listing)}. "
        f"Give --docs a folder with {DESCRIPTION} files."
    )

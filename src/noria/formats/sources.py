"""From what a user typed to a `Checkpoint`."""

import os
from dataclasses import replace
from pathlib import Path

from noria.base.errors import NoriaError
from noria.base.progress import Progress, silent
from noria.formats import hub
from noria.formats.checkpoint import Checkpoint
from noria.formats.folder_model import CONFIG, PICKLES, open_folder, pickle_refusal
from noria.formats.gguf_model import open_gguf
from noria.formats.reading import explained


def open_checkpoint(
    model: str | os.PathLike[str], *, progress: Progress = silent, download: bool = True
) -> Checkpoint:
    """Open a path or a hub name. Only headers are read, and the network only for a download."""
    name = os.fspath(model)
    with explained(name):
        path = Path(os.path.expanduser(name))  # noqa: PTH111
        if name and path.exists():
            return _open_path(path)
        if hub_name := hub.parse_name(name):
            return replace(_open_path(hub.fetch(hub_name, progress, download)), name=name)
    raise NoriaError(f"{name} does not exist. Give a GGUF file, a folder or a hub name.")


def _open_path(path: Path) -> Checkpoint:
    if path.is_dir():
        return open_folder(path)
    if path.suffix == ".safetensors" or path.name == CONFIG:
        return open_folder(path.parent)
    if path.suffix in PICKLES:
        raise pickle_refusal(path)
    return open_gguf(path)

"""Models by their hub name, `owner/repo[:QUANT]`, kept in huggingface_hub's cache."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from noria.base.errors import NoriaError
from noria.base.progress import Progress
from noria.formats.folder_config import folder_config, read_settings
from noria.formats.folder_model import CONFIG, INDEX, PICKLES, weight_files
from noria.formats.hub_cache import RepoCache
from noria.formats.shards import gguf_models, is_gguf_name, quantisation, siblings

_NAME = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::(\S{1,255}))?", re.ASCII)
_TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)


@dataclass(frozen=True)
class HubName:
    repo: str
    quant: str | None

    def __str__(self) -> str:
        return f"{self.repo}:{self.quant}" if self.quant else self.repo


def parse_name(text: str) -> HubName | None:
    """None for what cannot be a hub name, or is more likely a mistyped path."""
    match = _NAME.fullmatch(text)
    if not match or "--" in match[1] or ".." in match[1]:
        return None
    repo, quant = match.groups()
    is_file = is_gguf_name(repo) or repo.endswith((".safetensors", *PICKLES))
    return None if is_file and not quant else HubName(repo, quant)


def fetch(name: HubName, progress: Progress, download: bool) -> Path:
    """The model's first GGUF file or its folder, downloaded unless all of it is here."""
    cache = RepoCache.of(name.repo)
    if path := find_cached(name, cache):
        return path
    if not download:
        raise NoriaError(f"{name} is not on this machine. Download it with `noria run {name}`.")
    from noria.formats.hub_download import Repo

    repo = Repo(name.repo, cache, progress)
    if name.quant or not _is_folder_model(repo.files):
        files = siblings(choose_gguf(name, repo.files)[0])
        repo.download(files)
        return repo.snapshot / files[0]
    # A model that cannot run is refused before its weights are fetched.
    repo.download([file for file in (CONFIG, INDEX) if file in repo.files])
    folder_config(*read_settings(repo.snapshot / CONFIG))
    text_files = [file for file in _TEXT_FILES if file in repo.files]
    if "tokenizer.json" not in text_files and "tokenizer.model" in repo.files:
        text_files.append("tokenizer.model")
    # The weights come last, so that a folder with all its weights is whole.
    repo.download(text_files + weight_files(repo.snapshot, _top_level(repo.files)))
    return repo.snapshot


def find_cached(name: HubName, cache: RepoCache) -> Path | None:
    for snapshot, files in cache.snapshots():
        if not name.quant and is_whole_folder(snapshot, files):
            return snapshot
    matches = {
        model: snapshot / group[0]
        for snapshot, files in reversed(cache.snapshots())
        for model, group in _matching(name, files).items()
        if siblings(group[0]) == sorted(group, key=lambda file: (len(file), file))
    }
    if len(matches) > 1:
        raise _ambiguous(name, matches)
    return next(iter(matches.values()), None)


def choose_gguf(name: HubName, files: Collection[str]) -> list[str]:
    """The files of the one GGUF model among `files` that the name means."""
    matches, models = _matching(name, files), gguf_models(files)
    if len(matches) == 1:
        return next(iter(matches.values()))
    if matches:
        raise _ambiguous(name, matches)
    if models:
        raise NoriaError(f"{name.repo} has no {name.quant}. Choose one of:{_choices(name, models)}")
    if _is_folder_model(files):
        raise NoriaError(
            f"{name.repo} has no GGUF files. Leave out :{name.quant} to run its safetensors, "
            "or name a repository of GGUF files."
        )
    raise NoriaError(f"{name.repo} holds no GGUF or safetensors model. Name another repository.")


def tags(models: Collection[str]) -> dict[str, str]:
    """What to write after the colon for each model: its quantisation, if no other shares it."""
    quants = [quantisation(model) for model in models]
    return {
        model: quant if quant and quants.count(quant) == 1 else model
        for model, quant in zip(models, quants, strict=True)
    }


def is_whole_folder(snapshot: Path, files: Collection[str]) -> bool:
    has_tokenizer = "tokenizer.json" in files or "tokenizer.model" in files
    has_weights = INDEX in files or "model.safetensors" in files
    if not (CONFIG in files and has_tokenizer and has_weights):
        return False
    return all(file in files for file in weight_files(snapshot, files))


def _matching(name: HubName, files: Collection[str]) -> dict[str, list[str]]:
    return {
        model: group
        for model, group in gguf_models(files).items()
        if not name.quant
        or name.quant.upper() == quantisation(model)
        or name.quant in (model, *group)
    }


def _is_folder_model(files: Collection[str]) -> bool:
    weights = (".safetensors",) if gguf_models(files) else (".safetensors", *PICKLES)
    return CONFIG in files and any(file.endswith(weights) for file in _top_level(files))


def _top_level(files: Collection[str]) -> list[str]:
    return [file for file in files if "/" not in file]


def _ambiguous(name: HubName, models: Collection[str]) -> NoriaError:
    return NoriaError(f"{name} could mean several models. Choose one of:{_choices(name, models)}")


def _choices(name: HubName, models: Collection[str]) -> str:
    return "".join(f"\n  {name.repo}:{tag}" for tag in tags(models).values())

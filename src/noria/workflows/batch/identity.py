"""All that a job's answers depend on. How each part is computed is part of the stored format."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from noria.base.errors import NoriaError
from noria.base.options import LoadOptions, Prompting, Sampling, flag_of
from noria.base.units import KIB, MIB
from noria.formats.checkpoint import Checkpoint, TensorInfo
from noria.formats.vocabulary import FolderVocabulary
from noria.planning.adapters import open_adapters
from noria.workflows.batch.tasks import Json

TEXT_OPTIONS = (
    "ctx_size", "cache_type_k", "cache_type_v", "tokenizer_rule", "skip_threshold", "requant",
)  # fmt: skip
"""The `LoadOptions` that change answers. `lora` does too, and is compared by its files."""
_FOLDER_FILES = (
    "config.json", "generation_config.json", "quantize_config.json", "tokenizer.json",
    "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja",
)  # fmt: skip
_WHOLE_BYTES, _HEAD_BYTES, _SAMPLES, _SAMPLE_BYTES = 64 * MIB, 32 * MIB, 512, 4 * KIB


@dataclass(frozen=True)
class Identity:
    input: str
    model: str
    adapters: list[str]
    options: Json

    @classmethod
    def of(
        cls, input: str, model: Checkpoint, options: LoadOptions, sampling: Sampling, how: Prompting
    ) -> "Identity":
        files = _files_of(model.tensors.values())
        if isinstance(model.vocabulary, FolderVocabulary):
            files |= {p for name in _FOLDER_FILES if (p := model.vocabulary.source / name).exists()}
        adapters = sorted(_adapter(str(name), model) for name in options.lora)
        return cls(input, _digest(files), adapters, _settings(options, sampling, how))

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()

    def changes_since(self, old: "Identity") -> list[str]:
        nouns = {"input": "the input", "model": "the model", "adapters": "--lora"}
        changes = [
            f"{noun} has changed"
            for name, noun in nouns.items()
            if getattr(self, name) != getattr(old, name)
        ]
        # An option that is younger than the job had its default then.
        before = _settings(LoadOptions(), Sampling(), Prompting()) | old.options
        return changes + [
            f"{flag_of(name)} was {_shown(was)} and is now {_shown(self.options.get(name))}"
            for name, was in before.items()
            if was != self.options.get(name)
        ]


def _settings(options: LoadOptions, sampling: Sampling, how: Prompting) -> Json:
    settings = asdict(sampling) | asdict(how) | {n: getattr(options, n) for n in TEXT_OPTIONS}
    unset = dict.fromkeys(name for name in ("max_tokens", "seed") if settings[name] == -1)
    return settings | unset | {"stop": sorted(sampling.stop)}


def _shown(value: object) -> str:
    if value is None or value is False or value == []:
        return "not given"
    return "given" if value is True else f"{value!r:.200}"


def _adapter(name: str, model: Checkpoint) -> str:
    updates = [each for some in open_adapters([name], model).updates.values() for each in some]
    scales = ",".join(f"{scale:.6g}" for scale in sorted({each.scale for each in updates}))
    return f"{_digest(_files_of(each.a for each in updates))}:{scales}"


def _files_of(tensors: Iterable[TensorInfo]) -> set[Path]:
    return {extent.path for info in tensors for extent in info.extents}


def _digest(files: Iterable[Path]) -> str:
    """Of contents alone, so that a model may move to another disk or machine."""
    return hashlib.sha256(b"".join(sorted(map(_sampled_digest, files)))).hexdigest()


def _sampled_digest(path: Path) -> bytes:
    """Reading all of a large model would take minutes, and training changes it throughout."""
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            if size <= _WHOLE_BYTES:
                return hashlib.file_digest(file, "sha256").digest()
            digest = hashlib.sha256(str(size).encode())
            digest.update(file.read(_HEAD_BYTES))
            for sample in range(1, _SAMPLES + 1):
                file.seek(size * sample // _SAMPLES - _SAMPLE_BYTES)
                digest.update(file.read(_SAMPLE_BYTES))
            return digest.digest()
    except OSError as error:
        raise NoriaError(f"cannot read {path}: {error.strerror}.") from error

"""huggingface_hub's cache, read without that library, whose import is slow.

models--OWNER--REPO/blobs/HASH                  the bytes
                    snapshots/COMMIT/NAME       a link to a blob
                    refs/main                   the newest commit seen
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self


def cache_root() -> Path:
    variables = os.environ
    shared = variables.get("XDG_CACHE_HOME") or "~/.cache"
    home = variables.get("HF_HOME") or f"{shared}/huggingface"
    root = variables.get("HF_HUB_CACHE") or variables.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(root)).expanduser()


@dataclass(frozen=True)
class RepoCache:
    folder: Path

    @classmethod
    def of(cls, repo: str) -> Self:
        return cls(cache_root() / f"models--{repo.replace('/', '--')}")

    @property
    def repo(self) -> str:
        return self.folder.name.removeprefix("models--").replace("--", "/")

    def snapshots(self) -> list[tuple[Path, list[str]]]:
        """Each snapshot of the main branch, or of none, with its files. The newest is first."""
        refs = {
            ref.relative_to(self.folder / "refs").as_posix(): ref.read_text(
                errors="replace"
            ).strip()
            for ref in (self.folder / "refs").rglob("*")
            if ref.is_file()
        }
        main = refs.get("main")
        folders = [
            folder
            for folder in (self.folder / "snapshots").glob("*/")
            if folder.name == main or folder.name not in refs.values()
        ]
        folders.sort(key=lambda folder: (folder.name == main, folder.stat().st_mtime), reverse=True)
        return [(folder, files_under(folder)) for folder in folders]

    def blob(self, digest: str) -> Path:
        return self.folder / "blobs" / digest

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def link(self, commit: str, name: str, digest: str) -> None:
        link = self.snapshot(commit) / name
        link.parent.mkdir(parents=True, exist_ok=True)
        fresh = link.with_name(f".{os.getpid()}.link")
        fresh.unlink(missing_ok=True)
        fresh.symlink_to(os.path.relpath(self.blob(digest), link.parent))
        fresh.replace(link)

    def set_main(self, commit: str) -> None:
        (self.folder / "refs").mkdir(parents=True, exist_ok=True)
        (self.folder / "refs" / "main").write_text(commit)


def files_under(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]

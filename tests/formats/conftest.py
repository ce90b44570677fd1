import json
import shutil

import pytest
from huggingface_hub import constants
from support import tiny
from support.mock_hub import MockHub


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A machine with no models on it."""
    folder = tmp_path / "home"
    folder.mkdir()
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("HF_HUB_CACHE", str(folder / "hub"))
    monkeypatch.setenv("OLLAMA_MODELS", str(folder / ".ollama/models"))
    return folder


@pytest.fixture
def hub(home, monkeypatch):
    """A hub on loopback, in place of the real one."""
    with MockHub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "the-users-token")
        # The library reads its environment once, when it is imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server


@pytest.fixture
def edited(tmp_path):
    """Copies a folder, by default a tiny Llama 3, and changes its config. `...` removes a key."""

    def copy(source=None, file="config.json", **changes):
        folder = shutil.copytree(source or tiny.folder(), tmp_path / "edited")
        settings = json.loads((folder / file).read_text()) | changes
        (folder / file).write_text(json.dumps({k: v for k, v in settings.items() if v is not ...}))
        return folder

    return copy

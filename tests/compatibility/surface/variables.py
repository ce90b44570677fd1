"""Environment variables. `http` covers NORIA_API_KEY, and the stored formats XDG_CACHE_HOME."""

import os
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest import mock

from compatibility.harness import (
    NORIA,
    run_json,
    write_json,
)
from compatibility.surface.facts import MODEL


def write_hub_cache(root):
    repo, commit = root / "models--example--tiny", "0" * 40
    shutil.copytree("models/dense", repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)


def environment():
    write_hub_cache(Path("shared/huggingface/hub"))
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{'0' * 64}"}
    write_json("ollama/manifests/registry.ollama.ai/library/tiny/latest", {"layers": [layer]})
    for copy in (f"ollama/blobs/sha256-{'0' * 64}", "home/.lmstudio/models/example/tiny/a.gguf"):
        Path(copy).parent.mkdir(parents=True)
        shutil.copy(MODEL, copy)
    folders = {
        "UNUSED": "shared",
        "XDG_CACHE_HOME": "shared",
        "HF_HOME": "shared/huggingface",
        "HF_HUB_CACHE": "shared/huggingface/hub",
        "HUGGINGFACE_HUB_CACHE": "shared/huggingface/hub",
        "OLLAMA_MODELS": "ollama",
        "HOME": "home",
    }
    facts = {}
    for name, folder in folders.items():
        changes = {"HOME": str(Path.cwd()), name: str(Path(folder).resolve())}
        with mock.patch.dict(os.environ, changes):
            found = run_json("models --device cpu")["models"]
        facts[f"models with {name}"] = [f"{each['source']}: {each['name']}" for each in found]
    return facts | _hub_variables()


def _hub_variables():
    """huggingface_hub reads these as it is imported, so each run needs its own process."""
    tokens = []

    class EmptyHub(BaseHTTPRequestHandler):
        def do_GET(self):
            if "example/missing" in self.path:
                tokens.append(self.headers.get("Authorization", ""))
            self.send_error(404)

    def fetch(**variables):
        tokens.clear()
        command = [*NORIA, "tokenize", "example/missing", "-p", "Hello"]
        status = subprocess.run(command, env=os.environ | variables, timeout=120).returncode
        return {"status": status, "tokens sent": sorted(set(tokens))}

    with HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.02]).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_TOKEN": "secret"}
        try:
            return {
                "HF_ENDPOINT and HF_TOKEN": fetch(**variables),
                "HF_HUB_OFFLINE": fetch(**variables, HF_HUB_OFFLINE="1"),
            }
        finally:
            hub.shutdown()

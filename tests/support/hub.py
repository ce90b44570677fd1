"""Real models from the hub. A test that calls these is marked `hub`."""

from pathlib import Path


def smollm2(size: str = "135M") -> Path:
    """The safetensors folder of SmolLM2 Instruct, fetched by huggingface_hub if it is not here."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repo = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    for name in (
        "config.json",
        "generation_config.json",
        "special_tokens_map.json",
        "tokenizer_config.json",
        "tokenizer.json",
        "model.safetensors",
    ):
        cached = try_to_load_from_cache(repo, name)
        path = cached if isinstance(cached, str) else hf_hub_download(repo, name)
    return Path(path).parent


def granite() -> Path:
    """Granite 3.1 1B-A400M Instruct, which has experts."""
    from huggingface_hub import snapshot_download

    repo, files = "ibm-granite/granite-3.1-1b-a400m-instruct", ["*.json", "*.safetensors", "*.txt"]
    return Path(snapshot_download(repo, allow_patterns=files))

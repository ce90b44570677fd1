"""A stand-in for gpt-oss: its published template and control tokens, over a random model."""

import shutil
from pathlib import Path

from support import cache, llama_cpp, tiny

THOUGHT = "<|channel|>analysis<|message|>Hm, é.<|end|><|start|>assistant"
ANSWER = "<|channel|>final<|message|>Köln 🦙<|return|>"
CALL = (
    '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Köln"}<|call|>'
)


def template() -> str:
    return (llama_cpp.source() / "models/templates/openai-gpt-oss-120b.jinja").read_text()


def folder() -> Path:
    """Each byte is a token, so text arrives in the smallest pieces."""

    def fill(target: Path) -> None:
        from tokenizers import Tokenizer, models, pre_tokenizers

        unwanted = shutil.ignore_patterns("tokenizer*")
        shutil.copytree(tiny.folder(), target, ignore=unwanted, dirs_exist_ok=True)
        letters = sorted(pre_tokenizers.ByteLevel.alphabet())
        spellings = ["<|endoftext|>", "<|startoftext|>", "<|return|>", *letters]
        tokenizer = Tokenizer(models.BPE({each: i for i, each in enumerate(spellings)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        names = ("constrain", "channel", "start", "end", "message", "call")
        tokenizer.add_special_tokens([*spellings[:3], *(f"<|{name}|>" for name in names)])
        tokenizer.save(str(target / "tokenizer.json"))
        (target / "chat_template.jinja").write_text(template())

    name = cache.key(Path(__file__).read_text(), tiny.folder(), llama_cpp.VERSION)
    return cache.cached_folder(f"channels-{name}", fill)

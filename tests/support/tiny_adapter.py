"""Random LoRA adapters that peft builds and saves, for the models of `support.tiny`."""

from pathlib import Path

from support import cache


def folder(base: Path, *, seed: int = 0, **overrides) -> Path:
    """A PEFT folder. `overrides` are settings of `peft.LoraConfig`. Copy it before changing it."""
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | overrides

    def fill(target: Path) -> None:
        import peft
        import torch
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
        generator = torch.Generator().manual_seed(seed)
        for name, weight in adapted.named_parameters():
            if "lora_" in name:
                weight.data = 0.1 * torch.randn(weight.shape, generator=generator)
        adapted.save_pretrained(target)

    name = cache.key(Path(__file__).read_text(), base, sorted(settings.items()), seed)
    return cache.cached_folder(f"lora-{name}", fill)

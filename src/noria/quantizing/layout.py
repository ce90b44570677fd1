"""The tensors of the new file, and where the rows of each come from."""

import math
from dataclasses import dataclass

from noria.formats.checkpoint import Checkpoint, TensorInfo
from noria.formats.families import FAMILIES, QKV
from noria.formats.tensor_types import TYPES, TensorType
from noria.quantizing.recipes import Recipe, matrix_type

_PHI3_FUSED = {"ffn_gate": "ffn_up"} | dict.fromkeys(QKV, "attn_qkv")


@dataclass(frozen=True)
class Target:
    name: str
    type: TensorType
    shape: tuple[int, ...]
    sources: tuple[TensorInfo, ...]
    """Their rows, one tensor after the other."""
    head_order: tuple[int, ...]
    """Where each row of a head comes from. It is `(0,)` if the rows keep their order."""
    offset: float
    """Added to every weight."""

    @property
    def size(self) -> int:
        return self.type.bytes_for(math.prod(self.shape))


def targets(checkpoint: Checkpoint, recipe: Recipe) -> list[Target]:
    config = checkpoint.config
    family = next(family for family in FAMILIES if family.name == config.family)
    fused = _PHI3_FUSED if family.architecture == "phi3" else {}
    sources: dict[str, list[TensorInfo]] = {}
    for info in checkpoint.tensors.values():
        name = ".".join(fused.get(part, part) for part in info.name.split("."))
        sources.setdefault(name, []).append(info)

    rope = next((layer.rope for layer in config.layers if layer.rope), None)
    pairs = len(rope.frequencies) if rope and family.permuted and not rope.adjacent else 0
    halves_to_pairs = [row for pair in range(pairs) for row in (pair, pair + pairs)]
    head_order = (*halves_to_pairs, *range(2 * pairs, config.head_width))
    tied = "output.weight" not in sources

    def target(name: str, parts: list[TensorInfo]) -> Target:
        role, inputs = name.split(".")[-2], parts[0].shape[1:]
        return Target(
            name,
            matrix_type(recipe, name, inputs[0], config, tied) if inputs else TYPES["F32"],
            (sum(part.shape[0] for part in parts), *inputs),
            tuple(parts),
            head_order if pairs and role in ("attn_q", "attn_k") else (0,),
            config.norm_offset if role.endswith("norm") else 0.0,
        )

    return [target(name, parts) for name, parts in sources.items()]

"""A checkpoint's tensors in the order in which a pass uses them."""

import math
from dataclasses import dataclass
from typing import TypeAlias

from noria.base.units import round_up
from noria.formats.checkpoint import Checkpoint, TensorInfo
from noria.kernels.interface import SLACK_BYTES

ALIGNMENT = 4096
"""Direct reads need their offset, length and address to be multiples of this."""
ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output")
FEED_FORWARD = ("ffn_gate", "ffn_up", "ffn_down")

Group: TypeAlias = tuple[TensorInfo, ...]
"""Matrices that are needed at the same time: half a layer."""


@dataclass(frozen=True)
class Layout:
    groups: tuple[Group, ...]
    head: TensorInfo
    embedding: TensorInfo
    """The same as `head` where the two are tied."""
    vectors: tuple[TensorInfo, ...]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Layout":
        tensors = checkpoint.tensors
        embedding = tensors["token_embd.weight"]
        return cls(
            groups=tuple(
                tuple(tensors[f"blk.{layer}.{role}.weight"] for role in roles)
                for layer in range(len(checkpoint.config.layers))
                for roles in (ATTENTION, FEED_FORWARD)
            ),
            head=tensors.get("output.weight", embedding),
            embedding=embedding,
            vectors=tuple(info for info in tensors.values() if len(info.shape) == 1),
        )

    @property
    def layer_matrices(self) -> list[TensorInfo]:
        return [info for group in self.groups for info in group]

    @property
    def matrices(self) -> list[TensorInfo]:
        untied = [] if self.embedding is self.head else [self.embedding]
        return [*self.layer_matrices, self.head, *untied]

    @property
    def bytes_per_pass(self) -> int:
        return sum(info.size for info in (*self.layer_matrices, self.head))

    @property
    def layer_weights(self) -> int:
        return sum(math.prod(info.shape) for info in self.layer_matrices)


def footprint(info: TensorInfo) -> int:
    """The memory that a matrix takes in any tier, with room to read it directly."""
    return round_up(info.extents[0].offset % ALIGNMENT + info.size + SLACK_BYTES, ALIGNMENT)

"""What a back end needs to grow a draft's trees by itself. `TreeBuilder` explains the trees."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch import Tensor

CANDIDATES = 32
"""The next tokens that each row offers."""
IMPOSSIBLE = -1e4
"""The log chance of a candidate that has none."""
RUN_TOKENS = 128
"""The best tokens lie in the runs of this many that have the best maxima."""


class TreeTensors(NamedTuple):
    """The contiguous tensors of a `TreeBuilder`, under its own names."""

    tokens: "Tensor"
    log_chances: "Tensor"
    untaken: "Tensor"
    sources: "Tensor"
    depths: "Tensor"
    lineage: "Tensor"
    recent: "Tensor"
    noise_keys: "Tensor"
    settings: "Tensor"
    segments: "Tensor"
    next_row: "Tensor"
    level_rows: "Tensor"
    level_log_chances: "Tensor"
    run_maxima: "Tensor"
    ids: "Tensor"
    positions: "Tensor"
    ancestry: "Tensor"


class TreeKernels(Protocol):
    """The two steps of each level, in a few launches where torch would make a hundred."""

    def offer(self, state: TreeTensors, logits: "Tensor", trees: int) -> None:
        """Do `TreeBuilder.offer`."""

    def take(self, state: TreeTensors, trees: int, stride: int, width: int) -> None:
        """Do `TreeBuilder.take`, but leave `next_row` as it is. Trees lie `stride` rows apart."""

"""What the transformer asks of a back end.

Tensors are torch tensors on the back end's device. Activations are fp32 `[rows, columns]`, with
adjacent columns and any row stride. No call allocates, and none waits for the device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias, TypeVar

from noria.formats.blocks.indexer import IndexerShape
from noria.formats.blocks.moe import MoeSpec
from noria.formats.blocks.spec import StateShape
from noria.formats.families import Activation
from noria.formats.tensor_types import TensorType
from noria.kernels.pages import PAGE_TOKENS as PAGE_TOKENS
from noria.kernels.pages import PageLayout
from noria.kernels.trees import TreeKernels

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

SLACK_BYTES = 64
"""Kernels may read, and ignore, this much past the end of a matrix."""
MOST_SNAPSHOTS = 4
"""Of its recurrent state, that one sequence takes in one pass."""
STATE_FIELDS = 3 + 2 * (MOST_SNAPSHOTS + 1)
PATH_WIDTH = 256
REPLAY_ROWS = 16
"""A GPU replays a path in pieces of this many rows."""
L2_EPSILON = 1e-6
"""Of the norm that gives DeltaNet's queries and keys a length of 1."""
LEAST_NGRAM_MATCH = 1e-6
"""A smaller match of an n-gram's key and a stream is raised to this, before its root is taken."""

Operand = TypeVar("Operand")
"""Rows in the form that a back end's products read. Making one ends the life of the last."""


class Matrix(NamedTuple):
    """A weight matrix in its file's layout.

    On a GPU `data` is aligned to 16 bytes. On a CPU it needs no alignment.
    """

    data: "Tensor"
    type: TensorType
    outputs: int
    inputs: int
    scale: float = 1.0
    """What its decoded values are multiplied by."""
    order: bytes = b""
    """For EXL2, a digest of its order of inputs. Neighbours that share one are permuted once."""


@dataclass(frozen=True)
class Limits:
    """The largest calls that a back end must serve, from which it sizes its scratch memory."""

    rows: int
    inputs: int
    heads: int
    head_dim: int
    keys: int
    used_experts: int = 0
    expert_rows: int = 0
    expert_inputs: int = 0
    permutes_inputs: bool = False
    """Whether EXL2 matrices are multiplied, which need a second operand in their own order."""
    pass_rows: int = 0
    """Experts take all rows of a pass together, which may be more than `rows`."""


class Rows(NamedTuple):
    """The rows of one call, in segments: runs of rows from one sequence each.

    A segment is `(first_row, row_count, start, tree_start)`. Its rows are stored at the indices
    `start, start + 1, ...` of its sequence's cache. The row at index `i` sees the key at `j <= i`

    - if `j < tree_start`; that key's position is `j`;
    - else if `d = ancestry[row, j - tree_start]` is not zero; its position is `tree_start + d - 1`.
    """

    positions: "Tensor"
    """int32 `[rows]`"""
    owners: "Tensor"
    """int32 `[rows]`: each row's segment"""
    segments: "Tensor"
    """int32 `[segments, 4]`"""
    tables: "Tensor"
    """int32 `[segments, pages]`: index `j` lies in page `tables[segment, j // PAGE_TOKENS]`"""
    ancestry: "Tensor"
    """uint8 `[rows, tree span]`"""
    longest: int
    """No segment has more rows than this."""
    states: "Tensor | None" = None
    """For recurrent blocks, int32 `[segments, STATE_FIELDS]`: the slot of the sequence's state,
    the row of the log for the index `tree_start`, and a count of runs into which the rows before
    that index are cut. Each run then has the row of the segment at which it ends, and the slot
    that gets the state there. The last run's is the sequence's own."""
    has_trees: bool = False
    """For recurrent blocks: whether any row may belong to a tree."""
    has_chains: bool = True
    """The same for a chain."""


class Recurrence(NamedTuple):
    """The tensors of all gated DeltaNet blocks on a device, laid out as `shape` describes."""

    shape: StateShape
    states: "Tensor"
    """fp32 `[slots, layers, shape.size]`"""
    constants: "Tensor"
    """fp32 `[layers, shape.constants_size]`"""
    log: "Tensor"
    """fp16 `[layers, rows, shape.log_width]`: the inputs of each row of the trees"""
    paths: "Tensor"
    """int32 `[rows, PATH_WIDTH]`: a logged row's depth, then the rows from its tree's top to it"""
    convolved: "Tensor"
    """fp16 `[rows, shape.log_width]`: scratch for a call, the log, or all layers' `REPLAY_ROWS`"""
    epsilon: float


class Attention(NamedTuple):
    """One layer's attention: its share of the cache, and its constants."""

    cache: "Tensor"
    """`[pages, layout.size_bytes / 2]`, as fp16 whatever it holds; any stride between pages"""
    layout: PageLayout
    heads: int
    scale: float
    window: int
    """A row sees only the last `window` positions, its own among them; 0 for all."""
    frequencies: "Tensor"
    """fp32 `[rotated pairs]`; empty in a layer without rope"""
    adjacent: bool
    magnitude: float
    sinks: "Tensor | None" = None
    """fp32 `[heads]`: a score that takes part in each softmax, and has no value"""
    selected: "Tensor | None" = None
    """int32 `[rows, 1 + most keys]`: a count, and the indices of the only keys that a row sees"""
    norms: "tuple[Tensor, Tensor, float] | None" = None
    """The weights and the epsilon of an RMS norm of each query head and key head, before rope."""
    only_reads: bool = False
    """Another layer has stored the rows' keys and values, and `qkv` holds only queries."""

    @property
    def written(self) -> PageLayout:
        """The layout of the heads that a call stores."""
        return replace(self.layout, kv_heads=0) if self.only_reads else self.layout


class Records(NamedTuple):
    """One block's raw share of the KV cache, and where each row of a call finds its tokens."""

    cache: "Tensor"
    """As in `Attention`"""
    tables: "Tensor"
    """As in `Rows`"""
    lineages: "Tensor"
    """`[rows, LINEAGE_WIDTH]`"""


class Indexer(NamedTuple):
    """The shape of an attention indexer, and its RoPE, which pairs the halves."""

    shape: IndexerShape
    frequencies: "Tensor"
    magnitude: float


@dataclass(frozen=True, eq=False)
class ExpertKind:
    """The types and shapes that some layers' experts share. Back ends cache work for each."""

    types: tuple[TensorType, ...]
    """Of gate, up and down. If gate or up is EXL2, both are, with one order of inputs."""
    width: int
    intermediate_size: int
    activation: Activation
    has_biases: bool
    share: float
    """The part of a layer's experts that one row uses."""
    has_scales: bool = False
    """Whether `SCALE_WORDS` fp32 numbers come before an expert's biases, if it has any."""


SCALE_WORDS = 4
"""The scales of an expert's gate, up and down matrices, and one unused number."""


ExpertJob: TypeAlias = tuple[int, int, int, int, int, int, int]
"""One expert and its rows. The addresses of gate, up and down, of their fp32 biases in a row, and
of the fp32 results; then where in `sources` its rows are listed, and their count."""


class Addends(NamedTuple):
    """Experts' results to be added to their rows: `into[row] += weight * vector`, in order.

    The vectors for one row lie together, and are no more than the experts that it chooses.
    """

    into: "Tensor"
    rows: "NDArray[np.int64]"
    addresses: "NDArray[np.int64]"
    """On the device, or in memory from `shared`; aligned to 16 bytes."""
    weights: "NDArray[np.float32]"


class ExpertCall(NamedTuple):
    """One layer's experts, for the rows `x`, and the buffers for them."""

    x: "Tensor"
    """Rows that start with the experts' inputs, and hold the next two tensors."""
    choices: "Tensor"
    """As `DeviceRouter.choose` wrote them."""
    ranks: "Tensor"
    """Scratch of `[rows, used]`"""
    kind: ExpertKind
    offsets: "Tensor"
    """int64 `[experts, 3]`: where gate, up and down lie in a slot"""
    counts: "Tensor"
    """int32 `[routers, experts]`: how many rows chose each"""
    uses: "Tensor"
    """fp32 `[experts]`, to which the choices are added"""
    gate_up: "Tensor"
    results: "Tensor"
    biases: "Tensor | None"
    """fp32 `[experts, any scales + gate + up + down]`"""


class Mailbox(NamedTuple):
    """The buffers between a device and the worker that serves its missed experts.

    The first three are memory from `Backend.shared`. `kernels/mailbox.py` describes the messages.
    """

    words: "Tensor"
    request: "Tensor"
    """The last part of `words`"""
    results: "Tensor"
    """`[rows * used, width]`, from the CPU"""
    requests: "Tensor"
    """int64 `[1]`: how many the device has posted"""
    replies: "Tensor"
    """int64 `[2, reply words]`: the device's copies of the last two"""
    takes_rows: bool
    """Whether the CPU may help, and so needs the rows."""


class DeviceRouter(Protocol):
    """MoE routing on the device, without Python. All but `fork_to_host` can be captured.

    `run` and `run_with_worker` give the bits of `Backend.experts`, but for the CPU's share.
    """

    def choose(self, logits: "Tensor", out: "Tensor", scale: float, *, normalised: bool) -> None:
        """Top-k routing, from `[rows, routers, experts]` to `[rows, routers, 2, used]`.

        `out` gets the numbers of the likeliest experts, best first, and `scale` times their
        softmax. Both tensors have the same row stride.
        """

    def choose_by_sigmoid(
        self, logits: "Tensor", biases: "Tensor", out: "Tensor", scale: float, experts: MoeSpec
    ) -> None:
        """As `choose`, by `experts.sigmoid`. `biases` is a contiguous `[routers, experts]`."""

    def count(self, call: ExpertCall, weight: float) -> None:
        """Fill in `counts` and `ranks`, and add `weight` to `uses` for each choice.

        This must come before several rows are run. A single row counts itself as it runs.
        """

    def copy(self, source: "Tensor", target: "Tensor") -> None:
        """Copy a few numbers from or to `Backend.shared` memory, without waiting for the link."""

    def run(
        self, call: ExpertCall, slots: "Tensor", into: "Tensor", most: tuple[int, int] | None = None
    ) -> None:
        """Add the results of the experts at the addresses `slots` to `into`.

        With several rows, experts with the address 0 are left out, and `most` may bound the count
        of the others and of their pairs.
        """

    def send_rows(self, call: ExpertCall, firsts: "Tensor", inputs: "Tensor") -> None:
        """Copy each expert's rows to shared memory, from its place in `firsts` on, if not -1."""

    def fork_to_host(self, function: int, argument: int) -> None:
        """Call a native function after the earlier work, and beside later work."""

    def join_host(self) -> None:
        """Make later work wait for those calls."""

    def add_rows(
        self, call: ExpertCall, firsts: "Tensor", results: "Tensor", into: "Tensor"
    ) -> None:
        """Add the CPU's results for the rows that `send_rows` sent."""

    def takes_one_batch(self, call: ExpertCall) -> bool:
        """Whether the buffers hold the results of any choices at once, as the worker needs."""

    def run_with_worker(
        self, call: ExpertCall, mailbox: Mailbox, layer: int, into: "Tensor"
    ) -> None:
        """As `run`, but ask the worker where the experts are, and do the moves that it orders."""

    def fetch(self, reply: "Tensor", *, looks_ahead: bool, moves_left: "Tensor | None") -> None:
        """Do a reply's moves for now, after all earlier ones, and start its moves ahead.

        In a prompt, those count down in the pinned int64 `moves_left`.
        """

    def join(self) -> None:
        """Wait for the host, and for the moves ahead. This must end every pass that has them."""


class Qwen4Kernels(Protocol):
    """The kernels of hyper-connections, the n-gram embedding and the attention indexer.

    `x` and `streams` are the two parts of one tensor's rows; `streams` ends with their shares.
    Every other tensor is contiguous, but for `logits`.
    """

    def join_streams(
        self, x: "Tensor", streams: "Tensor", gain: "Tensor", epsilon: float, normed: "Tensor"
    ) -> None:
        """Add its share of `x` to each stream, and write its RMS norm to `normed`."""

    def mix_streams(
        self, normed: "Tensor", gates: "Tensor", logits: "Tensor", x: "Tensor", streams: "Tensor"
    ) -> None:
        """Set `x` to the mean of `sigmoid(gates) * normed`, and shares to `2 * sigmoid(logits)`."""

    def trace(self, cache: "Tensor", rows: Rows, lineages: "Tensor") -> Records:
        """Write the rows' lineages, by which the calls below find their records in `cache`."""

    def gate_ngrams(
        self,
        queries: "Tensor",
        keys: "Tensor",
        gain: "Tensor",
        epsilon: float,
        x: "Tensor",
        streams: "Tensor",
        ids: "Tensor",
        records: Records,
    ) -> None:
        """Give each stream a share of the value `x`, by how its query matches its normed key.

        A row's record gets its token, and each stream's RMS norm of its share of the value.
        """

    def convolve_ngrams(
        self, weights: "Tensor", dilation: int, width: int, streams: "Tensor", records: Records
    ) -> None:
        """Add the SiLU of a causal convolution of those norms. `weights` has a row for each tap."""

    def store_index_keys(
        self, keys: "Tensor", gain: "Tensor", epsilon: float, indexer: Indexer, records: Records
    ) -> None:
        """Cache each key. A row that ends a group caches the group's mean, normed and rotated."""

    def select_keys(
        self,
        queries: "Tensor",
        indexer: Indexer,
        records: Records,
        scores: "Tensor",
        selected: "Tensor",
    ) -> None:
        """Fill `Attention.selected`, in order of position. Of groups that tie, earlier ones win.

        `queries` may be overwritten. `scores` is scratch for each group of each row.
        """


class Backend(Protocol[Operand]):
    """The kernels that a forward pass needs, on one device."""

    @property
    def device_router(self) -> DeviceRouter | None:
        """The device's own MoE routing, or None where the host sees results at no cost."""

    @property
    def tree_kernels(self) -> TreeKernels | None:
        """Kernels for a draft's trees, or None where torch's operations are as quick."""

    @property
    def qwen4(self) -> Qwen4Kernels:
        """The kernels that only Qwen3.8-Flash-Next needs."""

    def lookup(self, table: Matrix, ids: "Tensor", scale: float, out: "Tensor") -> None:
        """Embedding lookup: `out[r] = scale * table[ids[r]]`, decoded exactly. `ids` is int32.

        On a GPU `out` may also be bf16, with its rows aligned to 16 bytes.
        """

    def operand(self, x: "Tensor") -> Operand:
        """`x` unchanged, as the operand of the next products."""

    def normed(
        self, x: "Tensor", weight: "Tensor", epsilon: float, out: "Tensor | None" = None
    ) -> Operand:
        """The RMS norm of each row times `weight`, as an operand, and also in any `out`."""

    def weighted(self, x: "Tensor", table: "Tensor", choices: "Tensor") -> Operand:
        """`x[r] * table[choices[r]]`, as an operand. `x` is overwritten, and `choices` is int32.

        `table` is contiguous and not negative. Its zeros give 0 whatever `x` holds.
        """

    def gated(self, gate_up: "Tensor", activation: Activation) -> Operand:
        """`activation(left half) * right half`, as an operand."""

    def attended(
        self, qkv: "Tensor", rows: Rows, layer: Attention, gates: "Tensor | None" = None
    ) -> Operand:
        """Rotate queries and keys, store keys and values, and attend. `qkv` is overwritten.

        The results are scaled by the sigmoid of `gates`, whose heads lie two heads' widths apart.
        """

    def attend(self, qkv: "Tensor", rows: Rows, layer: Attention) -> None:
        """As `attended`, but the results replace the queries in `qkv`."""

    def multiply_heads(self, x: "Tensor", weights: "Tensor", out: "Tensor") -> None:
        """`out[r, h] = weights[h] @ x[r, h]`, all in fp32.

        `weights` is `[heads, outputs, inputs]`, with either of the last two adjacent in memory.
        Both are multiples of 32.
        """

    def recurrent(self, x: "Tensor", rows: Rows, recurrence: Recurrence, layer: int) -> Operand:
        """Gated DeltaNet, from its projections to its normed and gated results.

        Chains advance their states. A tree's rows only read the state after their chain, and go
        to the log, where their ancestors from earlier calls still are. All inputs but the output
        gates are rounded to fp16, as the log keeps them. The results' columns of `x` are scratch.
        """

    def replay(self, recurrence: Recurrence, slot: int, log_row: int, depth: int) -> None:
        """Advance a state in all layers, by the path of `depth` rows to a row of the log."""

    def multiply(
        self,
        x: Operand,
        matrices: Sequence[Matrix],
        out: "Tensor",
        *,
        scale: float = 1.0,
        add: bool = False,
    ) -> None:
        """Write or add `scale * x @ matrix.T` to `out`, for up to three matrices side by side."""

    def norm(
        self, x: "Tensor", weight: "Tensor", epsilon: float, out: "Tensor", step: int = 1
    ) -> None:
        """RMS norm over every `step`-th run of `len(weight)` columns. `out` may be `x`."""

    def gate_rows(self, x: "Tensor", inputs: "Tensor", weight: "Tensor") -> None:
        """`x[r] *= sigmoid(inputs[r] @ weight)`. Both widths are multiples of 32."""

    def add(self, x: "Tensor", other: "Tensor", scale: float = 1.0) -> None:
        """`x += scale * other`, where `other` has the shape of `x` or is one vector."""

    def scale(self, x: "Tensor", factor: float, out: "Tensor") -> None:
        """`out = factor * x`. `out` may be `x`."""

    def scale_by_position(self, x: "Tensor", positions: "Tensor", beta: float, period: int) -> None:
        """`x[r] *= 1 + beta * log(1 + positions[r] // period)`. `positions` is int32."""

    def soft_cap(self, x: "Tensor", cap: float) -> None:
        """`x = cap * tanh(x / cap)`."""

    def experts(
        self,
        x: "Tensor",
        sources: "NDArray[np.int64]",
        jobs: Sequence[ExpertJob],
        kind: ExpertKind,
        gate_up: "Tensor",
        addends: Addends | None = None,
    ) -> None:
        """Run rows of `x` through experts, and then do the `addends`.

        `gate_up` is scratch for `expert_rows` rows. No job has more rows than that, nor on a GPU
        has `sources`, which is contiguous. A row's result depends on `len(x)`, but not on the jobs
        beside it. This cannot be captured, and may wait for the device.
        """

    def shared(self, count: int) -> "Tensor":
        """Allocate `count` fp32 numbers in RAM that the device can reach too."""

    def wait(self, copy: "tuple[Tensor, Tensor] | None" = None) -> None:
        """Wait for the device between MoE blocks, and do the copy `(target, source)` if given."""

    def capture(self, work: Callable[[], None], *, torch_ops: bool = False) -> Callable[[], None]:
        """A cheaper way to do `work` again, on whatever its tensors hold by then.

        `work` has run before, and capturing does not run it on the data. It only calls this
        back end, unless `torch_ops` is set. The caller keeps its tensors alive.
        """

    def close(self) -> None: ...

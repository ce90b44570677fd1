"""The `DeviceRouter` interface over the kernels that route, list and fetch experts."""

import math
from collections.abc import Hashable
from functools import partial

from torch import Tensor

from noria.base.units import round_up
from noria.formats.blocks.moe import MoeSpec
from noria.kernels.graphs import GRAPH_ROWS, GraphCache
from noria.kernels.interface import ExpertCall, Mailbox
from noria.kernels.mailbox import header, slots_start
from noria.kernels.triton import experts, misses, routing, worklists
from noria.kernels.triton.branch import Branch
from noria.kernels.triton.grouped import GroupedProducts
from noria.kernels.triton.launcher import Launcher
from noria.kernels.triton.tiles import next_pow2

_FETCHERS, _FETCHED_WORDS = 32, 1024
"""So 256 KiB are on their way at once. More would delay the mailbox, and fill the link no more."""
_ROW_BLOCK, _MESSAGE_BLOCK, _COUNTED_PAIRS, _OPERAND_BLOCK = 2048, 128, 1024, 256


class TritonRouter:
    """The `DeviceRouter` of the GPU back end."""

    def __init__(self, launch: Launcher, products: GroupedProducts, used: int) -> None:
        self._launch, self._products, self._used = launch, products, used
        self._link, self._host = Branch(launch.device), Branch(launch.device)
        self._graphs = GraphCache(launch.capture)

    def choose(self, logits: Tensor, out: Tensor, scale: float, *, normalised: bool) -> None:
        (rows, routers, count), used = logits.shape, out.shape[-1]
        self._launch(
            routing.choose, (rows, routers), logits, out, logits.stride(0), scale, count, used,
            normalised, next_pow2(count), next_pow2(used), num_warps=1,
        )  # fmt: skip

    def choose_by_sigmoid(
        self, logits: Tensor, biases: Tensor, out: Tensor, scale: float, experts: MoeSpec
    ) -> None:
        assert experts.sigmoid
        groups, groups_used, own_scale = experts.sigmoid
        size = experts.count // groups
        self._launch(
            routing.choose_by_sigmoid, (len(logits), logits.shape[1]), logits, biases, out,
            logits.stride(0), scale * own_scale, experts.used, experts.normalised, groups,
            groups_used, size, *map(next_pow2, (groups, size, experts.used)), num_warps=1,
        )  # fmt: skip

    def count(self, call: ExpertCall, weight: float) -> None:
        rows, routers, *_ = call.choices.shape
        self._launch(
            worklists.count_choices, (call.offsets.shape[0], routers), call.choices, call.ranks,
            call.choices.stride(0), rows * self._used, call.counts, call.uses, weight, self._used,
            _COUNTED_PAIRS,
        )  # fmt: skip

    def copy(self, source: Tensor, target: Tensor) -> None:
        self._products.copy_mapped(source, target, len(target))

    def run(
        self, call: ExpertCall, slots: Tensor, into: Tensor, most: tuple[int, int] | None = None
    ) -> None:
        # A prompt's layers differ only in their worklists, so one graph serves the rest of each.
        is_repeated = call.x.shape[0] > GRAPH_ROWS and not most and self._launch.may_replay
        shape = _graph_key(call, into) if is_repeated else None
        for first, tiles in self._batches(call, most):
            self._list(call, slots, 0, first, tiles)
            work = partial(self._multiply_and_combine, call, tiles, into)
            self._graphs.run((shape, tiles), work) if shape else work()

    def send_rows(self, call: ExpertCall, firsts: Tensor, inputs: Tensor) -> None:
        self._exchange_rows(call, call.x, firsts, inputs, adds=False)

    def fork_to_host(self, function: int, argument: int) -> None:
        self._host.fork_to_host(function, argument)

    def join_host(self) -> None:
        self._host.join()

    def add_rows(self, call: ExpertCall, firsts: Tensor, results: Tensor, into: Tensor) -> None:
        self._exchange_rows(call, into, firsts, results, adds=True)

    def takes_one_batch(self, call: ExpertCall) -> bool:
        return len(self._batches(call)) == 1

    def run_with_worker(self, call: ExpertCall, mailbox: Mailbox, layer: int, into: Tensor) -> None:
        (rows, routers, *_), count = call.choices.shape, len(call.offsets)
        # The last layer's moves ahead may still be read from the other copy.
        reply, start = mailbox.replies[layer % 2], slots_start(min(rows * self._used, count))
        self._launch(
            misses.exchange, (1,), mailbox.words, mailbox.request, mailbox.requests,
            header(layer, rows, routers), rows, routers, call.x,
            call.kind.width * mailbox.takes_rows, call.choices, call.x.stride(0), reply, start,
            self._used, _ROW_BLOCK, _MESSAGE_BLOCK,
        )  # fmt: skip
        self.fetch(reply, looks_ahead=routers > 1)
        _, tiles = self._batches(call)[0]
        self._list(call, reply[start:], mailbox.results.data_ptr(), 0, tiles)
        self._multiply(call, tiles)
        self._launch(misses.wait_for_cpu, (1,), mailbox.words, reply, num_warps=1)
        self._combine(call, tiles, into)

    def fetch(self, reply: Tensor, *, looks_ahead: bool, moves_left: Tensor | None = None) -> None:
        self._link.join()
        self._launch(misses.fetch, (_FETCHERS,), reply, False, _FETCHED_WORDS)
        if not looks_ahead:
            return
        with self._link.forked():
            if moves_left is None:
                self._launch(misses.fetch, (_FETCHERS,), reply, True, _FETCHED_WORDS)
            else:
                kernel = misses.fetch_by_claims
                self._launch(kernel, (_FETCHERS,), reply, moves_left, _FETCHED_WORDS)

    def join(self) -> None:
        self._link.join()
        self._host.join()

    def _exchange_rows(
        self, call: ExpertCall, x: Tensor, firsts: Tensor, on_host: Tensor, *, adds: bool
    ) -> None:
        self._launch(
            misses.exchange_rows, (len(x),), x, x.stride(0), call.kind.width, call.choices,
            call.ranks, call.choices.stride(0), firsts, on_host, adds, self._used, _ROW_BLOCK,
        )  # fmt: skip

    def _batches(
        self, call: ExpertCall, most: tuple[int, int] | None = None
    ) -> list[tuple[int, int]]:
        """The first tile and the count of tiles of each launch, enough for any choices."""
        if (rows := call.x.shape[0]) == 1:
            return [(0, self._used)]
        pairs = rows * self._used
        distinct, pairs = most or (min(call.offsets.shape[0], pairs), pairs)
        tokens = self._products.tile_rows(rows, call.kind)
        total = distinct + (pairs - distinct) // tokens
        step = min(
            self._products.most_tiles(call.kind, call.gate_up, tokens), len(call.results) // tokens
        )
        return [(first, min(step, total - first)) for first in range(0, total, step)]

    def _list(
        self, call: ExpertCall, slots: Tensor, cpu_results: int, first: int, tiles: int
    ) -> None:
        """Write the worklist for some tiles. For a single row, this also makes the operand."""
        x, choices, ranks, kind, offsets, counts, uses, _, results, biases = call
        products, used = self._products, (self._used, next_pow2(self._used))
        rows, count = x.shape[0], offsets.shape[0]
        result_bytes = results.shape[1] * results.itemsize
        common = (
            products.worklist, choices, slots, offsets,
            *((0, 0) if biases is None else (biases.data_ptr(), biases[0].nbytes)),
            results.data_ptr(), result_bytes, cpu_results, self._summed(call, tiles),
        )  # fmt: skip
        if rows == 1:
            self._launch(
                worklists.list_one_row, (tiles, math.ceil(kind.width / _OPERAND_BLOCK) + 1),
                *common, uses, x, kind.width, *products.operand, *used, _OPERAND_BLOCK, num_warps=1,
            )  # fmt: skip
        else:
            self._launch(
                worklists.list_rows, (rows,), *common, ranks, choices.stride(0), counts, first,
                tiles, *used, count, next_pow2(count), products.tile_rows(rows, kind),
                num_warps=1 if count <= 128 else 4,
            )  # fmt: skip

    def _multiply_and_combine(self, call: ExpertCall, tiles: int, into: Tensor) -> None:
        self._multiply(call, tiles)
        self._combine(call, tiles, into)

    def _multiply(self, call: ExpertCall, tiles: int) -> None:
        if (rows := call.x.shape[0]) > 1:
            self._products.gather(call.x, call.kind, tiles)
        self._products.multiply(rows, call.gate_up, call.kind, tiles)

    def _combine(self, call: ExpertCall, tiles: int, into: Tensor) -> None:
        self._products.combine(self._summed(call, tiles), into.shape[0] * self._used, into)

    def _summed(self, call: ExpertCall, tiles: int) -> int:
        """Where the lines for `combine` start on the worklist, after the tiles and their rows."""
        tokens = self._products.tile_rows(call.x.shape[0], call.kind)
        return round_up(tiles * (experts.LINE.value + tokens), 2)


def _graph_key(call: ExpertCall, into: Tensor) -> Hashable:
    """All that the launches after a worklist depend on, but for its count of tiles."""
    places = ((each.data_ptr(), each.shape, each.stride()) for each in (call.x, into))
    return call.kind, call.gate_up.data_ptr(), *places

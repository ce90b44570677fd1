"""The kernels of `TreeKernels`, and their launches."""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from noria.kernels import trees as shared
from noria.kernels.trees import TreeTensors
from noria.kernels.triton.launcher import Launcher
from noria.kernels.triton.tiles import next_pow2
from noria.kernels.triton.words import Words

CANDIDATES, IMPOSSIBLE = constexpr(shared.CANDIDATES), constexpr(shared.IMPOSSIBLE)
RUN = constexpr(shared.RUN_TOKENS)
_NOTHING = constexpr(-(2**63))
_RUNS_TOGETHER, _COLUMNS = 16, constexpr(256)


@triton.jit
def _best(values: tensor, places: tensor, exists: tensor, count: tensor) -> Words:
    """The `count` largest values and their places, best first, and which of the lanes have one."""
    bits = values.to(tl.int32, bitcast=True)
    in_order = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    keys = tl.where(exists, (in_order.to(tl.int64) << 32) | (0x7FFFFFFF - places), _NOTHING)
    rank, found = tl.arange(0, CANDIDATES), tl.full((CANDIDATES,), _NOTHING, tl.int64)
    for at in range(count):
        key = tl.max(keys)
        found, keys = tl.where(rank == at, key, found), tl.where(keys == key, _NOTHING, keys)
    in_order = (found >> 32).to(tl.int32)
    bits = in_order ^ ((in_order >> 31) & 0x7FFFFFFF)
    is_found = found != _NOTHING
    places = tl.where(is_found, 0x7FFFFFFF - found.to(tl.int32), 0)
    return bits.to(tl.float32, bitcast=True), places, is_found


@triton.jit
def _gumbel(key: tensor, tokens: tensor) -> tensor:
    """The noise of `sampling/noise.py`."""
    x = key.to(tl.uint64, bitcast=True) + tokens.to(tl.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    bits = ((x ^ (x >> 31)) & (2**52 - 1)).to(tl.float64)
    return -tl.log(-tl.log((bits + 0.5) * 2.0**-52)).to(tl.float32)


@triton.jit(do_not_specialize=["runs"])
def run_maxima(
    logits: tensor, stride: tensor, vocabulary: tensor, maxima: tensor, runs: tensor,
    BLOCK: constexpr,
) -> None:  # fmt: skip
    """Store the largest logit in each run of a row's tokens."""
    row, run = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tokens = run[:, None] * RUN + tl.arange(0, RUN)[None, :]
    values = tl.load(logits + row * stride + tokens, tokens < vocabulary, -float("inf"))
    tl.store(maxima + row * runs + run, tl.max(values, 1), run < runs)


@triton.jit(do_not_specialize=["runs", "width"])
def offer(
    logits: tensor, stride: tensor, vocabulary: tensor, maxima: tensor, runs: tensor, width: tensor,
    all_tokens: tensor, log_chances: tensor, untaken: tensor, depths: tensor, recent: tensor,
    noise_keys: tensor, settings: tensor, level_rows: tensor, level_log_chances: tensor,
    RUNS: constexpr, WINDOW: constexpr, KEYS: constexpr,
) -> None:  # fmt: skip
    """Find and score the candidates of one row of the level."""
    at, run, rank = tl.program_id(0), tl.arange(0, RUNS), tl.arange(0, CANDIDATES)
    row, tree = tl.load(level_rows + at), at // width
    largest = tl.load(maxima + at * runs + run, run < runs, 0.0)
    _, best_runs, is_run = _best(largest, run, run < runs, CANDIDATES)
    among = best_runs[:, None] * RUN + tl.arange(0, RUN)[None, :]
    exists = is_run[:, None] & (among < vocabulary)
    values = tl.load(logits + at * stride + among, exists, 0.0)
    values, tokens, _ = _best(values, among, exists, CANDIDATES)

    own = settings + tree * (4 + CANDIDATES)
    temperature, floor = tl.load(own), tl.load(own + 1)
    penalty, softness = tl.load(own + 2), tl.load(own + 3)
    window = tl.load(recent + row * WINDOW + tl.arange(0, WINDOW))
    is_recent = tl.max((tokens[:, None] == window[None, :]).to(tl.int32), 1) != 0
    values = tl.where(is_recent, tl.where(values > 0, values / penalty, values * penalty), values)
    first = tl.sum(tl.where(rank == 0, values, 0.0))
    values += tl.minimum(values - first - floor, 0.0) - tl.load(own + 4 + rank)
    noise = _gumbel(tl.load(noise_keys + tree * KEYS + tl.load(depths + row)), tokens)
    scores = (values + temperature * noise) / softness
    scores -= tl.max(scores)
    scores -= tl.log(tl.sum(tl.exp(scores)))
    scores = tl.where(scores > -float("inf"), scores, IMPOSSIBLE) + tl.load(level_log_chances + at)
    tl.store(all_tokens + row * CANDIDATES + rank, tokens)
    tl.store(log_chances + row * CANDIDATES + rank, scores)
    tl.store(untaken + row * CANDIDATES + rank, scores)


@triton.jit(do_not_specialize=["stride", "width"])
def take(
    stride: tensor, width: tensor, span: tensor, all_tokens: tensor, untaken: tensor,
    sources: tensor, depths: tensor, lineage: tensor, recent: tensor, segments: tensor,
    next_row: tensor, level_rows: tensor, level_log_chances: tensor, ids: tensor,
    positions: tensor, ancestry: tensor, ROWS: constexpr, WINDOW: constexpr,
) -> None:  # fmt: skip
    """Make the best candidates of one tree its next rows. They lie in its rows of best maxima."""
    tree, lane, number = tl.program_id(0), tl.arange(0, CANDIDATES), tl.arange(0, ROWS)
    first, computed = tree * stride, tl.load(next_row).to(tl.int32)
    untaken += first * CANDIDATES
    every = number[:, None] * CANDIDATES + lane[None, :]
    largest = tl.max(tl.load(untaken + every, number[:, None] < computed, 0.0), 1)
    _, best_rows, is_row = _best(largest, number, number < computed, width)
    among = best_rows[:, None] * CANDIDATES + lane[None, :]
    chances, taken, inside = _best(tl.load(untaken + among), among, is_row[:, None], width)
    tl.debug_barrier()
    tl.store(untaken + taken, -float("inf"), inside)

    parent, row, at = first + taken // CANDIDATES, first + computed + lane, tree * width + lane
    token, depth = tl.load(all_tokens + first * CANDIDATES + taken), tl.load(depths + parent) + 1
    for start in range(0, span, _COLUMNS):
        columns = start + tl.arange(0, _COLUMNS)[None, :]
        is_stored = inside[:, None] & (columns < span)
        line = tl.load(lineage + parent[:, None] * span + columns, is_stored)
        line = tl.where(columns == computed + lane[:, None] - 1, depth[:, None].to(tl.uint8), line)
        tl.store(lineage + row[:, None] * span + columns, line, is_stored)
        tl.store(ancestry + at[:, None] * span + columns, line, is_stored)
    ages = tl.arange(0, WINDOW)[None, :]
    window = tl.load(recent + parent[:, None] * WINDOW + tl.minimum(ages + 1, WINDOW - 1))
    window = tl.where(ages == WINDOW - 1, token[:, None], window)
    tl.store(recent + row[:, None] * WINDOW + ages, window, inside[:, None])
    root_index = tl.load(segments + 4 * tree + 3) - 1
    tl.store(depths + row, depth, inside)
    tl.store(sources + row, taken, inside)
    tl.store(level_rows + at, row, inside)
    tl.store(level_log_chances + at, chances, inside)
    tl.store(ids + at, token.to(tl.int32), inside)
    tl.store(positions + at, root_index + depth.to(tl.int32), inside)
    tl.store(segments + 4 * tree + 2, root_index + computed)


class TritonTrees:
    """The `TreeKernels` of the GPU back end."""

    def __init__(self, launch: Launcher) -> None:
        self._launch = launch

    def offer(self, state: TreeTensors, logits: Tensor, trees: int) -> None:
        (rows, vocabulary), runs = logits.shape, state.run_maxima.shape[1]
        source = (logits, logits.stride(0), vocabulary, state.run_maxima, runs)
        self._launch(run_maxima, (rows, math.ceil(runs / _RUNS_TOGETHER)), *source, _RUNS_TOGETHER)
        self._launch(
            offer, (rows,), *source, rows // trees, state.tokens, state.log_chances, state.untaken,
            state.depths, state.recent, state.noise_keys, state.settings, state.level_rows,
            state.level_log_chances, max(next_pow2(runs), 32), state.recent.shape[1],
            state.noise_keys.shape[1], num_warps=8,
        )  # fmt: skip

    def take(self, state: TreeTensors, trees: int, stride: int, width: int) -> None:
        span = state.lineage.shape[1]
        self._launch(
            take, (trees,), stride, width, span, state.tokens, state.untaken, state.sources,
            state.depths, state.lineage, state.recent, state.segments, state.next_row,
            state.level_rows, state.level_log_chances, state.ids, state.positions, state.ancestry,
            next_pow2(span), state.recent.shape[1], num_warps=8,
        )  # fmt: skip

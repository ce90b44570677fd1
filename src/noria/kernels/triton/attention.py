"""Rope, the store into the paged cache, and attention under a tree mask."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from noria.kernels.interface import PAGE_TOKENS
from noria.kernels.triton.words import Words

PAGE = constexpr(PAGE_TOKENS)
UNSEEN = constexpr(-1e30)


@triton.jit(do_not_specialize=["positions", "owners", "segments", "tables", "table_stride"])
def rotate_and_store(
    qkv: tensor, stride: tensor, cache: tensor, page_stride: tl.int64,
    positions: tensor, owners: tensor, segments: tensor, tables: tensor, table_stride: tensor,
    frequencies: tensor, magnitude: tensor,
    HEADS: constexpr, KV_HEADS: constexpr, HEAD: constexpr, PAIRS: constexpr, ADJACENT: constexpr,
    TILE: constexpr, HALF: constexpr,
) -> None:  # fmt: skip
    """Axis 1 tiles the query, key and value heads. Queries are rotated where they lie."""
    row = tl.program_id(0)
    head, pair = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, HALF)[None, :]
    paired_adjacent = (pair >= PAIRS) | ADJACENT
    left = tl.where(paired_adjacent, 2 * pair, pair)
    right = left + tl.where(paired_adjacent, 1, PAIRS)
    inside = (head < HEADS + 2 * KV_HEADS) & (2 * pair < HEAD)
    source = qkv + row * stride + head * HEAD
    a, b = tl.load(source + left, inside), tl.load(source + right, inside)
    angle = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + pair, pair < PAIRS, 0.0)
    cos, sin = magnitude * tl.cos(angle), magnitude * tl.sin(angle)
    turns = (pair < PAIRS) & (head < HEADS + KV_HEADS)
    a, b = tl.where(turns, a * cos - b * sin, a), tl.where(turns, a * sin + b * cos, b)
    tl.store(source + left, a, inside & (head < HEADS))
    tl.store(source + right, b, inside & (head < HEADS))

    segment = tl.load(owners + row)
    index = tl.load(segments + segment * 4 + 2) + row - tl.load(segments + segment * 4)
    page = tl.load(tables + segment * table_stride + index // PAGE)
    target = cache + page * page_stride + ((head - HEADS) * PAGE + index % PAGE) * HEAD
    tl.store(target + left, a.to(tl.float16), inside & (head >= HEADS))
    tl.store(target + right, b.to(tl.float16), inside & (head >= HEADS))


@triton.jit
def _absorb(scores: tensor, values: tensor, peak: tensor, mass: tensor, total: tensor) -> Words:
    """One step of a running softmax, in base 2."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    total = tl.dot(weights.to(tl.float16), values, total * fade[:, None])
    return new_peak, mass * fade + tl.sum(weights, 1), total


@triton.jit
def _read_cache(
    head_cache: tensor, page_stride: tensor, table: tensor, keys: tensor,
    KV_HEADS: constexpr, HEAD: constexpr, PADDED: constexpr,
) -> Words:  # fmt: skip
    dims = tl.arange(0, PADDED)[None, :]
    at = head_cache + (tl.load(table + keys // PAGE) * page_stride + keys % PAGE * HEAD)[:, None]
    if PADDED == HEAD:
        return tl.load(at + dims), tl.load(at + KV_HEADS * PAGE * HEAD + dims)
    inside = dims < HEAD
    values = tl.load(at + KV_HEADS * PAGE * HEAD + dims, inside, 0.0)
    return tl.load(at + dims, inside, 0.0), values


@triton.jit(
    do_not_specialize=["positions", "segments", "tables", "table_stride", "ancestry", "span"]
)
def attend(
    qkv: tensor, stride: tensor, cache: tensor, page_stride: tl.int64,
    positions: tensor, segments: tensor, tables: tensor, table_stride: tensor,
    ancestry: tensor, span: tensor, scale: tensor, parts: tensor, log_weights: tensor,
    HEADS: constexpr, KV_HEADS: constexpr, HEAD: constexpr, PADDED: constexpr, WINDOW: constexpr,
    QUERIES: constexpr, KEYS: constexpr,
) -> None:  # fmt: skip
    """A program takes `QUERIES` (row, head) pairs that share keys, over one split of those keys."""
    SHARING: constexpr = HEADS // KV_HEADS
    segment, kv_head = tl.program_id(1) // KV_HEADS, tl.program_id(1) % KV_HEADS
    split, splits = tl.program_id(2), tl.num_programs(2)
    first_row, count = tl.load(segments + segment * 4), tl.load(segments + segment * 4 + 1)
    start, tree_start = tl.load(segments + segment * 4 + 2), tl.load(segments + segment * 4 + 3)
    # The last rows of a prompt see the most keys, so they start first.
    first_query = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES
    if first_query >= count * SHARING:
        return
    query = first_query + tl.arange(0, QUERIES)
    local = tl.minimum(query // SHARING, count - 1)
    row, head = first_row + local, kv_head * SHARING + query % SHARING
    dims = tl.arange(0, PADDED)[None, :]
    q = tl.load(qkv + (row * stride + head * HEAD)[:, None] + dims, dims < HEAD, 0.0).to(tl.float16)

    seen_by_all = tl.minimum(start + first_query // SHARING + 1, tree_start)
    low = tl.maximum(seen_by_all - WINDOW, 0) // KEYS * KEYS if WINDOW else 0
    high = start + tl.minimum((first_query + QUERIES - 1) // SHARING + 1, count)
    share = tl.cdiv(tl.cdiv(high - low, KEYS), splits) * KEYS
    low += split * share
    high = tl.minimum(high, low + share)
    unmasked = low if WINDOW else tl.maximum(tl.minimum(high, seen_by_all) // KEYS * KEYS, low)

    head_cache, table = cache + kv_head * PAGE * HEAD, tables + segment * table_stride
    scale *= 1.4426950408889634
    peak, mass = tl.full((QUERIES,), UNSEEN, tl.float32), tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, PADDED), tl.float32)
    for block in range(low, unmasked, KEYS):
        keys = block + tl.arange(0, KEYS)
        k, v = _read_cache(head_cache, page_stride, table, keys, KV_HEADS, HEAD, PADDED)
        peak, mass, total = _absorb(tl.dot(q, k.trans()) * scale, v, peak, mass, total)
    for block in range(unmasked, high, KEYS):
        # What lies past the end was never written and may be NaN, so the last key stands in.
        keys = tl.minimum(block + tl.arange(0, KEYS), high - 1)
        k, v = _read_cache(head_cache, page_stride, table, keys, KV_HEADS, HEAD, PADDED)
        key = block + tl.arange(0, KEYS)[None, :]
        seen = key <= (start + local)[:, None]
        in_tree = key >= tree_start
        depth = tl.load(ancestry + row[:, None] * span + key - tree_start, seen & in_tree, 0)
        seen &= (depth != 0) | ~in_tree
        if WINDOW:
            position = tl.where(in_tree, tree_start + depth.to(tl.int32) - 1, key)
            seen &= tl.load(positions + row)[:, None] - position < WINDOW
        scores = tl.where(seen, tl.dot(q, k.trans()) * scale, float("-inf"))
        peak, mass, total = _absorb(scores, v, peak, mass, total)

    part, inside = (row * splits + split) * HEADS + head, query < count * SHARING
    mass = tl.where(mass == 0, 1.0, mass)
    tl.store(log_weights + part, peak + tl.log2(mass), inside)
    at = parts + part[:, None] * HEAD + dims
    tl.store(at, total / mass[:, None], inside[:, None] & (dims < HEAD))

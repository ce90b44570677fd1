"""A pass as plain data, and its translation into the tensors that kernels read."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from noria.kernels.graphs import GRAPH_ROWS
from noria.kernels.interface import PATH_WIDTH, STATE_FIELDS, Rows
from noria.kernels.views import cached_slices, cached_views
from noria.kvcache.page_tables import CachedSequence
from noria.kvcache.state_pool import StatePass
from noria.planning.capacity import Capacity, Workspace

MAX_DEPTH = PATH_WIDTH - 1


@dataclass(frozen=True)
class Segment:
    """New rows of one sequence: a chain, and then a tree."""

    sequence: CachedSequence
    tokens: Sequence[int]
    parents: Sequence[int] = ()
    """For each of the last tokens, an earlier one among them; -1 hangs it on the chain's end."""
    adapter: str | None = None
    """The name of the LoRA adapter that these rows get."""

    @property
    def chain_length(self) -> int:
        return len(self.tokens) - len(self.parents)


class Chunk(NamedTuple):
    """As many rows of a pass as the workspace holds."""

    first_row: int
    tokens: list[int]
    ids: Tensor
    rows: Rows


def ancestry(parents: Sequence[int], span: int) -> NDArray[np.uint8]:
    """For each node and each of its ancestors, itself included: that one's depth, from 1."""
    table = np.zeros((len(parents), span), np.uint8)
    depths: list[int] = []
    for node, parent in enumerate(parents):
        assert parent < node
        depths.append(depths[parent] + 1 if parent >= 0 else 1)
        if parent >= 0:
            table[node] = table[parent]
        table[node, node] = depths[node]
    return table


def state_fields(sequence: CachedSequence, first: int, chain_rows: int) -> list[int]:
    """The entry of `Rows.states` for a piece of a segment, from its row `first` on."""
    slot, _, log_start, snapshots = sequence.states.last_pass or StatePass()
    start = sequence.length + first
    runs = [(at - start, state.slot) for at, state in snapshots if 0 < at - start <= chain_rows]
    runs += [(chain_rows, slot)] if chain_rows else []
    fields: list[Any] = [slot, log_start, len(runs), *chain.from_iterable(runs)]
    return fields + [0] * (STATE_FIELDS - len(fields))


def _cut(segments: Sequence[Segment], most: int) -> Iterator[list[tuple[int, int, int]]]:
    """For each chunk, its pieces as (segment, first row in the segment, row count)."""
    pieces: list[tuple[int, int, int]] = []
    room = most
    for number, segment in enumerate(segments):
        done = 0
        while count := min(len(segment.tokens) - done, room):
            pieces.append((number, done, count))
            done, room = done + count, room - count
            if not room:
                yield pieces
                pieces, room = [], most
    if pieces:
        yield pieces


def _int32s(numbers: list[int]) -> bytes:
    """`struct` converts a list several times as quickly as numpy does."""
    return struct.pack(f"{len(numbers)}i", *numbers)


def _views(
    numbers: Tensor,
    ancestry: Tensor,
    first_row: int,
    start: int,
    sizes: tuple[int, ...],
    longest: int,
) -> tuple[Tensor, Rows, Tensor]:
    """A chunk's tokens, rows and recurrent states, whose fields of these sizes lie together."""
    ids, *per_row, segments, paging, states = numbers[start:][: sum(sizes)].split(sizes)
    count = len(segments) // 4
    rows = Rows(
        per_row[0], per_row[1], segments.view(count, 4), paging.view(count, -1),
        ancestry[first_row:][: len(ids)], longest=longest,
    )  # fmt: skip
    return ids, rows, states.view(count, len(states) // count)


class PassBuilder:
    """Describes passes to the kernels, at the same addresses for one shape, as CUDA graphs need."""

    def __init__(
        self, capacity: Capacity, sizes: Workspace, device: torch.device, is_recurrent: bool = False
    ) -> None:
        self._capacity, self._is_recurrent = capacity, is_recurrent
        numbers = torch.zeros(sizes.description, dtype=torch.int32, device=device)
        self._ancestry = torch.empty(4 * sizes.ancestry, dtype=torch.uint8, device=device).view(
            capacity.pass_rows, -1
        )
        self._views = cached_views(partial(_views, numbers, self._ancestry))
        # This must not be pinned: a copy from pageable memory has read it by the time it returns.
        self._staging = memoryview(bytearray(numbers.nbytes))
        self._on_host = cached_slices(torch.frombuffer(self._staging, dtype=torch.int32))
        self._on_device = cached_slices(numbers)

    def describe(self, segments: Sequence[Segment]) -> list[Chunk]:
        """Upload the tokens, positions, page tables and tree masks of a pass."""
        positions = self._write_trees(segments)
        packed, width = bytearray(), self._capacity.sequence_pages
        chunks, first_row, used = [], 0, 0
        for pieces in _cut(segments, self._capacity.chunk_rows):
            tokens: list[int] = []
            owners, described, states, tree_rows = [], [], [], 0
            tables, longest = bytearray(), 0
            for owner, (number, first, count) in enumerate(pieces):
                segment, start = segments[number], segments[number].sequence.length
                described += [len(tokens), count, start + first, start + segment.chain_length]
                tokens += segment.tokens[first : first + count]
                owners += [owner] * count
                tables += _int32s(segment.sequence.pages).ljust(4 * width, b"\0")
                longest = max(longest, count)
                if self._is_recurrent:
                    chain_rows = min(max(segment.chain_length - first, 0), count)
                    states += state_fields(segment.sequence, first, chain_rows)
                    tree_rows += count - chain_rows
            these = slice(first_row, first_row + len(tokens))
            packed += _int32s(tokens + positions[these] + owners + described)
            packed += tables + _int32s(states)
            sizes = (len(tokens),) * 3 + (len(described), len(pieces) * width, len(states))
            ids, rows, per_state = self._views(first_row, used, sizes, longest)
            if self._is_recurrent:
                # A small chain counts as a tree, so that one CUDA graph serves both.
                may_branch = (
                    self._capacity.tree_rows > 0 and len(pieces) < len(tokens) <= GRAPH_ROWS
                )
                has_trees = tree_rows > 0 or may_branch
                rows = rows._replace(states=per_state, has_trees=has_trees)
            chunks.append(Chunk(first_row, tokens, ids, rows))
            first_row, used = these.stop, used + sum(sizes)
        self._staging[: 4 * used] = packed
        self._on_device(0, used).copy_(self._on_host(0, used), non_blocking=True)
        return chunks

    def _write_trees(self, segments: Sequence[Segment]) -> list[int]:
        """Upload each tree's ancestry, and return the position of every row."""
        positions: list[int] = []
        for segment in segments:
            trunk = segment.sequence.length + segment.chain_length
            positions += range(segment.sequence.length, trunk)
            if segment.parents:
                table = ancestry(segment.parents, self._ancestry.shape[1])
                rows = self._ancestry[len(positions) : len(positions) + len(table)]
                rows.copy_(torch.from_numpy(table), non_blocking=True)
                positions += [trunk + depth - 1 for depth in table.diagonal().tolist()]
        assert max(positions) < self._capacity.context
        return positions

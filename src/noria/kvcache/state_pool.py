"""Which slot of recurrent state holds what: sequences' own states, and snapshots of earlier ones.

A state cannot be rolled back as keys and values can. So a sequence is cut short, or forked, only
where it has a snapshot. Snapshots use the slots that no sequence needs, then move to RAM, and are
then lost, the least recently used first. A state is freed when no sequence refers to it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from torch import Tensor

from noria.kernels.interface import MOST_SNAPSHOTS
from noria.kvcache.export import ExportThread
from noria.kvcache.states import States

MOST_BUFFERS = 3
"""A turn of a chat takes as many slots: for its own state, and for two snapshots."""


@dataclass(eq=False)
class State:
    """The state of all recurrent blocks after some tokens: in a slot, in RAM, or lost."""

    slot: int | None
    is_pinned: bool = False
    """A pass may write to it, so it keeps its slot."""
    in_ram: list[Tensor] | None = None

    @property
    def exists(self) -> bool:
        return self.slot is not None or self.in_ram is not None


class StatePass(NamedTuple):
    """What a pass does to one sequence's state."""

    slot: int = 0
    chain_rows: int = 0
    log_start: int = 0
    """The row of the log that takes the first row of its tree."""
    snapshots: tuple[tuple[int, State], ...] = ()
    """The positions in its chain, in rising order, whose states go to these."""


@dataclass(eq=False)
class SequenceStates:
    """One sequence's recurrent state, and its snapshots by the number of tokens before them."""

    own: State | None = None
    snapshots: dict[int, State] = field(default_factory=dict)
    wanted: list[int] = field(default_factory=list)
    """The positions at which passes should take snapshots, the most useful first."""
    last_pass: StatePass | None = None
    """Until its rows are kept."""

    @property
    def is_ahead(self) -> bool:
        """Whether its state includes rows that have not been kept."""
        return bool(self.last_pass and self.last_pass.chain_rows)


def nearest(positions: Iterable[int], length: int) -> int:
    """The last of these positions within `length` tokens, or 0."""
    return max((position for position in positions if position <= length), default=0)


def existing(snapshots: Mapping[int, State]) -> dict[int, State]:
    """Those of these snapshots that have not been lost."""
    return {position: state for position, state in snapshots.items() if state.exists}


class StatePool:
    """Hands out the slots of recurrent state. The tensors are in each stage's `States`."""

    def __init__(
        self, parts: Sequence[tuple[States, list[int]]], slots: int, log_rows: int, block_bytes: int
    ) -> None:
        """Each part comes with the numbers of its blocks."""
        self._parts, self._slots, self._log_rows = parts, slots, log_rows
        self.blocks = sorted(block for _, blocks in parts for block in blocks)
        self.state_bytes = block_bytes * len(self.blocks)
        self.most_sequences = slots - 1
        """One slot stays for snapshots."""
        self._most_in_ram, self._buffered_moves = 0, 0
        self._exports: list[ExportThread] = []
        self._in_slots = WeakValueDictionary[int, State]()
        self._in_ram = WeakKeyDictionary[State, None]()

    def use_ram(self, states: int, *, is_buffered: bool) -> None:
        """Take RAM for so many states. Beside a GPU, up to a quarter of it is pinned buffers."""
        buffers = min(states // 4, MOST_BUFFERS) if is_buffered else 0
        self._most_in_ram = states - buffers
        self._exports = [ExportThread() for _ in range(buffers)]

    def resumable(self, states: SequenceStates, own_length: int, length: int) -> int:
        """The most tokens, up to `length`, that a fork of a sequence of `own_length` can have."""
        if length == own_length and states.own and not states.is_ahead:
            return length
        return nearest(existing(states.snapshots), length)

    def fork(self, source: SequenceStates, length: int) -> SequenceStates:
        """The states of a new sequence with the first `length` tokens, which are `resumable`."""
        snapshots = {at: state for at, state in existing(source.snapshots).items() if at <= length}
        own = self._copy_of(snapshots.get(length, source.own)) if length else None
        return SequenceStates(own, snapshots)

    def rewind(self, states: SequenceStates, length: int) -> int:
        """Go back to the last snapshot within `length` tokens, and return its position."""
        taken = [state for _, state in states.last_pass.snapshots] if states.last_pass else []
        for state in filter(None, [states.own, *taken]):
            self._vacate(state)
        length = nearest(existing(states.snapshots), length)
        states.own = states.last_pass = None
        earlier = self.fork(states, length)
        states.own, states.snapshots = earlier.own, earlier.snapshots
        return length

    def park(self, states: SequenceStates, length: int) -> None:
        """Turn the state of a sequence that has ended into its last snapshot."""
        if states.own:
            states.own.is_pinned = False
            states.snapshots[length], states.own = states.own, None
            self._touch(states.snapshots[length])

    def begin_pass(self, segments: Sequence[tuple[SequenceStates, int, int, int]]) -> None:
        """Set each `last_pass`. A segment comes with its sequence's length, its chain and tree."""
        for states, length, *_ in segments:
            assert not states.is_ahead, "the rows of the last pass were not kept"
            assert states.own or not length, "the sequence has ended"
            states.own = states.own or self._copy_of(None)
        log_start = 0
        for states, length, chain_rows, tree_rows in segments:
            assert states.own and states.own.slot is not None
            due = [at for at in states.wanted if length < at <= length + chain_rows]
            spare = self._slots - sum(s.is_pinned for s in self._in_slots.values()) if due else 0
            taken = tuple((at, self._take()) for at in sorted(due[: min(spare, MOST_SNAPSHOTS)]))
            states.last_pass = StatePass(states.own.slot, chain_rows, log_start, taken)
            log_start += tree_rows
        assert log_start <= self._log_rows, "the trees have more rows than were planned"

    def keep(self, states: SequenceStates, length: int, rows: Sequence[int]) -> int:
        """Keep these rows of the last pass after `length` tokens, and return the new length.

        That is shorter if only a part of the chain is kept.
        """
        assert states.last_pass
        slot, chain_rows, log_start, taken = states.last_pass
        for position, state in taken:
            state.is_pinned, states.snapshots[position] = False, state
        states.last_pass = None
        if len(rows) < chain_rows:
            return self.rewind(states, length + len(rows))
        if len(rows) > chain_rows:
            for part, _ in self._parts:
                part.replay(slot, log_start + rows[-1] - chain_rows, len(rows) - chain_rows)
        return length + len(rows)

    def read(self, state: State) -> list[Tensor]:
        """Each block's share of a state, in RAM."""
        if state.in_ram is None:
            return self._read_slot(state, None)
        for export in self._exports:
            export.finish()
        return state.in_ram

    def snapshot_of(self, numbers: Tensor) -> State:
        """A snapshot with the shares that `read` once gave, laid end to end."""
        state = self._copy_of(State(None, in_ram=list(numbers.chunk(len(self.blocks)))))
        state.is_pinned = False
        return state

    def _copy_of(self, source: State | None) -> State:
        """A pinned state with the contents of `source`, or else those before any token."""
        if source:
            self._touch(source)
        in_ram = self.read(source) if source and source.in_ram else None
        state = self._take(sparing=source)
        assert state.slot is not None
        for part, blocks in self._parts:
            if in_ram:
                part.write_state(state.slot, [in_ram[self.blocks.index(n)] for n in blocks])
            else:
                part.copy_state(source.slot if source else None, state.slot)
        return state

    def _take(self, sparing: State | None = None) -> State:
        if len(self._in_slots) == self._slots:
            movable = [s for s in self._in_slots.values() if not s.is_pinned and s is not sparing]
            assert movable, "more sequences run than were planned"
            self._move_to_ram(movable[0])
        slot = min(set(range(self._slots)) - set(self._in_slots))
        state = self._in_slots[slot] = State(slot, is_pinned=True)
        return state

    def _move_to_ram(self, state: State) -> None:
        if self._most_in_ram:
            if len(self._in_ram) >= self._most_in_ram:
                oldest = next(iter(self._in_ram))
                del self._in_ram[oldest]
                oldest.in_ram = None
            state.in_ram, self._in_ram[state] = self._exported(state), None
        self._vacate(state)

    def _exported(self, state: State) -> list[Tensor]:
        """A copy of a slot, which may still be filling. The buffers take turns."""
        if not self._exports:
            return self._read_slot(state, None)
        buffer = self._buffered_moves % len(self._exports)
        self._buffered_moves += 1
        export = self._exports[buffer]
        export.finish()
        joined = export.concatenate(self._read_slot(state, buffer), waits=False)
        return list(joined.chunk(len(self.blocks)))

    def _read_slot(self, state: State, buffer: int | None) -> list[Tensor]:
        assert state.slot is not None
        shares: dict[int, Tensor] = {}
        for part, blocks in self._parts:
            shares |= zip(blocks, part.read_state(state.slot, buffer), strict=True)
        return [shares[block] for block in self.blocks]

    def _vacate(self, state: State) -> None:
        assert state.slot is not None
        del self._in_slots[state.slot]
        state.slot = None

    def _touch(self, state: State) -> None:
        """Make a state the most recently used."""
        if state.slot is not None:
            self._in_slots[state.slot] = self._in_slots.pop(state.slot)
        elif state in self._in_ram:
            self._in_ram[state] = self._in_ram.pop(state)

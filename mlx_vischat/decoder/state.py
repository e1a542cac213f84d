"""What one layer remembers of one sequence: keys and values, or a recurrence.

A state does not know the sequence's length. A pass stages rows after it, and they count once the
cache's length includes them. Each change is one assignment, so an interrupt leaves a valid state.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from mlx_vischat.decoder.config import AttentionConfig
from mlx_vischat.kernels import Kernels
from mlx_vischat.kernels.mlx.kv_cache import QuantisedBuffer
from mlx_vischat.kernels.specs import Array, DeltaState

GROWTH_ROWS = 256
# With its own token, a reply has 16 rows: the most that both kernel sets treat as decoding.
MAX_DRAFT = 15


class CacheSlot(NamedTuple):
    """Where a sequence's keys and values lie. Sequences that decode together share buffers."""

    keys: Array
    """[sequences, heads, capacity, size]."""
    values: Array
    sequence: int
    origin: int
    """The row that column 0 stands for. Shorter sequences are padded on the left."""
    first: int
    """The first row that is still held."""
    is_writable: bool
    """False in a fork, which reads the original's buffers until it has rows of its own."""


class KeyValues:
    """An attention layer's state. A sliding layer sheds old rows whenever it changes buffers."""

    def __init__(
        self, kernels: Kernels, config: AttentionConfig, slot: CacheSlot | None = None
    ) -> None:
        self.kernels, self.config, self.slot = kernels, config, slot

    @property
    def forgets(self) -> bool:
        """Whether going back to an earlier length can take a checkpoint."""
        return self.config.window is not None

    @property
    def arrays(self) -> list[Array]:
        buffers = [] if self.slot is None else [self.slot.keys, self.slot.values]
        return [part for buffer in buffers for part in getattr(buffer, "parts", [buffer])]

    def reaches(self, length: int, committed: int) -> bool:
        """Whether a state of `committed` rows can go on from its first `length`."""
        return self.slot is not None and self.slot.first <= self._first_seen(length)

    def fork(self, length: int) -> KeyValues:
        """A copy of the first `length` rows. It shares the buffers, unless most would be waste."""
        slot = self.slot
        assert slot is not None
        needed = length - slot.first + GROWTH_ROWS
        if len(slot.keys) > 1 or slot.keys.shape[2] > 2 * needed:
            return self._copy(slot.first, length)
        # The original only ever writes after these rows. New arrays do not see those writes.
        shared = slot._replace(keys=slot.keys[:], values=slot.values[:], is_writable=False)
        return KeyValues(self.kernels, self.config, shared)

    def checkpoint(self, length: int) -> KeyValues:
        """A copy of only the rows that a pass after `length` can see."""
        return self._copy(self._first_seen(length), length)

    def export(self, length: int) -> list[Array]:
        """The rows before `length` that it holds, as `restore` takes them."""
        slot = self.slot
        assert slot is not None
        rows = slice(slot.first - slot.origin, length - slot.origin)
        own = slice(slot.sequence, slot.sequence + 1), slice(None), rows
        held = slot._replace(keys=slot.keys[own], values=slot.values[own])
        return KeyValues(self.kernels, self.config, held).arrays

    def restore(self, length: int, arrays: Sequence[Array]) -> None:
        half = len(arrays) // 2
        keys, values = arrays if half == 1 else map(QuantisedBuffer, (arrays[:half], arrays[half:]))
        first = length - keys.shape[2]
        self.slot = CacheSlot(keys, values, 0, first, first, is_writable=False)

    @staticmethod
    def make_room(
        states: Sequence[KeyValues], lengths: Sequence[int], rows: int
    ) -> list[CacheSlot]:
        """Give the states one pair of buffers, with room for `rows` more from the same column."""
        slots = [state.slot for state in states if state.slot is not None]
        if len(slots) == len(states) and _have_room(slots, lengths, rows):
            return slots
        firsts = [state._first_seen(length) for state, length in zip(states, lengths, strict=True)]
        slots = _move(states, firsts, lengths, rows + GROWTH_ROWS)
        for state, slot in zip(states, slots, strict=True):
            state.slot = slot
        return slots

    def _first_seen(self, length: int) -> int:
        window = self.config.window
        return 0 if window is None else max(0, length - window + 1)

    def _copy(self, first: int, length: int) -> KeyValues:
        # With no spare row, MLX would give a view of the old buffers, and keep them alive.
        return KeyValues(self.kernels, self.config, _move([self], [first], [length], 1)[0])


def _have_room(slots: Sequence[CacheSlot], lengths: Sequence[int], rows: int) -> bool:
    keys, column = slots[0].keys, lengths[0] - slots[0].origin
    sequences, _, capacity, _ = keys.shape
    if sequences != len(slots) or column + rows > capacity or not slots[0].is_writable:
        return False
    for index, slot in enumerate(slots):
        if (
            slot.keys is not keys
            or slot.sequence != index
            or lengths[index] - slot.origin != column
        ):
            return False
    return True


def _move(
    states: Sequence[KeyValues], firsts: Sequence[int], lengths: Sequence[int], room: int
) -> list[CacheSlot]:
    """Copy each state's rows [first, length) into new buffers, all ending at the same column."""
    kernels, config = states[0].kernels, states[0].config
    end = max(length - first for first, length in zip(firsts, lengths, strict=True))
    shape = (len(states), config.kv_heads, end + room, config.head_size)
    keys, values = kernels.key_value_buffer(shape), kernels.key_value_buffer(shape)
    slots = []
    for index, (state, first, length) in enumerate(zip(states, firsts, lengths, strict=True)):
        if (old := state.slot) is not None and first < length:
            source = old.sequence, slice(None), slice(first - old.origin, length - old.origin)
            keys[index, :, end - (length - first) : end] = old.keys[source]
            values[index, :, end - (length - first) : end] = old.values[source]
        slots.append(CacheSlot(keys, values, index, length - end, first, is_writable=True))
    return slots


_Held = tuple[DeltaState | None, int]
"""Arrays that are never written to, and one sequence's index in them."""


class Recurrence:
    """A recurrent layer's state: its value at the committed length, and after the staged rows."""

    forgets = True

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self._by_length: dict[int, _Held | Callable[[], DeltaState]] = {0: (None, 0)}
        """The value at each length or, inside a draft, the call that computes it."""

    @property
    def arrays(self) -> list[Array]:
        values = (held[0] for held in self._by_length.values() if not callable(held))
        return [array for value in values for array in value or ()]

    def reaches(self, length: int, committed: int) -> bool:
        return length == committed

    def fork(self, length: int) -> Recurrence:
        value, index = self._at(length)
        if value is not None and len(value[0]) > 1:
            value = take_sequences(self.kernels, value, [index])
        forked = Recurrence(self.kernels)
        forked._by_length = {length: (value, 0)}
        return forked

    checkpoint = fork

    def export(self, length: int) -> list[Array]:
        return self.fork(length).arrays

    def restore(self, length: int, arrays: Sequence[Array]) -> None:
        self._by_length = {length: ((arrays[0], arrays[1]), 0)}

    @staticmethod
    def read(states: Sequence[Recurrence], lengths: Sequence[int]) -> DeltaState | None:
        """The states' values, stacked. None for a sequence with no rows, which is always alone."""
        held = [state._at(length) for state, length in zip(states, lengths, strict=True)]
        stacked = held[0][0]
        if stacked is None or _is_whole_batch(held, stacked):
            return stacked
        history, matrices = (
            states[0].kernels.xp.concatenate(
                [value[part][index : index + 1] for value, index in held if value is not None]
            )
            for part in (0, 1)
        )
        return history, matrices

    @staticmethod
    def stage(
        states: Sequence[Recurrence],
        lengths: Sequence[int],
        rows: int,
        value: DeltaState,
        replay: Callable[[int], DeltaState] | None = None,
    ) -> None:
        """Keep the stacked values that the states have after `rows` more rows.

        `replay(k)` gives a lone state's value after the first k. A value takes megabytes, so
        running those rows again when a draft is rejected costs less than saving one for each.
        """
        for index, (state, length) in enumerate(zip(states, lengths, strict=True)):
            inner = {length + k: partial(replay, k) for k in range(1, rows)} if replay else {}
            state._by_length = {length: state._at(length), **inner, length + rows: (value, index)}

    def _at(self, length: int) -> _Held:
        if callable(held := self._by_length[length]):
            held = self._by_length[length] = held(), 0
        return held


class LastOutput:
    """For a draft head, the decoder's output for the sequence's last row."""

    def __init__(self, forgets: bool) -> None:
        self.forgets = forgets
        """If not, a fork may go back to any length, and lacks the output until its next pass."""
        self._by_length: dict[int, tuple[mx.array, int]] = {}

    @property
    def arrays(self) -> list[Array]:
        return [rows for rows, _ in self._by_length.values()]

    def reaches(self, length: int, committed: int) -> bool:
        return length == committed or not self.forgets

    def fork(self, length: int) -> LastOutput:
        forked = LastOutput(self.forgets)
        if length in self._by_length:
            rows, index = self._by_length[length]
            forked._by_length = {length: (rows[mx.array([index])], 0)}
        return forked

    checkpoint = fork

    def at(self, length: int) -> mx.array | None:
        """[1, width]."""
        rows, index = self._by_length.get(length, (None, 0))
        return rows if rows is None or len(rows) == 1 else rows[index : index + 1]

    def stage(self, length: int, rows: int, outputs: mx.array) -> None:
        """`outputs` are those of the last of the `rows` staged rows."""
        count = len(outputs)
        staged = {
            length + rows - k: (outputs, count - 1 - k) for k in range(count)[: MAX_DRAFT + 1]
        }
        self._by_length = {n: held for n, held in self._by_length.items() if n == length} | staged


def _is_whole_batch(held: Sequence[_Held], stacked: DeltaState) -> bool:
    return len(stacked[0]) == len(held) and all(
        value is stacked and index == expected for expected, (value, index) in enumerate(held)
    )


def take_sequences(kernels: Kernels, value: DeltaState, indices: Sequence[int]) -> DeltaState:
    """A copy of the given indices, which keeps none of the others alive."""
    xp = kernels.xp
    index = xp.array(indices)
    return xp.take(value[0], index, axis=0), xp.take(value[1], index, axis=0)


LayerState = KeyValues | Recurrence | LastOutput

"""What the decoder remembers of one sequence: a state for each layer, and checkpoints."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

import mlx.core as mx

from mlx_vischat.decoder.state import KeyValues, LayerState, Recurrence
from mlx_vischat.kernels.specs import Array

MAX_CHECKPOINTS = 6


class _HasStates(Protocol):
    @property
    def version(self) -> int: ...
    def empty_states(self) -> list[LayerState]: ...


class Checkpoint(NamedTuple):
    length: int
    layers: dict[int, LayerState]
    """By index, the layers that forget: sliding and recurrent ones."""


class Cache:
    """The rows that a sequence has been through.

    A decoder pass stages rows after `length`, and they count only once they are committed. So an
    interrupted pass, a token that ends a reply and a decision's branches leave no trace.
    """

    def __init__(self, decoder: _HasStates) -> None:
        self._decoder, self._version = decoder, decoder.version
        self.layers = decoder.empty_states()
        self.length = 0
        self.checkpoints: tuple[Checkpoint, ...] = ()

    @property
    def arrays(self) -> list[mx.array]:
        """What to evaluate after a pass."""
        return _mlx_arrays(self.layers)

    @property
    def nbytes(self) -> int:
        """Its memory, checkpoints included. Of buffers shared by a batch, it counts one share.

        A cache that has left a batch keeps those buffers alive, and its forks do not.
        """
        saved = [state for checkpoint in self.checkpoints for state in checkpoint.layers.values()]
        arrays = {id(array): array for array in _arrays([*self.layers, *saved])}
        return sum(array.nbytes // len(array) for array in arrays.values())

    def commit(self, rows: int) -> None:
        """Count the rows that the last pass staged: all of them, or the next few of a draft."""
        self.length += rows

    def checkpoint(self) -> None:
        """Make the present length one that `fork` can go back to."""
        if self.length == 0 or (self.checkpoints and self.checkpoints[-1].length == self.length):
            return
        layers = {
            index: state.checkpoint(self.length)
            for index, state in enumerate(self.layers)
            if state.forgets
        }
        if layers:
            _finish_copying(layers.values())
            self.checkpoints = _thinned([*self.checkpoints, Checkpoint(self.length, layers)])

    def reusable_rows(self, rows: int) -> int:
        """The largest length, of at most `rows`, that `fork` can go back to exactly.

        It is 0 once the decoder's weights have changed.
        """
        if self._version != self._decoder.version:
            return 0
        rows = min(rows, self.length)
        earlier = [saved.length for saved in reversed(self.checkpoints) if saved.length < rows]
        return next((length for length in [rows, *earlier] if self._states_at(length)), 0)

    def fork(self, rows: int | None = None) -> Cache:
        """An independent copy of the first `rows` rows, or of all.

        Raises ValueError for a length that `reusable_rows` would not give.
        """
        length = self.length if rows is None else rows
        if length == 0:
            return Cache(self._decoder)
        states = self._states_at(length)
        if not states:
            raise ValueError(f"A cache of {self.length} rows can't go back to {length}.")
        forked = copy.copy(self)
        forked.layers = [state.fork(length) for state in states]
        forked.length = length
        forked.checkpoints = tuple(saved for saved in self.checkpoints if saved.length <= length)
        _finish_copying(forked.layers)
        return forked

    def export(self) -> dict[str, Array]:
        """Its arrays and its checkpoints', named "length.layer.part". A draft head's stay out."""
        arrays, layers = {}, len(self._decoder.empty_states())
        for length, states in (*self.checkpoints, (self.length, dict(enumerate(self.layers)))):
            for index, state in states.items():
                if index < layers and isinstance(state, KeyValues | Recurrence):
                    for part, array in enumerate(state.export(length)):
                        arrays[f"{length}.{index}.{part}"] = array
        return arrays

    def restore(self, arrays: Mapping[str, Array]) -> None:
        """Become the cache that `export` gave these of."""
        parts = defaultdict(list)
        for name, array in arrays.items():
            length, index, _ = map(int, name.split("."))
            parts[length, index].append(array)
        saved = []
        for length in sorted({length for length, _ in parts}):
            saved.append(Checkpoint(length, {}))
            for index, state in enumerate(self._decoder.empty_states()):
                if (length, index) in parts and isinstance(state, KeyValues | Recurrence):
                    state.restore(length, parts[length, index])
                    saved[-1].layers[index] = state
        *earlier, last = saved
        self.layers, self.length = list(last.layers.values()), last.length
        self.checkpoints = tuple(earlier)

    def _states_at(self, length: int) -> list[LayerState]:
        """For each layer, a state that reaches `length`. Empty if one of them has none."""
        if not 0 < length <= self.length:
            return []
        later = [saved for saved in self.checkpoints if saved.length >= length]
        states = []
        for index, present in enumerate(self.layers):
            known = [(present, self.length)]
            if present.forgets:
                known += [(saved.layers[index], saved.length) for saved in later]
            reaching = [state for state, committed in known if state.reaches(length, committed)]
            if not reaching:
                return []
            states.append(reaching[0])
        return states


def _thinned(checkpoints: list[Checkpoint]) -> tuple[Checkpoint, ...]:
    """Past the limit, drop the one that leaves the smallest gap, but never the first or last."""
    if len(checkpoints) > MAX_CHECKPOINTS:
        inner = range(1, len(checkpoints) - 1)
        del checkpoints[min(inner, key=lambda i: checkpoints[i + 1][0] - checkpoints[i - 1][0])]
    return tuple(checkpoints)


def _arrays(states: Iterable[LayerState]) -> list[Array]:
    return [array for state in states for array in state.arrays]


def _mlx_arrays(states: Iterable[LayerState]) -> list[mx.array]:
    return [array for array in _arrays(states) if isinstance(array, mx.array)]


def _finish_copying(states: Iterable[LayerState]) -> None:
    """A lazy copy would keep its source alive, and only this thread could ever evaluate it."""
    mx.async_eval(_mlx_arrays(states))

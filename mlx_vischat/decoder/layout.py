"""The order of a pass's rows, and what all of its layers share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_vischat.decoder.config import POSITION_AXES
from mlx_vischat.decoder.segment import Segment
from mlx_vischat.decoder.state import CacheSlot, KeyValues, LayerState
from mlx_vischat.kernels import Kernels
from mlx_vischat.kernels.mlx.attention import Visibility
from mlx_vischat.kernels.mlx.rotary import NO_AXIS, Rotary
from mlx_vischat.kernels.specs import CacheView

# Two sequences share a batch, padded to the longer, if longer <= 2 * shorter + this.
PADDING_ROWS = 1024


class Group:
    """Segments that a layer's state sees in one call: one alone, or several of one row each."""

    def __init__(self, segments: Sequence[Segment], start: int, outputs_only: bool) -> None:
        self.segments, self.outputs_only = segments, outputs_only
        self.lengths = [segment.cache.length for segment in segments]
        self.staged = len(segments[0])
        """How many rows each segment adds to its cache."""
        rows = len(segments[0].output_rows) if outputs_only else self.staged
        self.start, self.stop = start, start + rows * len(segments)
        self._runs: dict[tuple[int | None, int], list[tuple[int, int, Visibility]]] = {}

    def view(self, states: Sequence[KeyValues]) -> CacheView:
        """Where one layer's keys and values go, after making room for them."""
        slots = KeyValues.make_room(states, self.lengths, self.staged)
        slot, window = slots[0], states[0].config.window
        end = self.lengths[0] - slot.origin + self.staged
        if (window, end) not in self._runs:
            self._runs[window, end] = self._attention_runs(slots, window, end)
        runs = self._runs[window, end]
        return CacheView(self.start, self.stop, slot.keys, slot.values, end, runs)

    def _attention_runs(
        self, slots: Sequence[CacheSlot], window: int | None, end: int
    ) -> list[tuple[int, int, Visibility]]:
        if len(slots) == 1:
            return list(self.segments[0].attention_calls(end, window, self.outputs_only))
        seen = np.arange(max(0, end - (window or end)), end)
        starts = np.array([[slot.first - slot.origin] for slot in slots])
        unpadded: Any = seen >= starts
        mask = None if unpadded.all() else mx.array(unpadded[:, None, None])
        return [(0, 1, Visibility(causal=True, window=window, unpadded=mask))]


class Layout:
    """The segments of a pass, laid end to end in groups.

    With `outputs_only`, it holds just the rows whose outputs are wanted, and the keys and values
    of all rows have been stored already.
    """

    def __init__(
        self, segments: Sequence[Segment], kernels: Kernels, outputs_only: bool = False
    ) -> None:
        self.kernels, self.outputs_only = kernels, outputs_only
        self._given = segments if outputs_only else _with_distinct_caches(segments)
        self.groups: list[Group] = []
        for members in _grouped(self._given, kernels.batches_sequences):
            group = Group(members, self.groups[-1].stop if self.groups else 0, outputs_only)
            if group.stop > group.start:
                self.groups.append(group)
        self.segments = [segment for group in self.groups for segment in group.segments]
        self.continues = all(segment.cache.length for segment in self.segments)
        """Whether every segment follows cached rows, as in decoding."""
        self._rotations: dict[Rotary, Any] = {}

    def states(self, layer: int) -> list[list[LayerState]]:
        """For each group, its sequences' states at an index of `Cache.layers`."""
        return [[one.cache.layers[layer] for one in group.segments] for group in self.groups]

    @cached_property
    def positions(self) -> np.ndarray:
        """[axes, rows]. If one segment has a fourth axis, the others are at 0 on it."""
        wanted = (one.output_rows if self.outputs_only else slice(None) for one in self.segments)
        each = [s.positions[:, at] for s, at in zip(self.segments, wanted, strict=True)]
        axes = max(map(len, each))
        return np.hstack([p if len(p) == axes else np.pad(p, ((0, 1), (0, 0))) for p in each])

    def rotation(self, rotary: Rotary) -> Any:
        if rotary not in self._rotations:
            turning = rotary
            if len(self.positions) > POSITION_AXES:
                axes = np.where(rotary.axes == NO_AXIS, POSITION_AXES, rotary.axes)
                turning = replace(rotary, axes=axes)
            self._rotations[rotary] = self.kernels.decoder_rotation(turning, self.positions)
        return self._rotations[rotary]

    def output_rows(self, as_given: bool = False) -> list[int]:
        """The rows whose outputs are wanted, in this layout's order or in the caller's."""
        rows: dict[Segment, list[int]] = {}
        start = 0
        for segment in self.segments:
            wanted = segment.output_rows
            own = range(len(wanted)) if self.outputs_only else wanted
            rows[segment] = [start + row for row in own]
            start += len(wanted) if self.outputs_only else len(segment)
        order = self._given if as_given else self.segments
        return [row for segment in order for row in rows.get(segment, ())]

    def narrowed(self) -> Layout:
        """The layout of `output_rows()` alone."""
        return Layout(self._given, self.kernels, outputs_only=True)


def _with_distinct_caches(segments: Sequence[Segment]) -> list[Segment]:
    """Two trees on one cache would write the same columns, so the later one gets a fork."""
    distinct, seen = [], set()
    for segment in segments:
        is_repeat = segment.cache in seen
        distinct.append(replace(segment, cache=segment.cache.fork()) if is_repeat else segment)
        seen.add(segment.cache)
    return distinct


def _grouped(segments: Sequence[Segment], batches: bool) -> list[list[Segment]]:
    """Decoding sequences come first, longest first, so that batches keep their order."""
    decoding, others = [], []
    for segment in segments:
        decodes = len(segment) == 1 and segment.wants_output and segment.branches is None
        if batches and decodes and segment.joins_batch and segment.cache.length:
            decoding.append(segment)
        else:
            others.append([segment])
    groups: list[list[Segment]] = []
    for segment in sorted(decoding, key=lambda one: -one.cache.length):
        if groups and groups[-1][0].cache.length <= 2 * segment.cache.length + PADDING_ROWS:
            groups[-1].append(segment)
        else:
            groups.append([segment])
    return groups + others

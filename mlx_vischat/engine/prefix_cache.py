"""Finished sequences, kept so that a later prompt can start from the rows that it shares."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import Any

import numpy as np

from mlx_vischat.engine.disk_cache import DiskCache
from mlx_vischat.engine.sequence import UNKNOWN_ROW, SequenceState
from mlx_vischat.errors import TemplateError
from mlx_vischat.prompt.layout import Prompt, shared_length
from mlx_vischat.prompt.prompter import Prompter
from mlx_vischat.text.message import Message
from mlx_vischat.vision.soft_tokens import Part, SoftTokens

# Bounded, since every lookup compares the prompt with each entry.
MAX_ENTRIES = 128
# A long message often ends in a short part that varies, such as the question after a document.
_VARYING_END, _LONG_PROMPT = 64, 512


def row_keys(parts: Sequence[Part]) -> np.ndarray:
    """A number for each row's content: its token, or a negative hash of its picture."""
    keys = [
        np.full(len(part), UNKNOWN_ROW - 1 - (int.from_bytes(part.digest[:8]) >> 2))
        if isinstance(part, SoftTokens)
        else np.array(part, np.int64)
        for part in parts
    ]
    return np.concatenate([np.zeros(0, np.int64), *keys])


def media_bounds(parts: Sequence[Part]) -> list[int]:
    """The rows before the first picture and up to the end of the last; empty if there is none."""
    ends = list(accumulate(map(len, parts), initial=0))
    places = [index for index, part in enumerate(parts) if isinstance(part, SoftTokens)]
    return [ends[places[0]], ends[places[-1] + 1]] if places else []


def branch_points(
    prompter: Prompter, messages: Sequence[Message], parts: Sequence[Part], **options: Any
) -> list[int]:
    """The rows at which later prompts are likely to diverge from this one.

    That is after the system prompt, around the media, and after the last message, since a template
    may write a reply's header differently once the reply is in the past.
    """
    keys, points = row_keys(parts), media_bounds(parts)
    if len(keys) > _LONG_PROMPT and len(keys) - _VARYING_END > max(points, default=0):
        points.append(len(keys) - _VARYING_END)
    system = list(takewhile(lambda message: message.role in ("system", "developer"), messages))
    others = [messages]
    if system or options.get("tools"):
        others.append([*system, Message("user", ["\x00"])])
    for other in others:
        with suppress(TemplateError):
            rendered = prompter.render(other, generation_prompt=False, **options)
            points.append(shared_length(keys, row_keys(rendered)))
    return points


def last_cut(prompt: Prompt, rows: int) -> int:
    """The longest prefix of at most `rows` rows that does not split a bidirectional span."""
    return size if (size := prompt.chunk_size(rows)) <= rows else 0


@dataclass(frozen=True, eq=False)
class _Entry:
    state: SequenceState
    keys: np.ndarray
    nbytes: int
    scope: Hashable


class PrefixCache:
    """Holds up to `max_bytes`, and drops what was used longest ago.

    Entries are seen only within their scope. Those of a named scope also go to `disk`, if set.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.disk: DiskCache | None = None
        self._entries: list[_Entry] = []

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self._entries)

    def match(
        self, prompt: Prompt, keys: np.ndarray, scope: Hashable, live: Iterable[SequenceState] = ()
    ) -> tuple[SequenceState | None, int, int]:
        """The entry or `live` sequence that gives most of the prompt, and how many rows it gives.

        Third is the longest prefix that any shares, which a missing checkpoint may make longer.
        The prompt's last row never counts, since its logits are wanted.
        """
        entries = [entry for entry in reversed(self._entries) if entry.scope == scope]
        candidates = [(state, state.keys) for state in live] + [(e.state, e.keys) for e in entries]
        best, reusable, most_shared = None, 0, 0
        for state, held in candidates:
            shared = shared_length(held, keys[:-1])
            if shared > reusable:
                shared = last_cut(prompt, shared)
                most_shared = max(most_shared, shared)
                if (rows := state.cache.reusable_rows(shared)) > reusable:
                    best, reusable = state, rows
        self._entries = sorted(self._entries, key=lambda entry: entry.state is best)
        if (
            self.disk
            and isinstance(scope, str)
            and (read := self.disk.find(keys[:-1], scope, reusable))
        ):
            shared = last_cut(prompt, shared_length(read.keys, keys[:-1]))
            if (rows := read.cache.reusable_rows(shared)) > reusable:
                return read, rows, max(most_shared, shared)
        return best, reusable, most_shared

    def save(self, state: SequenceState, scope: Hashable, room: float = math.inf) -> None:
        """Keep a fork, unless it is too large, or an entry already gives all of it."""
        keys, nbytes = state.keys, state.nbytes
        if self.disk and isinstance(scope, str):
            self.disk.save(state, scope)
        if not state.length or nbytes > min(room, self.max_bytes):
            return
        if any(e.scope == scope and _covers(e.state, e.keys, keys) for e in self._entries):
            return
        self.drop_prefixes_of(state, scope)
        self.trim(room - nbytes)
        fork = state.fork()
        self._entries = [*self._entries, _Entry(fork, keys, fork.nbytes, scope)][-MAX_ENTRIES:]
        self.trim(self.max_bytes)

    def limit(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.trim(max_bytes)

    def trim(self, nbytes: float) -> None:
        """Drop the entries that were used longest ago, until the rest take at most `nbytes`."""
        while self._entries and self.nbytes > nbytes:
            self._entries = self._entries[1:]

    def drop_prefixes_of(self, state: SequenceState, scope: Hashable) -> None:
        """Drop the entries that are prefixes of `state`, so that it can write without copying."""
        keys = state.keys
        self._entries = [
            e for e in self._entries if not (e.scope == scope and _covers(state, keys, e.keys))
        ]

    def drop_scope(self, scope: Hashable) -> None:
        self._entries = [entry for entry in self._entries if entry.scope != scope]


def _covers(state: SequenceState, keys: np.ndarray, prefix: np.ndarray) -> bool:
    rows = len(prefix)
    return np.array_equal(keys[:rows], prefix) and state.cache.reusable_rows(rows) == rows

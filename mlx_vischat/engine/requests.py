"""What the engine can be asked."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mlx_vischat.audio.embedder import Embedder
from mlx_vischat.engine.params import SamplingParams
from mlx_vischat.engine.sequence import SequenceState
from mlx_vischat.errors import ImageError
from mlx_vischat.media.files import MediaFile, is_file_source
from mlx_vischat.media.image.decode import load_image_rgb
from mlx_vischat.media.open import Media, open_media
from mlx_vischat.media.pages import Pages
from mlx_vischat.media.sound import Audio
from mlx_vischat.media.video.clip import VisionVideo
from mlx_vischat.prompt.layout import Prompt, shared_length
from mlx_vischat.text.constraints.tools import ToolUse
from mlx_vischat.text.message import Message
from mlx_vischat.vision.soft_tokens import Part, SoftTokens

ROOT = -1


@dataclass(frozen=True, eq=False)
class Attachment:
    """A picture, clip, sound or document that is not encoded yet, as a part of a message.

    Worker threads read it later. So an open file, a PIL image or an array is copied at once, before
    its owner can close or change it.
    """

    source: Any
    """Whatever `open_media` takes, or SoftTokens."""
    name: str = ""
    """Where it stands in the request, for errors: `images[2][0]`."""
    max_rows: int | None = None
    is_clip: bool = False
    """Whether to take it as a clip even if it is an animated picture."""

    def __post_init__(self) -> None:
        source = self.source
        if isinstance(source, str | os.PathLike | bytes | Pages | VisionVideo | Audio | SoftTokens):
            return
        with suppress(ImageError):  # The request meets it again, and fails on its own.
            if is_file_source(source):
                noun = "clip" if self.is_clip else "picture"
                object.__setattr__(self, "source", MediaFile.of(source, noun))
            elif not self.is_clip:
                object.__setattr__(self, "source", load_image_rgb(source))

    def open(self) -> Media:
        is_sent = self.name and isinstance(self.source, bytes)
        source = MediaFile(self.name, self.source) if is_sent else self.source
        return open_media(source, as_clip=self.is_clip)


@dataclass(frozen=True, eq=False)
class EncodeRequest:
    """Turn an attachment into soft tokens. Ends with `Encoded`."""

    attachment: Attachment
    embedder: Embedder | None
    rows_before: int = 0
    """How much of the context is already taken."""
    text_rows: int = 0
    """An estimate of the text's rows beyond those, which leave a clip less room."""


@dataclass(frozen=True, eq=False)
class GenerateRequest:
    """Reply to a conversation. Gives `Started`, a `Token` for each token, and `Finished`."""

    messages: Sequence[Message]
    params: SamplingParams = field(default_factory=SamplingParams)
    embedder: Embedder | None = None
    thinking: bool = False
    opening: str = ""
    """The start of the reply, for the model to go on from."""
    tools: ToolUse | None = None
    top_logprobs: int | None = None
    """Give each token's log-probability, with those of this many likeliest tokens."""
    pinned: SequenceState | None = None
    """A sequence that the caller keeps whatever the cache drops. It ends up holding the reply."""
    one_off: bool = False
    """Nothing will be asked again about these media, so cache only the rows before them."""
    should_cancel: Callable[[str], bool] | None = None
    """Given the answer so far, whether to end the reply there, as when it has begun to loop."""
    preserve_thinking: bool | None = None
    """For a template that has this option: show the reasoning of all earlier replies."""
    bare_schema: bool = False
    """Only enforce the schema: the prompt is one that the model was trained to answer so."""


@dataclass(frozen=True, eq=False)
class CountRequest:
    """Only measure a request's prompt. Gives `Started`, with its usage, and `Finished`."""

    request: GenerateRequest


@dataclass(frozen=True, eq=False)
class FeedRequest:
    """Add rows to a sequence by hand and, given `params`, generate from there."""

    state: SequenceState
    rows: Prompt
    params: SamplingParams | None = None


@dataclass(frozen=True, eq=False)
class Query:
    """How likely is each of `candidates` after the prompt and `path`, of one token or more?"""

    path: tuple[int, ...]
    candidates: tuple[int, ...]


Scores = Mapping[Query, np.ndarray]
"""For each query, the log-probability of each of its candidates."""


class QueryTree:
    """The queries' paths as a trie, in depth-first order, so a subtree is a range of rows."""

    def __init__(self, queries: Iterable[Query]) -> None:
        tokens: list[int] = []
        parents: list[int] = []
        self.queries: dict[int, list[Query]] = {}
        """By the row that ends their path."""
        self.depth = 0
        last_path: tuple[int, ...] = ()
        line = [ROOT]
        for query in sorted(queries, key=lambda query: query.path):
            assert query.path, "a query needs a row to be scored at"
            shared = shared_length(last_path, query.path)
            del line[shared + 1 :]
            for token in query.path[shared:]:
                tokens.append(token)
                parents.append(line[-1])
                line.append(len(tokens) - 1)
            self.queries.setdefault(line[-1], []).append(query)
            last_path, self.depth = query.path, max(self.depth, len(query.path))
        self.tokens, self.parents = np.array(tokens, np.int64), np.array(parents, np.int64)
        self._stops = list(range(1, len(tokens) + 1))
        for row in reversed(range(len(tokens))):
            if (parent := parents[row]) != ROOT:
                self._stops[parent] = max(self._stops[parent], self._stops[row])

    def __len__(self) -> int:
        return len(self.tokens)

    def pieces(self, rows: range, budget: int) -> Iterator[range]:
        """Cut neighbouring subtrees into groups of up to `budget` rows. A larger one goes alone."""
        start = stop = rows.start
        while stop < rows.stop:
            if stop > start and self._stops[stop] - start > budget:
                yield range(start, stop)
                start = stop
            stop = self._stops[stop]
        if stop > start:
            yield range(start, stop)

    def trunk(self, subtree: range) -> range:
        """The subtree's rows up to its first branch or query."""
        last = subtree.start
        while last not in self.queries and self._stops[last + 1] == subtree.stop:
            last += 1
        return range(subtree.start, last + 1)


@dataclass(frozen=True, eq=False)
class ScoreRequest:
    """Score tokens after a prompt, without generating. Ends with `Scored`."""

    messages: Sequence[Message]
    render: Callable[[Sequence[Message]], list[Part]]
    """Gives the prompt that the queries follow, from the messages with their media encoded."""
    queries: QueryTree
    embedder: Embedder | None = None
    follow_up: Callable[[Scores], Sequence[Query]] | None = None
    """Given the scores so far, the queries of the next round; none ends the request."""
    over_vocabulary: bool = False
    """Whether probabilities are shares of the whole vocabulary, or of a query's candidates."""
    shared_rows: int = 0
    """The length of a prefix that other requests share, where a checkpoint is saved."""
    name: str = ""
    """What errors call the prompt."""


Request = EncodeRequest | GenerateRequest | CountRequest | FeedRequest | ScoreRequest

"""From examples to the rows that the decoder trains on.

Each picture is encoded once, into a file: 2,000 pictures' soft tokens would not fit in memory.
"""

from __future__ import annotations

import hashlib
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from mlx_vischat.api.pair import Pair
from mlx_vischat.engine.events import Encoded, Failed
from mlx_vischat.engine.prefix_cache import row_keys
from mlx_vischat.engine.requests import Attachment, EncodeRequest
from mlx_vischat.errors import VischatError
from mlx_vischat.media.files import MediaFile
from mlx_vischat.media.image.decode import VisionImage
from mlx_vischat.prompt.layout import Prompt, join_text
from mlx_vischat.text.message import Message, ToolCall, ToolResult
from mlx_vischat.tuning.examples import Example
from mlx_vischat.vision.soft_tokens import SoftTokens
from mlx_vischat.walk import fingerprint


@dataclass(frozen=True, eq=False)
class Sample:
    """One pass: the prompt for `example.messages[turn]`, and that answer.

    It also covers the earlier answers that stand in it just as the model would have written them.
    """

    example: Example
    turn: int
    answer: list[int]
    rows: np.ndarray
    """The rows that are in the loss. The last is the last row of the pass."""
    targets: np.ndarray
    """For each of those, the next token."""
    digest: str

    def __len__(self) -> int:
        return int(self.rows[-1]) + 1


class Samples:
    """Encodes media into `folder`, where an interrupted run may have left some."""

    def __init__(self, pair: Pair, folder: Path) -> None:
        self._pair, self._folder, self._prompter = pair, folder, pair.model.prompter
        self._engine = pair.model.create_engine(1)
        self._encoder = ""
        if (embedder := pair.media_embedder) is not None:
            sizing = pair.embedder and pair.embedder.sizing
            settings = sizing, embedder.kernels.precision, pair.model.context_length
            self._encoder = f"{fingerprint(embedder.file.paths)} {settings}"
        turns = [Message(role, ["?"]) for role in ("user", "assistant", "user")]
        following: Any = self._prompter.render_continuation(turns, after=1)[0]
        tokenizer = pair.model.tokenizer
        self._end = next((t for t in following if t in tokenizer.stop_ids), tokenizer.eos_id)

    def make(self, example: Example) -> list[Sample]:
        """Its samples. They hold no pixels, so a generator of examples can be of any length."""
        with _naming(example):
            stored = _with_media(example.messages, lambda one: [self._store(one)])
            return self._samples(replace(example, messages=stored))

    def history(self, sample: Sample) -> list[Message]:
        """The messages before the sample's answer, with their media encoded."""
        return _loaded(sample.example.messages[: sample.turn])

    def prompt(self, sample: Sample) -> Prompt:
        parts = self._prompter.render(self.history(sample))
        return self._prompter.prompt(join_text([*parts, sample.answer]))

    def _samples(self, example: Example) -> list[Sample]:
        messages, before = _loaded(example.messages), np.array([])
        samples: list[Sample] = []
        for turn, text in example.answers.items():
            _, answer = self._prompter.answer_tokens(text)
            targets = np.array([*answer, self._end])
            keys = np.concatenate([row_keys(self._prompter.render(messages[:turn])), targets])
            self._engine.resources.require_room(len(keys) - 1)
            rows = np.arange(len(keys) - len(targets), len(keys)) - 1
            if samples and np.array_equal(keys[: len(before)], before):
                rows = np.concatenate([samples.pop().rows, rows])
            digest = hashlib.sha256(keys.tobytes() + rows.tobytes()).hexdigest()
            samples.append(Sample(example, turn, answer, rows, keys[rows + 1], digest))
            before = keys
        return samples

    def _store(self, attachment: Attachment) -> _Stored:
        settings = self._encoder, attachment.max_rows, attachment.is_clip
        key = hashlib.sha256(_content_digest(attachment.source) + repr(settings).encode())
        stored = _Stored(self._folder / key.hexdigest()[:24])
        if not stored.path(0).exists():
            request = partial(EncodeRequest, embedder=self._pair.media_embedder)
            ((_, event),) = self._engine.map(request, [attachment])
            if isinstance(event, Failed):
                raise event.error
            assert isinstance(event, Encoded)
            # The first page is written last, so its file stands for them all.
            for page, soft in reversed(list(enumerate(event.soft_tokens))):
                soft.save(stored.path(page))
        return stored


@dataclass(frozen=True)
class _Stored:
    """An attachment's soft tokens on disk. Equal attachments give equal ones."""

    stem: Path

    def path(self, page: int) -> Path:
        return Path(f"{self.stem}-{page}.npz")

    def load(self) -> Iterator[SoftTokens]:
        return map(SoftTokens.load, takewhile(Path.exists, map(self.path, count())))


def _loaded(messages: Sequence[Message]) -> list[Message]:
    return _with_media(messages, _Stored.load)


def _with_media(messages: Sequence[Message], swap: Callable[[Any], Iterable[Any]]) -> list[Message]:
    def swapped(parts: Sequence[Any]) -> Iterator[Any]:
        for part in parts:
            if isinstance(part, ToolResult):
                yield replace(part, content=list(swapped(part.content)))
            else:
                yield from [part] if isinstance(part, str | ToolCall) else swap(part)

    return [replace(message, content=list(swapped(message.content))) for message in messages]


def require_files(examples: Sequence[Example]) -> None:
    """Report a missing file before any picture is encoded."""
    for example in examples:
        for attachment in example.media:
            if isinstance(attachment.source, str | os.PathLike):
                with _naming(example):
                    MediaFile.of(attachment.source).open().close()


@contextmanager
def _naming(example: Example) -> Iterator[None]:
    try:
        yield
    except VischatError as error:
        if str(error).startswith(example.name):
            raise
        raise type(error)(f"{example.name}: {error}") from None


def _content_digest(source: object) -> bytes:
    match source:
        case str() | os.PathLike() | bytes() | MediaFile():
            with MediaFile.of(source).open() as file:
                return hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload]
        case VisionImage(pixels=pixels):
            return hashlib.sha256(pixels.tobytes() + repr(pixels.shape).encode()).digest()
        case SoftTokens():
            return source.digest
    return uuid.uuid4().bytes  # An opened clip, sound or document is encoded again by a rerun.

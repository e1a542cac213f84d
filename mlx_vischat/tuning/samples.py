"""From examples to the rows that the decoder trains on.

Each picture is encoded once, into a file: 2,000 pictures' soft tokens would not fit in memory.
"""

from __future__ import annotations

import hashlib
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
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
from mlx_vischat.text.message import Message, ToolResult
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
        self._keys: dict[Attachment, str] = {}
        self._encoder = ""
        if (embedder := pair.embedder) is not None:
            settings = embedder.sizing, embedder.kernels.precision, pair.model.context_length
            self._encoder = f"{fingerprint(embedder.file.paths)} {settings}"
        turns = [Message(role, ["?"]) for role in ("user", "assistant", "user")]
        following: Any = self._prompter.render_continuation(turns, after=1)[0]
        tokenizer = pair.model.tokenizer
        self._end = next((t for t in following if t in tokenizer.stop_ids), tokenizer.eos_id)

    def media_of(self, example: Example) -> tuple[str, ...]:
        """A key for each of its pictures, which is the same for the same content."""
        return tuple(map(self._key, _attachments(example)))

    def make(self, examples: Sequence[Example]) -> Iterator[list[Sample]]:
        """The samples of each example, as soon as its media are encoded."""
        engine = self._pair.model.create_engine(2)
        for example in examples:  # A missing file is reported before any work.
            with _naming(example):
                self.media_of(example)
        owners = {self._key(one): (one, e) for e in examples[::-1] for one in _attachments(e)}
        wanted = dict.fromkeys(key for example in examples for key in self.media_of(example))
        encoded = engine.map(
            lambda key: EncodeRequest(owners[key][0], self._pair.embedder),
            [key for key in wanted if not self._path(key, 0).exists()],
        )
        with closing(encoded):
            for example in examples:
                with _naming(example):
                    while not all(self._path(key, 0).exists() for key in self.media_of(example)):
                        self._store(*next(encoded))
                    samples = self._samples(example, engine.resources.require_room)
                yield samples

    def history(self, sample: Sample) -> list[Message]:
        """The messages before the sample's answer, with their media encoded."""
        return self._loaded(sample.example.messages[: sample.turn])

    def prompt(self, sample: Sample) -> Prompt:
        parts = self._prompter.render(self.history(sample))
        return self._prompter.prompt(join_text([*parts, sample.answer]))

    def _samples(self, example: Example, require_room: Callable[[int], None]) -> list[Sample]:
        messages, samples, before = self._loaded(example.messages), [], np.array([])
        for turn, text in example.answers.items():
            _, answer = self._prompter.answer_tokens(text)
            targets = np.array([*answer, self._end])
            keys = np.concatenate([row_keys(self._prompter.render(messages[:turn])), targets])
            require_room(len(keys) - 1)
            rows = np.arange(len(keys) - len(targets), len(keys)) - 1
            if samples and np.array_equal(keys[: len(before)], before):
                rows = np.concatenate([samples.pop().rows, rows])
            digest = hashlib.sha256(keys.tobytes() + rows.tobytes()).hexdigest()
            samples.append(Sample(example, turn, answer, rows, keys[rows + 1], digest))
            before = keys
        return samples

    def _key(self, attachment: Attachment) -> str:
        if attachment not in self._keys:
            settings = self._encoder, attachment.max_rows, attachment.is_clip
            content = _content_digest(attachment.source) + repr(settings).encode()
            self._keys[attachment] = hashlib.sha256(content).hexdigest()[:24]
        return self._keys[attachment]

    def _path(self, key: str, page: int) -> Path:
        return self._folder / f"{key}-{page}.npz"

    def _store(self, key: str, event: object) -> None:
        if isinstance(event, Failed):
            raise event.error
        assert isinstance(event, Encoded)
        # The first page's file comes last, so it stands for them all.
        for page, soft in reversed(list(enumerate(event.soft_tokens))):
            soft.save(self._path(key, page))

    def _loaded(self, messages: Sequence[Message]) -> list[Message]:
        def swapped(parts: Sequence[Any]) -> Iterator[Any]:
            for part in parts:
                if isinstance(part, Attachment):
                    page = 0
                    while (path := self._path(self._key(part), page)).exists():
                        yield SoftTokens.load(path)
                        page += 1
                elif isinstance(part, ToolResult):
                    yield replace(part, content=list(swapped(part.content)))
                else:
                    yield part

        return [replace(message, content=list(swapped(message.content))) for message in messages]


@contextmanager
def _naming(example: Example) -> Iterator[None]:
    try:
        yield
    except VischatError as error:
        if str(error).startswith(example.name):
            raise
        raise type(error)(f"{example.name}: {error}") from None


def _attachments(example: Example) -> list[Attachment]:
    return [part for message in example.messages for part in message.media]


def _content_digest(source: object) -> bytes:
    match source:
        case str() | os.PathLike() | bytes() | MediaFile():
            with MediaFile.of(source).open() as file:
                return hashlib.file_digest(file, "sha256").digest()
        case VisionImage(pixels=pixels):
            return hashlib.sha256(pixels.tobytes() + repr(pixels.shape).encode()).digest()
        case SoftTokens():
            return source.digest
    return uuid.uuid4().bytes

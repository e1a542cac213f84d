"""What to learn from: triples from Python, a captioned folder, or a file of conversations."""

from __future__ import annotations

import json
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_vischat.api.messages import read_conversation
from mlx_vischat.caption.columns import NAME_COLUMN
from mlx_vischat.caption.outputs.sidecars import TextSidecars
from mlx_vischat.caption.outputs.tables import CsvTable, JsonlTable, TableStore
from mlx_vischat.caption.outputs.targets import Outputs
from mlx_vischat.caption.resume.cells import Cell, Cells
from mlx_vischat.caption.wording import Subject, Wording, fill
from mlx_vischat.engine.requests import Attachment
from mlx_vischat.errors import InvalidInputError, VischatError
from mlx_vischat.hub.pairing import peek
from mlx_vischat.media.image.formats import IMAGE_EXTENSIONS
from mlx_vischat.text.files import read_text_file
from mlx_vischat.text.message import Message
from mlx_vischat.walk import Neighbours, find_files, is_picture_name, stamp_of

_TABLES: dict[str, type[TableStore]] = {".csv": CsvTable, ".jsonl": JsonlTable}


@dataclass(frozen=True, eq=False)
class Example:
    """A conversation. The model learns each assistant message that is text alone."""

    name: str
    messages: Sequence[Message]

    def __post_init__(self) -> None:
        if not self.answers:
            raise InvalidInputError(
                f"{self.name} has no answer to learn. Give text that answers a user's message."
            )

    @property
    def media(self) -> tuple[Any, ...]:
        return tuple(part for message in self.messages for part in message.media)

    @property
    def answers(self) -> dict[int, str]:
        """By their index among the messages."""
        texts = {
            index: "".join(message.content).strip()
            for index, message in enumerate(self.messages)
            if index and message.role == "assistant"
            if all(isinstance(part, str) for part in message.content)
        }
        return {index: text for index, text in texts.items() if text}

    @classmethod
    def of(cls, name: str, given: object, system: str = "") -> Example:
        """From (picture, question, answer), or from messages as `Pair.complete` takes them."""
        match given:
            case (media, str() as question, str() as answer):
                sources = [] if media is None else media
                sources = sources if isinstance(sources, list | tuple) else [sources]
                asked = Message("user", [*map(Attachment, sources), question])
                messages = [asked, Message("assistant", [answer])]
            case (Mapping(), *_):
                try:
                    messages = read_conversation(given, None, None).history()
                except VischatError as error:
                    raise type(error)(f"{name}: {error}") from None
            case _:
                raise InvalidInputError(
                    f"{name} is {given!r:.80}. Give (picture, question, answer), of which the "
                    "last two are text, or a list of messages."
                )
        if system and messages[0].role not in ("system", "developer"):
            messages.insert(0, Message("system", [system]))
        return cls(name, messages)


def require_enough(examples: Sized) -> None:
    if len(examples) < 2:
        raise InvalidInputError(
            f"Training needs at least 2 examples, as some are held out, and has {len(examples)}. "
            "Twenty or more work well."
        )


def shared_wording(examples: Sequence[Example]) -> Wording | None:
    """The system prompt and the question about a picture, if all examples share them."""
    asked = {
        tuple((m.role, *(p for p in m.content if isinstance(p, str))) for m in e.messages[:-1])
        for e in examples
    }
    match list(asked):
        case [(("user", prompt),)] if prompt.strip():
            return Wording(prompt=prompt)
        case [(("system", system), ("user", prompt))] if prompt.strip():
            return Wording(prompt=prompt, system=system)
    return None


def holds_conversations(path: Path) -> bool:
    """Whether a JSONL file's rows have messages. Those that captioning writes have a file_name."""
    if path.suffix.lower() != ".jsonl" or not path.is_file():
        return False
    return "messages" in next((row for _, row in _rows(path)), {})


def read_conversations(path: Path, system: str = "") -> list[Example]:
    """Each line is {"messages": [...]}. Paths count from the file's folder."""
    examples = []
    for name, row in _rows(path):
        messages, listed = row.get("messages"), row.get("images") or []
        if not (isinstance(messages, list) and messages and isinstance(listed, list)):
            raise InvalidInputError(f'{name}: give {{"messages": [...]}} on every line.')
        # Hugging Face's trainers list the pictures apart, and mark their places in the messages.
        unplaced = iter(listed)
        for part in _parts(messages):
            if (kind := part.get("type")) in ("image", "video", "audio"):
                source = part.get(kind) or next(unplaced, None)
                if not isinstance(source, str):
                    raise InvalidInputError(f'{name}: a part of type "{kind}" names no file.')
                part[kind] = path.parent / source
        if extra := list(unplaced):
            raise InvalidInputError(
                f'{name}: no message has a place for {extra[0]!r:.80}. Add {{"type": "image"}}.'
            )
        if row.get("tools"):
            raise InvalidInputError(f"{name} has tools, whose use can't be trained. Remove them.")
        examples.append(Example.of(name, messages, system))
    return examples


def _rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, line in enumerate(read_text_file(path).split("\n"), 1):
        if line.strip():
            try:
                row = json.loads(line, strict=False)
            except (ValueError, RecursionError):
                row = None
            if not isinstance(row, dict):
                raise InvalidInputError(f"{path}, line {number}: not a JSON object. Repair it.")
            yield f"{path}, line {number}", row


def _parts(messages: list[Any]) -> Iterator[dict[str, Any]]:
    for message in messages:
        if isinstance(message, dict) and isinstance(content := message.get("content"), list):
            yield from (part for part in content if isinstance(part, dict))


def read_captions(
    source: Path, wording: Wording, outputs: Outputs, edited: bool = False
) -> tuple[list[Example], Counter[str]]:
    """The captioned pictures of a folder or a table, and why others are left out."""
    if not source.exists():
        raise InvalidInputError(f"{source} does not exist. Give a folder of captioned pictures.")
    if source.is_dir():
        paths, stores = [source], outputs.open_stores(wording, Neighbours())
    elif source.suffix.lower() in _TABLES:
        table = _TABLES[source.suffix.lower()](source, outputs.column, wording.columns)
        paths, stores = [path for path in table.files() if is_picture_name(path)], [table]
    else:
        raise InvalidInputError(f"{source} is not a folder, a .csv or a .jsonl. Give one.")
    if source.is_dir() and outputs == Outputs(column=outputs.column):  # No output was named.
        stores += [
            _TABLES[path.suffix.lower()](path, outputs.column, wording.columns)
            for path in sorted(source.iterdir())
            if path.suffix.lower() in _TABLES
            and NAME_COLUMN.encode() in peek(path).replace(b"\0", b"").lower()
        ]
    found = find_files(paths, IMAGE_EXTENSIONS)
    if found.problems:
        raise InvalidInputError(next(iter(found.problems.values())))
    cells, examples, left_out = Cells(stores, found.folders), [], Counter[str]()
    sidecars = Counter(
        store.path_for(picture)
        for store in stores
        if isinstance(store, TextSidecars)
        for picture in found.files
    )
    for picture in found.files:
        filled = [cell for cell in cells.read(picture, stamp_of(picture.path)) if cell.text]
        by_hand = [cell for cell in filled if not cell.is_own]
        if reason := _unusable(by_hand or filled, edited, sidecars):
            left_out[reason] += 1
            continue
        subject = Subject(picture.path)
        triple = picture.path, wording.prompt_for(subject), (by_hand or filled)[0].text
        examples.append(Example.of(str(picture.path), triple, fill(wording.system, subject)))
    if edited and examples and not any(journal.entries for journal in cells.journals.values()):
        warnings.warn(
            f"{source} has no journal from `vischat caption`, so every caption counts as edited.",
            stacklevel=2,
        )
    return examples, left_out


def _unusable(cells: Sequence[Cell], edited: bool, sidecars: Counter[Path]) -> str:
    if not cells:
        return "without a caption"
    if edited and cells[0].is_own:
        return "not edited"
    if cells[0].is_own and cells[0].flag:
        return "flagged as cut off or looping"
    if len({cell.text for cell in cells}) > 1:
        return "with captions that differ between outputs"
    if sidecars[cells[0].path] > 1:
        return "sharing a caption file with another picture"
    return ""

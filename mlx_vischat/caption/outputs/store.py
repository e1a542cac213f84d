"""What every output can do: tell its text for a picture, and change it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mlx_vischat.atomic import (
    ChangedError,
    read_if_present,
    replace_unless_changed,
)
from mlx_vischat.caption.columns import Column
from mlx_vischat.errors import InvalidInputError, OutputError
from mlx_vischat.text.files import decode_text
from mlx_vischat.walk import FoundFile


@dataclass(frozen=True)
class Change:
    """Replace the text `old` by `new`."""

    picture: FoundFile
    column: Column
    old: str
    new: str
    flag: str


class Store(ABC):
    """One output of a run: its text sidecars, its XMP sidecars, or a table."""

    label: str
    """Tells the outputs of one folder apart in its journal."""
    columns: Sequence[Column]

    @abstractmethod
    def path_for(self, picture: FoundFile) -> Path: ...

    @abstractmethod
    def read(self, picture: FoundFile, column: Column) -> str:
        """The stored text without surrounding space; empty if there is none."""

    def read_flag(self, picture: FoundFile) -> str:
        return ""

    def lacks_flag(self, picture: FoundFile, column: Column) -> bool:
        """Whether the output has a place for this column's flag, and that is empty."""
        return False

    def label_of(self, column: Column) -> str:
        """What the journal calls the place where this column is stored."""
        return self.label

    def merges(self, column: Column) -> bool:
        """Whether writing adds to what the column holds, and never replaces it."""
        return False

    def refresh(self) -> None:  # noqa: B027
        """Let `read` see what is on the disk now."""

    def write(self, path: Path, changes: Sequence[Change]) -> None:
        """Change one file. Raises ChangedError, and writes nothing, if an `old` is not there."""
        data = read_if_present(path)
        self.refresh()
        if any(self.read(change.picture, change.column) != change.old for change in changes):
            raise ChangedError(path)
        replace_unless_changed(path, data, self._changed(data, changes))

    @abstractmethod
    def _changed(self, data: bytes, changes: Sequence[Change]) -> bytes: ...


def decode_output(data: bytes, path: Path, *, keep_line_ends: bool = False) -> str:
    try:
        return decode_text(data, str(path), keep_line_ends=keep_line_ends)
    except InvalidInputError as error:
        raise OutputError(str(error)) from None

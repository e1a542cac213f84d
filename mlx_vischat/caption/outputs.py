"""Where a run's captions go, and what becomes of those already there."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from mlx_vischat.caption.stores import Store, TextSidecars, XmpSidecars
from mlx_vischat.caption.tables import NAME_COLUMN, CsvTable, JsonlTable
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.media.decode import IMAGE_EXTENSIONS

EXISTING_CHOICES = ("skip", "overwrite", "append", "prepend")
_XMP_KEEPS_EXTENSION = {"auto": None, "full": True, "stem": False}


@dataclass(frozen=True)
class Outputs:
    """Text sidecars are written if `extension` is given, or none of `jsonl`, `csv` and `xmp`."""

    extension: str | None = None
    keep_extension: bool = False
    output_dir: str | os.PathLike[str] | None = None
    jsonl: str | os.PathLike[str] | None = None
    csv: str | os.PathLike[str] | None = None
    column: str = "text"
    xmp: bool = False
    xmp_name: str = "auto"
    html: str | os.PathLike[str] | None = None
    existing: str = "skip"
    separator: str | None = None

    def __post_init__(self) -> None:
        for option, value, choices in (
            ("--existing", self.existing, EXISTING_CHOICES),
            ("--xmp-name", self.xmp_name, tuple(_XMP_KEEPS_EXTENSION)),
        ):
            if value not in choices:
                raise InvalidInputError(f"{option} {value}: choose from {', '.join(choices)}.")
        if self.column in ("", NAME_COLUMN):
            raise InvalidInputError(f"--column '{self.column}': choose a name such as 'caption'.")
        if self.extension is not None:
            self._check_extension(self.extension)
        files = [os.path.realpath(path) for path in (self.jsonl, self.csv, self.html) if path]
        if len(set(files)) < len(files):
            raise InvalidInputError("--jsonl, --csv and --html each need a file of their own.")
        if self.output_dir and not (self.text_extension or self.xmp):
            raise InvalidInputError(
                "--output-dir places sidecars, and this run writes none. "
                "Put the folder in the --jsonl or --csv path, or add --extension .txt."
            )

    @property
    def text_extension(self) -> str | None:
        if self.extension is None:
            return None if self.jsonl or self.csv or self.xmp else ".txt"
        return "." + self.extension.removeprefix(".")

    @property
    def adds_to_existing(self) -> bool:
        return self.existing in ("append", "prepend")

    def open_stores(self) -> list[Store]:
        folder = Path(self.output_dir) if self.output_dir else None
        stores: list[Store] = []
        if self.text_extension:
            stores.append(TextSidecars(self.text_extension, folder, self.keep_extension))
        if self.xmp:
            stores.append(XmpSidecars(folder, _XMP_KEEPS_EXTENSION[self.xmp_name]))
        if self.jsonl:
            stores.append(JsonlTable(Path(self.jsonl), self.column))
        if self.csv:
            stores.append(CsvTable(Path(self.csv), self.column))
        return stores

    def combine(self, old: str, new: str) -> str:
        """What a store holds once `new` has replaced or joined `old`."""
        if not old or self.existing == "overwrite":
            return new
        first, second = (old, new) if self.existing == "append" else (new, old)
        if self.separator is not None:
            return first + self.separator + second
        return first + (", " if first[-1].isalnum() else " ") + second

    @staticmethod
    def _check_extension(extension: str) -> None:
        if not re.fullmatch(r"\.?[\w-]+(\.[\w-]+)*", extension):
            raise InvalidInputError(f"--extension '{extension}': give one such as .caption.")
        last = "." + extension.lower().rpartition(".")[2]
        if last in IMAGE_EXTENSIONS:
            raise InvalidInputError(
                f"--extension {extension} is a picture's. Use .txt or .caption."
            )
        if last == ".xmp":
            raise InvalidInputError("--extension .xmp would put plain text there. Use --xmp.")

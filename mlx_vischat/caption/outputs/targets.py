"""Where a run's captions go, and the check that no two of them want one file."""

import os
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mlx_vischat.atomic import nearest_existing
from mlx_vischat.caption.columns import NAME_COLUMN, TEXT, Column, find_title
from mlx_vischat.caption.outputs.sidecars import Sidecars, TextSidecars, XmpSidecars
from mlx_vischat.caption.outputs.store import Store
from mlx_vischat.caption.outputs.tables import CsvTable, JsonlTable
from mlx_vischat.caption.wording import Wording
from mlx_vischat.errors import InvalidInputError, OutputError
from mlx_vischat.walk import MEDIA_EXTENSIONS, FoundFile, Neighbours

EXISTING_CHOICES = ("skip", "overwrite", "append", "prepend")
_XMP_KEEPS_EXTENSION = {"auto": None, "full": True, "stem": False}
_XMP_KEYS = {"title": "title", "description": "description", "keywords": "subject"}


@dataclass(frozen=True)
class Outputs:
    """Where captions are written. The fields are named after the options of `vischat caption`.

    Text sidecars are written if `extension` is given, or none of `jsonl`, `csv` and `xmp`.
    `existing` is "skip", "overwrite", "append" or "prepend". Raises InvalidInputError for a value
    that is not offered, or for outputs that do not go together.
    """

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
        if find_title(["", NAME_COLUMN], self.column.strip()) is not None:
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
        """The extension of the text sidecars, with its dot, or None if none are written."""
        if self.extension is None:
            return None if self.jsonl or self.csv or self.xmp else ".txt"
        return "." + self.extension.removeprefix(".")

    def open_stores(self, wording: Wording, neighbours: Neighbours) -> list[Store]:
        """Return an object for each output. Raises OutputError for a table that can't be read."""
        folder = Path(self.output_dir) if self.output_dir else None
        # A catalogue is for XMP, unless another output is named.
        xmp = self.xmp or (
            wording.preset == "catalogue" and not (self.extension or self.jsonl or self.csv)
        )
        stores: list[Store] = []
        if extension := self.text_extension if self.extension or not xmp else None:
            columns = [wording.main_column]
            stores.append(TextSidecars(extension, folder, neighbours, self.keep_extension, columns))
        if xmp:
            naming = _XMP_KEEPS_EXTENSION[self.xmp_name]
            stores.append(XmpSidecars(folder, neighbours, naming, _xmp_keys(wording)))
        if self.jsonl:
            stores.append(JsonlTable(Path(self.jsonl), self.column, wording.columns))
        if self.csv:
            stores.append(CsvTable(Path(self.csv), self.column, wording.columns))
        return stores

    @staticmethod
    def _check_extension(extension: str) -> None:
        if not re.fullmatch(r"\.?[\w-]+(\.[\w-]+)*", extension):
            raise InvalidInputError(f"--extension '{extension}': give one such as .caption.")
        last = "." + extension.lower().rpartition(".")[2]
        if last in MEDIA_EXTENSIONS:
            raise InvalidInputError(
                f"--extension {extension} is a picture's. Use .txt or .caption."
            )
        if last == ".xmp":
            raise InvalidInputError("--extension .xmp would put plain text there. Use --xmp.")


def _xmp_keys(wording: Wording) -> dict[Column, str]:
    """The Dublin Core property of each column that XMP has a place for."""
    if wording.json_schema is None:
        return {TEXT: "subject" if wording.preset == "tags" else "description"}
    keys = {
        c: _XMP_KEYS[c.name] for c in wording.columns if c.name in _XMP_KEYS and c.kind != "json"
    }
    if not keys:
        raise InvalidInputError(
            "--xmp stores a schema's title, description and keywords, and this one has none of "
            "them. Use --jsonl or --csv."
        )
    return keys


_MOST_LISTED = 20


def check_collisions(
    pictures: list[FoundFile], neighbours: Neighbours, stores: list[Store], shared_files: list[Path]
) -> None:
    """`shared_files` are the outputs that hold every picture: tables and the contact sheet."""
    ignores_case = cache(_ignores_case)

    def identity(path: Path) -> str:
        real = os.path.realpath(path)
        if ignores_case(path.parent):
            return unicodedata.normalize("NFC", real).casefold()
        return real

    originals = {identity(picture.path) for picture in pictures}
    # Pictures outside this run may claim the same sidecar.
    beside = {identity(other.path): other for p in pictures for other in neighbours.pictures(p)}
    outsiders = [other for key, other in beside.items() if key not in originals]
    wanted: dict[str, list[str]] = defaultdict(list)
    clashes: dict[str, Path] = {}
    remedies = set()

    def claim(path: Path, claimant: str, remedy: str) -> None:
        key = identity(path)
        if key in originals or Path(key).suffix.lower() in MEDIA_EXTENSIONS:
            raise OutputError(f"{path}: this output would replace a picture. Name another file.")
        wanted[key].append(claimant)
        if len(wanted[key]) > 1:
            clashes[key] = path
            remedies.add(remedy)

    for path in shared_files:
        claim(path, "the run's summary file", "name another file")
    for store in stores:
        if isinstance(store, Sidecars):
            option = "--xmp-name full" if isinstance(store, XmpSidecars) else "--keep-extension"
            remedy = f"add {option} (a.jpg{store.label})"
            for picture in pictures:
                claim(store.path_for(picture), str(picture.path), remedy)
            for other in outsiders:
                if identity(store.path_for(other)) in wanted:
                    claim(store.path_for(other), str(other.path), remedy)
    if clashes:
        lines = [f"  {' and '.join(wanted[key])} want {path}" for key, path in clashes.items()]
        if len(lines) > _MOST_LISTED:
            lines[_MOST_LISTED:] = [f"  and {len(lines) - _MOST_LISTED:,} more"]
        way_out = f"Rename them, or {' and '.join(sorted(remedies))}."
        raise OutputError("\n".join(["Captions would collide, so none was made:", *lines, way_out]))


def _ignores_case(folder: Path) -> bool:
    """Whether a.txt and A.txt are one file there, as on a Mac. Nothing is written to find out."""
    folder = nearest_existing(folder.absolute())
    try:
        inside = next((p for p in folder.iterdir() if p.name != p.name.swapcase()), folder)
        return os.path.samestat(inside.lstat(), inside.with_name(inside.name.swapcase()).lstat())
    except (OSError, ValueError):
        return False

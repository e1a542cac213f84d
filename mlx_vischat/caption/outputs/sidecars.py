"""The outputs that keep one file for each picture: text and XMP."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from mlx_vischat.atomic import read_if_present
from mlx_vischat.caption.columns import Column, split_tags, without_tags
from mlx_vischat.caption.embedded import embedded_properties
from mlx_vischat.caption.outputs import xmp
from mlx_vischat.caption.outputs.store import Change, Store, decode_output
from mlx_vischat.errors import OutputError
from mlx_vischat.media.files import VIDEO_EXTENSIONS
from mlx_vischat.walk import MEDIA_EXTENSIONS, FoundFile, Neighbours, is_picture_name


@dataclass(eq=False)
class Sidecars(Store):
    """Files named after their pictures, with the extension `label`."""

    label: str
    output_dir: Path | None
    neighbours: Neighbours
    keep_extension: bool | None
    columns: Sequence[Column]

    def _named(self, picture: FoundFile, extension: str, keep_extension: bool) -> Path:
        # In a Live Photo, IMG_1.HEIC gets IMG_1.txt and IMG_1.MOV gets IMG_1.MOV.txt.
        if picture.path.suffix.lower() in MEDIA_EXTENSIONS and not is_picture_name(picture.path):
            keep_extension |= bool(self.neighbours.pictures(picture))
        place = self.output_dir / picture.relative if self.output_dir else picture.path
        return place.with_name((place.name if keep_extension else place.stem) + extension)


class TextSidecars(Sidecars):
    def path_for(self, picture: FoundFile) -> Path:
        return self._named(picture, self.label, bool(self.keep_extension))

    def read(self, picture: FoundFile, column: Column) -> str:
        path = self.path_for(picture)
        return decode_output(read_if_present(path), path).strip()

    def _changed(self, data: bytes, changes: Sequence[Change]) -> bytes:
        return f"{changes[0].new}\n".encode()


class XmpSidecars(Sidecars):
    """XMP sidecars. A property that a sidecar lacks is read from the picture, as Lightroom does.

    `keys` gives each column's Dublin Core property. With `keep_extension` None, a sidecar that
    exists under either name is the one used, unless it is another file's.
    """

    def __init__(
        self,
        output_dir: Path | None,
        neighbours: Neighbours,
        keep_extension: bool | None,
        keys: Mapping[Column, str],
    ) -> None:
        super().__init__(".xmp", output_dir, neighbours, keep_extension, list(keys))
        self._keys, self._embedded = keys, lru_cache(1)(embedded_properties)

    def label_of(self, column: Column) -> str:
        return f".xmp:{self._keys[column]}"

    def merges(self, column: Column) -> bool:
        return self._keys[column] == "subject"

    def refresh(self) -> None:
        self._embedded.cache_clear()

    def path_for(self, picture: FoundFile) -> Path:
        if self.keep_extension is not None:
            return self._existing_or_new(picture, self.keep_extension)
        full, short = (self._existing_or_new(picture, keep) for keep in (True, False))
        if os.path.exists(full) or not os.path.exists(short):  # noqa: PTH110
            return full
        try:
            return full if self._other_owner(picture, short) else short
        except OutputError:  # `read` reports it, as this picture's failure.
            return short

    def read(self, picture: FoundFile, column: Column) -> str:
        path = self.path_for(picture)
        if owner := self._other_owner(picture, path):
            raise OutputError(
                f"{path}: it may describe {owner}, so it is left as it is. "
                f"Use --xmp-name full to give {picture.path.name} a sidecar of its own."
            )
        values = self._values(read_if_present(path), picture, column, str(path))
        return ", ".join(values if self.merges(column) else values[:1]).strip()

    def _changed(self, data: bytes, changes: Sequence[Change]) -> bytes:
        picture = changes[0].picture
        path = self.path_for(picture)
        if not data and path.stem != picture.path.name:
            data = xmp.empty_sidecar_for(picture.path.suffix.removeprefix("."))
        for change in changes:
            if self.merges(change.column):
                new = split_tags(without_tags(change.new, change.old))
                data = xmp.with_keywords(data, new, str(path), self._embedded(picture.path))
            else:
                data = xmp.with_text(data, self._keys[change.column], change.new, str(path))
        return data

    def _values(self, data: bytes, picture: FoundFile, column: Column, name: str) -> list[str]:
        values = xmp.read_property(data, self._keys[column], name)
        return values if "".join(values) else self._embedded(picture.path)[self._keys[column]]

    def _existing_or_new(self, picture: FoundFile, keep_extension: bool) -> Path:
        paths = [self._named(picture, ending, keep_extension) for ending in (".xmp", ".XMP")]
        return next(filter(os.path.exists, paths), paths[0])

    def _other_owner(self, picture: FoundFile, path: Path) -> str:
        """The name of another file that this a.xmp may describe, such as a.dng. May be empty."""
        if path.stem == picture.path.name or not (data := read_if_present(path)):
            return ""
        extension, mime = xmp.read_owner(data, str(path))
        own = picture.path.suffix.lower()
        others = [other.path for other in self.neighbours.of(picture)]
        if extension:
            others = [other for other in others if other.suffix.lower() == f".{extension}"]
        else:
            others = [other for other in others if not is_picture_name(other)]
        if mime.startswith("image/"):
            others = [other for other in others if other.suffix.lower() not in VIDEO_EXTENSIONS]
        if mime.startswith("video/") and is_picture_name(picture.path) and not others:
            return "a clip"
        return others[0].name if others and own != f".{extension}" else ""

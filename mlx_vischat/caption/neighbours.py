"""Media files that share a file's folder and stem, whether or not the run names them."""

import os
import unicodedata
from collections import defaultdict
from contextlib import suppress
from pathlib import Path, PurePath

from mlx_vischat.caption.walk import FoundFile
from mlx_vischat.media.decode import IMAGE_EXTENSIONS
from mlx_vischat.media.signatures import PDF_EXTENSIONS, VIDEO_EXTENSIONS

# Pictures that can't be decoded here, most of them cameras' raw files.
_UNREAD_EXTENSIONS = frozenset(
    {".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2", ".raf", ".orf", ".rw2"}
    | {".pef", ".srw", ".x3f", ".3fr", ".iiq", ".rwl", ".raw", ".jxl", ".exr", ".svg"}
)
MEDIA_EXTENSIONS = IMAGE_EXTENSIONS | VIDEO_EXTENSIONS | PDF_EXTENSIONS | _UNREAD_EXTENSIONS


def is_picture_name(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_EXTENSIONS


class Neighbours:
    """Finds the files of one stem. It lists each folder once."""

    def __init__(self) -> None:
        self._folders: dict[Path, dict[str, list[str]]] = {}

    def of(self, file: FoundFile) -> list[FoundFile]:
        """The stems may differ in letter case, which some disks ignore."""
        folder = file.path.parent
        if folder not in self._folders:
            self._folders[folder] = _media_by_stem(folder)
        return [
            FoundFile(folder / name, str(PurePath(file.relative).with_name(name)))
            for name in self._folders[folder].get(_stem(file.path), ())
            if name != file.path.name and os.path.isfile(folder / name)  # noqa: PTH113
        ]

    def pictures(self, file: FoundFile) -> list[FoundFile]:
        return [other for other in self.of(file) if is_picture_name(other.path)]


def _media_by_stem(folder: Path) -> dict[str, list[str]]:
    names = defaultdict(list)
    with suppress(OSError):  # a folder may give its files and yet not be listed
        for path in sorted(folder.iterdir()):
            if path.suffix.lower() in MEDIA_EXTENSIONS:
                names[_stem(path)].append(path.name)
    return names


def _stem(path: Path) -> str:
    return unicodedata.normalize("NFC", path.stem).casefold()

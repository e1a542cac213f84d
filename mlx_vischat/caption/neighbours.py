"""Pictures that share a file's folder and stem, whether or not the run names them."""

import os
import unicodedata
from collections import defaultdict
from contextlib import suppress
from pathlib import Path, PurePath

from mlx_vischat.caption.walk import FoundFile
from mlx_vischat.media.decode import IMAGE_EXTENSIONS


class Neighbours:
    """Lists each folder once."""

    def __init__(self) -> None:
        self._folders: dict[Path, dict[str, list[str]]] = {}

    def of(self, file: FoundFile) -> list[FoundFile]:
        """The stems may differ in letter case, which some disks ignore."""
        folder = file.path.parent
        if folder not in self._folders:
            self._folders[folder] = _pictures_by_stem(folder)
        return [
            FoundFile(folder / name, str(PurePath(file.relative).with_name(name)))
            for name in self._folders[folder].get(_stem(file.path), ())
            if name != file.path.name and os.path.isfile(folder / name)  # noqa: PTH113
        ]


def _pictures_by_stem(folder: Path) -> dict[str, list[str]]:
    names = defaultdict(list)
    with suppress(OSError):  # a folder may give its files and yet not be listed
        for path in sorted(folder.iterdir()):
            if path.suffix.lower() in IMAGE_EXTENSIONS:
                names[_stem(path)].append(path.name)
    return names


def _stem(path: Path) -> str:
    return unicodedata.normalize("NFC", path.stem).casefold()

"""Refuse a run in which two things want one file, or an output is a picture."""

import os
import unicodedata
from collections import defaultdict
from functools import cache
from pathlib import Path

from mlx_vischat.caption.outputs.locking import nearest_existing
from mlx_vischat.caption.outputs.sidecars import Sidecars, XmpSidecars
from mlx_vischat.caption.outputs.store import Store
from mlx_vischat.caption.walk import MEDIA_EXTENSIONS, FoundFile, Neighbours
from mlx_vischat.errors import OutputError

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

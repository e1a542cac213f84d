"""Tell the pictures, clips and documents among the files that a run was given."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from mlx_vischat.caption.settings import RunSettings
from mlx_vischat.caption.walk import (
    MEDIA_EXTENSIONS,
    PLACEHOLDER,
    Found,
    FoundFile,
    Neighbours,
    find_files,
)
from mlx_vischat.errors import ImageError, InvalidInputError
from mlx_vischat.media.files import PDF_EXTENSIONS, VIDEO_EXTENSIONS
from mlx_vischat.media.image.decode import load_image_rgb
from mlx_vischat.media.image.formats import IMAGE_EXTENSIONS
from mlx_vischat.media.open import media_kind

# `photos/*` and `find` also list what earlier runs wrote.
_OUTPUT_ENDINGS = (".txt", ".caption", ".xmp", ".jsonl", ".csv", ".html", ".fragment")
_NO_MEDIA = ("", ".json", ".aae", ".db", ".ini", ".md", ".tags")


def find_pictures(
    paths: Sequence[str | os.PathLike[str]],
    listed: Sequence[Path],
    settings: RunSettings,
    neighbours: Neighbours,
) -> Found:
    """A named file that can't be captioned is a problem. A listed one is only left out."""
    extensions = IMAGE_EXTENSIONS | settings.extensions
    found = find_files(paths, extensions, listed=listed, root=settings.root)
    endings = (*_OUTPUT_ENDINGS, (settings.outputs.text_extension or ".txt").lower())
    named = set(map(Path, paths))
    for ending in (*endings, *_NO_MEDIA):
        del found.passed_over[ending]

    def is_taken(file: FoundFile) -> bool:
        path, extension = file.path, file.path.suffix.lower()
        if extension in extensions:
            return True
        if path.name.lower().endswith(endings):
            return False
        if path not in named and extension in MEDIA_EXTENSIONS:
            found.passed_over[extension] += 1
            return False
        # A backup beside its JPEG may well decode, and would claim the same caption.
        if path not in named and (others := neighbours.pictures(file)):
            found.left_out[path] = f"it accompanies {others[0].path.name}"
            return False
        try:
            if path not in named or media_kind(path) == "picture":
                load_image_rgb(path)
        except ImageError as error:
            if path in named:
                found.problems[path] = str(error)
            else:
                found.left_out[path] = "not readable as a picture"
            return False
        return True

    found.files = list(filter(is_taken, found.files))
    if not found.files and not found.problems:
        given = [*paths, *listed]
        where = os.fspath(given[0]) if len(given) == 1 else f"the {len(given)} paths given"
        hint = "a list of paths goes to --from-file"
        if found.passed_over:
            hint = f"left out were {counted_by_type(found.passed_over)}"
        elif listed:
            hint = "those in a hidden folder or a package need that folder as --root"
        elif found.left_out:
            hint = f"a package such as {next(iter(found.left_out))} is searched only if named"
        raise InvalidInputError(
            f"No pictures in {where}. Name pictures or folders that hold some; {hint}."
        )
    return found


def counted_by_type(extensions: Counter[str]) -> str:
    """Such as "2 clips (add --include video), 1 .jxl file (not a readable type)"."""
    counts: Counter[tuple[str, str]] = Counter()
    for extension, count in extensions.most_common():
        if extension in VIDEO_EXTENSIONS:
            counts["clip", "add --include video"] += count
        elif extension in PDF_EXTENSIONS:
            counts["PDF", "add --include pdf"] += count
        elif extension == PLACEHOLDER:
            counts["iCloud placeholder", "choose Download Now in the Finder"] += count
        else:
            counts[f"{extension} file", "not a readable type"] += count
    return ", ".join(f"{n:,} {noun}{'s' * (n > 1)} ({why})" for (noun, why), n in counts.items())

"""Tell the pictures among the files that a run was given."""

import os
from collections.abc import Sequence
from pathlib import Path

from mlx_vischat.caption.job import Job
from mlx_vischat.caption.neighbours import Neighbours
from mlx_vischat.caption.walk import Found, FoundFile, find_files
from mlx_vischat.errors import ImageError, InvalidInputError
from mlx_vischat.media.decode import IMAGE_EXTENSIONS, load_image_rgb

# `photos/*` and `find` also list what earlier runs wrote.
_OUTPUT_ENDINGS = (".txt", ".caption", ".xmp", ".jsonl", ".csv", ".html", ".fragment")


def find_pictures(
    paths: Sequence[str | os.PathLike[str]],
    listed: Sequence[Path],
    job: Job,
    neighbours: Neighbours,
) -> Found:
    """A named file that is no picture is a problem. A listed one is only left out."""
    found = find_files(paths, IMAGE_EXTENSIONS, listed=listed, root=job.root)
    endings = (*_OUTPUT_ENDINGS, (job.outputs.text_extension or ".txt").lower())
    named = set(map(Path, paths))

    def is_picture(file: FoundFile) -> bool:
        path = file.path
        if path.suffix.lower() in IMAGE_EXTENSIONS:
            return True
        if path.name.lower().endswith(endings):
            return False
        # A raw file or a backup beside its JPEG may well decode, and would claim the same caption.
        if path not in named and (others := neighbours.of(file)):
            found.left_out[path] = f"it accompanies {others[0].path.name}"
            return False
        try:
            load_image_rgb(path)
        except ImageError as error:
            if path in named:
                found.problems[path] = str(error)
            else:
                found.left_out[path] = "not readable as a picture"
            return False
        return True

    found.files = list(filter(is_picture, found.files))
    if not found.files and not found.problems:
        given = [*paths, *listed]
        where = os.fspath(given[0]) if len(given) == 1 else f"the {len(given)} paths given"
        hint = "a list of paths goes to --from-file"
        if listed:
            hint = "those in a hidden folder or a package need that folder as --root"
        elif found.left_out:
            hint = f"a package such as {next(iter(found.left_out))} is searched only if named"
        raise InvalidInputError(
            f"No pictures in {where}. Name pictures or folders that hold some; {hint}."
        )
    return found

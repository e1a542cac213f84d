"""`vischat locate`: labelled boxes around things in a picture."""

from __future__ import annotations

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from PIL import Image

from mlx_vischat.api.locating import MAX_BOX_TOKENS, draw_boxes
from mlx_vischat.atomic import check_writable, replacing, writing
from mlx_vischat.cli import options
from mlx_vischat.cli.output import note, printable
from mlx_vischat.media.image.decode import load_image_rgb

_FORMATS = (".png", ".jpg", ".jpeg", ".webp")


def locate(
    picture: Annotated[str, typer.Argument(help="A picture; - is standard input.")],
    what: Annotated[str, typer.Argument(help='What to find, such as "bicycles".')],
    *,
    draw: Annotated[
        Path | None, typer.Option(metavar="OUT.png", help="Save the picture with the boxes.")
    ] = None,
    model: options.ModelFlags,
    max_tokens: Annotated[
        int, typer.Option(min=1, help="The longest reply. A box takes about 30 tokens.")
    ] = MAX_BOX_TOKENS,
    sampling: options.SamplingFlags,
    as_json: options.JsonOption = False,
) -> None:
    """Find things in a picture, and print left, top, right, bottom and label for each."""
    image = load_image_rgb(options.named_source(picture))
    if draw:
        _check_output(draw, picture)
    pair = model.load()
    found = pair.locate(image, what, sampling.params(pair.model, max_tokens))
    if as_json:
        boxes = list(map(asdict, found))
        print(json.dumps({"width": image.width, "height": image.height, "boxes": boxes}))
    else:
        for one in found:
            print(*one.box, printable(" ".join(one.label.split())), sep="\t")
    if not found:
        note("Nothing was found.")
    if draw:
        with writing(draw):
            draw.parent.mkdir(parents=True, exist_ok=True)
            with replacing(draw) as file:
                kind = Image.registered_extensions()[draw.suffix.lower()]
                draw_boxes(image, found).save(file, kind)


def _check_output(path: Path, picture: str) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise typer.BadParameter(f"--draw must end in one of {', '.join(_FORMATS)}.")
    if path.exists() and picture != "-" and os.path.samefile(path, picture):  # noqa: PTH121
        raise typer.BadParameter("--draw names the picture itself. Give another file.")
    check_writable(path)

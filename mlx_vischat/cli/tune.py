"""`vischat tune`: train an adapter on captions or conversations."""

from __future__ import annotations

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Exit, Option

from mlx_vischat.caption.outputs.targets import Outputs
from mlx_vischat.caption.wording import Wording
from mlx_vischat.cli import options
from mlx_vischat.cli.output import note, printable
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.tuning import examples, run


def tune(
    source: Annotated[
        Path,
        Argument(
            metavar="FOLDER",
            help="Captioned pictures, their CSV or JSONL, or a JSONL of conversations.",
        ),
    ],
    output: Annotated[Path, Option("--output", "-o", help="The adapter to write.")],
    edited: Annotated[
        bool, Option("--edited", help="Only captions that a person wrote or changed.")
    ] = False,
    preset: Annotated[
        Literal["short", "detailed", "alt", "tags", "transcription"],
        Option(help="The question that the captions answer, as for caption."),
    ] = "short",
    prompt: Annotated[str | None, Option(help="Your own question, as for caption.")] = None,
    system: options.SystemOption = "",
    extension: Annotated[str | None, Option(help="Of the captions' text files.")] = None,
    keep_extension: Annotated[bool, Option("--keep-extension", help="Read a.jpg.txt.")] = False,
    output_dir: Annotated[Path | None, Option(help="Where the sidecars are mirrored.")] = None,
    xmp: Annotated[bool, Option("--xmp", help="Read XMP sidecars.")] = False,
    column: Annotated[str, Option(help="The caption's column in JSONL and CSV.")] = "text",
    epochs: Annotated[
        int | None, Option(min=1, help="Passes over the examples.", show_default="2, or 60 steps")
    ] = None,
    rank: Annotated[int, Option(min=1, help="Of each LoRA.")] = run.DEFAULT_RANK,
    layers: Annotated[int, Option(min=1, help="Adapt the last N layers.")] = run.DEFAULT_LAYERS,
    learning_rate: Annotated[float, Option(help="At its peak.")] = run.DEFAULT_LEARNING_RATE,
    seed: Annotated[int, Option(min=0, help="For the first weights and the order.")] = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing adapter.")] = False,
    *,
    model: options.ModelFlags,
    max_tokens: options.UnusedCount = None,
    temperature: options.UnusedNumber = None,
    as_json: options.JsonOption = False,
) -> None:
    """Train a LoRA adapter on captions or conversations."""
    try:
        settings = run.Settings(epochs, rank, layers, learning_rate, seed)
        wording = Wording(preset, prompt, system)
        outputs = Outputs(extension, keep_extension, output_dir, column=column, xmp=xmp)
    except InvalidInputError as error:
        raise BadParameter(str(error)) from None
    if wording.uses_caption:
        raise BadParameter("{caption} would put each answer in its own question. Leave it out.")
    if model.adapters():
        raise BadParameter("Training starts from the model alone. Leave out --lora.")
    target = run.Output(output, overwrite)
    recorded: Wording | None = wording
    if examples.holds_conversations(source):
        if edited or prompt or preset != "short":
            raise BadParameter("--edited, --preset and --prompt are for captions. Leave them out.")
        found, recorded = examples.read_conversations(source, system), None
    else:
        found, left_out = examples.read_captions(source, wording, outputs, edited)
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in left_out.items())
        note(f"Pictures to learn from: {len(found):,}." + f" Left out: {reasons}." * bool(reasons))
    examples.require_enough(found)
    try:
        result = run.train(model.load(), found, target, settings, recorded)
    except KeyboardInterrupt:
        kept = f"{output} is the best adapter so far. " * target.state.exists()
        note(f"Stopped. {kept}Run the same command to go on.")
        raise Exit(130) from None
    print(json.dumps(asdict(result), default=str) if as_json else printable(str(result)))
    note(f"To use it, add --lora {shlex.quote(str(output))} to a command with the same model.")

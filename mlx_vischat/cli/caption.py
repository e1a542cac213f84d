"""`vischat caption`: caption files and folders, unattended."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from mlx_vischat.caption.generate import Described, describe
from mlx_vischat.caption.outputs.targets import Outputs
from mlx_vischat.caption.plan import RunPlan
from mlx_vischat.caption.run import run_plan
from mlx_vischat.caption.settings import RunSettings
from mlx_vischat.caption.wording import Subject, Wording, read_prompt_file, trained_wording
from mlx_vischat.cli import options
from mlx_vischat.cli.caption_report import Report, print_left_out, print_plan
from mlx_vischat.engine.engine import DEFAULT_SLOTS
from mlx_vischat.engine.media_encoder import DEFAULT_WORKERS
from mlx_vischat.errors import InvalidInputError, ModelNotFoundError
from mlx_vischat.hub.resolve import ModelFiles, resolve_pair
from mlx_vischat.media.files import included_extensions
from mlx_vischat.walk import Shard, parse_path_list
from mlx_vischat.weights.adapter import adapters_key, read_adapters
from mlx_vischat.weights.gguf_file import GGUFFile


class NamedModel:
    def __init__(self, model: str | None, mmproj: str | None) -> None:
        self._names = model, mmproj

    @cached_property
    def paths(self) -> ModelFiles:
        return resolve_pair(*self._names)

    def files(self) -> list[GGUFFile]:
        return [GGUFFile(path) for path in (self.paths.decoder, self.paths.mmproj) if path]

    def files_on_disk(self) -> list[GGUFFile]:
        """For a dry run: nothing is downloaded, and a model that is not here has no files."""
        from huggingface_hub import constants  # slow to import

        was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
        try:
            return self.files()
        except ModelNotFoundError:
            return []
        finally:
            constants.HF_HUB_OFFLINE = was_offline


def _help(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, **more)


def caption(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="PATH...",
            help="Pictures and folders. With - or none, a list is read from standard input.",
            readable=False,
        ),
    ] = None,
    *,
    from_file: Annotated[
        Path | None, typer.Option(help="A list of paths, one a line.", exists=True, dir_okay=False)
    ] = None,
    null: Annotated[
        bool, typer.Option("--null", "-0", help="The list is from find -print0.")
    ] = False,
    root: Annotated[
        Path | None,
        typer.Option(
            help="The folder that --output-dir mirrors and --shard splits.",
            show_default="the folder named; for a list, the working directory",
            exists=True,
            file_okay=False,
        ),
    ] = None,
    preset: Annotated[
        Literal["short", "detailed", "alt", "tags", "transcription", "catalogue"] | None,
        _help("What to write.", show_default="short, or the prompt that --lora was trained with"),
    ] = None,
    prompt: Annotated[
        str | None,
        _help("Your own prompt. {name}, {folder}, {caption} and {date} are filled in."),
    ] = None,
    prompt_file: Annotated[Path | None, _help("Read the prompt from a file.")] = None,
    schema: Annotated[
        Path | None, _help("A JSON Schema, whose properties become columns.", metavar="FILE")
    ] = None,
    opening: Annotated[str, _help("First words, which the model continues.")] = "",
    prefix: Annotated[str, _help("Put before each caption, such as a trigger word.")] = "",
    suffix: Annotated[str, _help("Put after each caption.")] = "",
    system: options.SystemOption = "",
    extension: Annotated[
        str | None, _help("Of text files. Given, they are written beside any other output.")
    ] = None,
    keep_extension: Annotated[bool, _help("Write a.jpg.txt.", "--keep-extension")] = False,
    output_dir: Annotated[Path | None, _help("Mirror the tree of sidecars here.")] = None,
    jsonl: Annotated[
        Path | None, _help("A JSONL file. As FOLDER/metadata.jsonl it makes an imagefolder.")
    ] = None,
    csv: Annotated[Path | None, _help("A CSV file.")] = None,
    column: Annotated[str, _help("The caption's column in JSONL and CSV.")] = "text",
    xmp: Annotated[bool, _help("Write to XMP sidecars, for photo libraries.", "--xmp")] = False,
    xmp_name: Annotated[
        Literal["auto", "full", "stem"],
        _help("full is a.jpg.xmp and stem a.xmp; auto is the one that exists, or full."),
    ] = "auto",
    html: Annotated[Path | None, _help("Also write a contact sheet for review.")] = None,
    existing: Annotated[
        Literal["skip", "overwrite", "append", "prepend"], _help("If a caption exists.")
    ] = "skip",
    separator: Annotated[
        str | None, _help(r"Between an old and an added caption; \n is a new line.")
    ] = None,
    dry_run: Annotated[bool, _help("Show the plan; load no model.", "--dry-run")] = False,
    shard: Annotated[str, _help("Do part I of N.", metavar="I/N")] = "1/1",
    restart: Annotated[
        bool, _help("Overwrite or append again where this command already has.", "--restart")
    ] = False,
    redo: Annotated[
        Literal["flagged"] | None, _help("Do only the truncated and looping captions again.")
    ] = None,
    no_model: Annotated[
        bool, _help("Only add --prefix and --suffix to the captions that exist.", "--no-model")
    ] = False,
    include: options.IncludeOption = "",
    media: options.MediaFlags,
    batch_size: Annotated[int, _help("Captions written at once.", min=1)] = DEFAULT_SLOTS,
    workers: Annotated[int, _help("Threads that read pictures.", min=1)] = DEFAULT_WORKERS,
    model: options.ModelFlags,
    max_tokens: Annotated[
        int | None,
        _help("The longest caption, in tokens.", min=1, show_default="the preset's"),
    ] = None,
    sampling: options.SamplingFlags,
    as_json: options.JsonOption = False,
) -> None:
    """Caption pictures and folders. By default name.txt is written beside each picture."""
    if prompt_file is not None:
        if prompt is not None:
            raise typer.BadParameter("Give --prompt or --prompt-file, not both.")
        prompt = read_prompt_file(prompt_file)
    columns = None if schema is None else options.read_schema(schema)
    source, adapters = NamedModel(model.model, model.mmproj), read_adapters(model.adapters())
    asked = trained_wording(() if preset or prompt is not None or schema else adapters)
    prompt, system = asked.prompt or prompt, system or asked.system
    try:
        settings = RunSettings(
            model_files=None if no_model else source.files_on_disk if dry_run else source.files,
            adapter_key=adapters_key(adapters),
            wording=Wording(
                preset or asked.preset, prompt, system, opening, prefix, suffix, columns
            ),
            outputs=Outputs(
                extension=extension,
                keep_extension=keep_extension,
                output_dir=output_dir,
                jsonl=jsonl,
                csv=csv,
                column=column,
                xmp=xmp or xmp_name != "auto",
                xmp_name=xmp_name,
                html=html,
                existing=existing,
                separator=separator and separator.replace("\\n", "\n"),
            ),
            params=sampling.params(max_tokens=max_tokens),
            shard=Shard.parse(shard),
            root=root,
            restart=restart,
            redo=redo,
            extensions=included_extensions(include),
            media=media,
            batch_size=batch_size,
            workers=workers,
        )
    except InvalidInputError as error:
        raise typer.BadParameter(str(error)) from None
    named = [path for path in paths or () if str(path) != "-"]
    listed = _listed_paths(paths or [], from_file, null)
    if not (named or listed):
        raise typer.BadParameter("Name pictures or folders, or give a list that holds some.")
    plan = RunPlan(named, settings, listed)
    print_left_out(plan)
    if dry_run:
        print_plan(plan, as_json)
        raise typer.Exit(1 if plan.problems else 0)
    report = Report(plan, as_json)

    def load_and_describe(subjects: Iterable[Subject]) -> Generator[Described, None, None]:
        pair = model.load()
        params = sampling.params(pair.model, max_tokens)
        report.start_progress()
        return describe(pair, replace(settings, params=params), subjects)

    raise typer.Exit(report.follow(run_plan(plan, load_and_describe)))


def _listed_paths(paths: list[Path], from_file: Path | None, null: bool) -> list[Path]:
    listed = []
    if from_file is not None:
        listed += parse_path_list(from_file.read_bytes(), str(from_file), null_separated=null)
    if "-" in map(str, paths) or not (paths or from_file or sys.stdin.isatty()):
        listed += parse_path_list(sys.stdin.buffer.read(), "Standard input", null_separated=null)
    return listed

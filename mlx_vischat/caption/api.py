"""Captioning from Python: `caption_pictures` for folders, and `Captioner` for batches of rows."""

import os
from collections.abc import Generator, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mlx_vischat.api.loading import load
from mlx_vischat.api.pair import Pair
from mlx_vischat.caption.generate import Described, describe
from mlx_vischat.caption.outputs.targets import Outputs
from mlx_vischat.caption.plan import RunPlan
from mlx_vischat.caption.run import CaptionResult, run_plan
from mlx_vischat.caption.settings import RunSettings
from mlx_vischat.caption.wording import Subject, Wording, trained_wording
from mlx_vischat.engine.engine import DEFAULT_SLOTS
from mlx_vischat.engine.media_encoder import DEFAULT_WORKERS
from mlx_vischat.engine.params import SamplingParams
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.media.files import included_extensions
from mlx_vischat.media.open import MediaOptions
from mlx_vischat.walk import Shard
from mlx_vischat.weights.adapter import read_adapters


def caption_pictures(
    pair: Pair | None,
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    wording: Wording | None = None,
    outputs: Outputs | None = None,
    params: SamplingParams | None = None,
    shard: str = "1/1",
    root: str | os.PathLike[str] | None = None,
    restart: bool = False,
    redo: str | None = None,
    include: str | Iterable[str] = (),
    fps: float | None = None,
    max_frames: int | None = None,
    pages: str | None = None,
    start: float | None = None,
    end: float | None = None,
    no_sound: bool = False,
    batch_size: int = DEFAULT_SLOTS,
    workers: int = DEFAULT_WORKERS,
) -> Generator[CaptionResult, None, None]:
    """Caption files and folders, by default into name.txt beside each picture.

    The arguments are named after the options of `vischat caption`. With None for `pair`, existing
    captions get the wording's prefix and suffix, and no new ones are made.

    Yields a CaptionResult for each picture, also one that fails, and works as it is iterated.
    Leaving the loop stops the run, and the same call resumes it. Raises InvalidInputError or
    OutputError at once for wrong arguments, collisions and unusable outputs.
    """
    files = (pair.model.file, pair.require_media_embedder().file) if pair else ()
    settings = RunSettings(
        model_files=(lambda: files) if pair else None,
        adapter_key=pair.model.adapter_key if pair else "",
        wording=wording or trained_wording(pair.model.adapters if pair else ()),
        outputs=outputs or Outputs(),
        params=params or SamplingParams(),
        shard=Shard.parse(shard),
        root=root,
        restart=restart,
        redo=redo,
        extensions=included_extensions(include),
        media=MediaOptions(fps, max_frames, pages, start, end, no_sound),
        batch_size=batch_size,
        workers=workers,
    )

    def ask(subjects: Iterable[Subject]) -> Generator[Described, None, None]:
        assert pair is not None  # Without one, no picture waits for a caption.
        return describe(pair, settings, subjects)

    return run_plan(
        RunPlan([paths] if isinstance(paths, str | os.PathLike) else paths, settings), ask
    )


# Ray unpickles a task's function anew for each task, and the worker should load only once.
_loaded: dict[str, Pair] = {}


class Captioner:
    """A function from a batch of rows to that batch with captions. It writes no file.

    `model` and `load_options` are what `load` takes. The model is loaded on the first call, so a
    Captioner is cheap to pickle and send to workers. `column` holds the pictures: paths, bytes,
    PIL images, arrays, or {"bytes": ..., "path": ...}. Clips and documents are paths or bytes.
    `{caption}` in the wording is the row's "text".
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        wording: Wording | None = None,
        column: str = "image",
        params: SamplingParams | None = None,
        batch_size: int = DEFAULT_SLOTS,
        fps: float | None = None,
        max_frames: int | None = None,
        pages: str | None = None,
        start: float | None = None,
        end: float | None = None,
        no_sound: bool = False,
        **load_options: Any,
    ) -> None:
        if not isinstance(model, str | os.PathLike | None):
            raise InvalidInputError(
                f"model is a {type(model).__name__}. Give its name or path, so that each worker "
                "can load it."
            )
        self._model, self._load_options, self._column = model, load_options, column
        self._settings = RunSettings(
            wording=wording or trained_wording(read_adapters(load_options.get("lora"))),
            params=params or SamplingParams(),
            media=MediaOptions(fps, max_frames, pages, start, end, no_sound),
            batch_size=batch_size,
        )
        for name in {one.name for one in self._settings.wording.columns} & {column, "error"}:
            raise InvalidInputError(
                f"The schema's property '{name}' would share a column of the batch. Rename it."
            )

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Return the batch with "text", "text_flag" and "error", and a schema's columns.

        A picture that fails has its cause in "error" and an empty "text". Raises InvalidInputError
        if the batch lacks the column, and what `load` raises.
        """
        pictures = batch[self._column] if self._column in batch else None  # noqa: SIM401
        if (
            pictures is None
            or isinstance(pictures, str | bytes | Mapping)
            or not hasattr(pictures, "__len__")
        ):
            raise InvalidInputError(
                f"The batch has no list of pictures in '{self._column}'; its columns are "
                f"{list(batch)}. Set column=, and with datasets.map pass batched=True."
            )
        captions = batch["text"] if "text" in batch else [""] * len(pictures)
        subjects = [_subject(*row) for row in zip(pictures, captions, strict=True)]
        done = {}
        if subjects:
            done = {one.subject: one for one in describe(self._pair(), self._settings, subjects)}
        return {**batch, **self._new_columns([done[subject] for subject in subjects])}

    def _pair(self) -> Pair:
        key = repr((self._model, self._load_options))
        if key not in _loaded:
            _loaded.clear()
            _loaded[key] = load(self._model, **self._load_options)
        return _loaded[key]

    def _new_columns(self, results: list[Described]) -> dict[str, list[Any]]:
        wording, captions = self._settings.wording, [result.caption for result in results]
        return {
            "text": [c.texts[wording.main_column] if c else "" for c in captions],
            "text_flag": [c.flag if c else "" for c in captions],
            **{
                column.name: [column.to_json(c.texts[column] if c else "") for c in captions]
                for column in wording.columns
                if column.name
            },
            "error": [result.error for result in results],
        }


def _subject(picture: Any, caption: object) -> Subject:
    name = getattr(picture, "filename", "")
    if isinstance(picture, Mapping):  # datasets' Image feature, when it is not decoded
        name, picture = picture.get("path"), picture.get("bytes") or picture.get("path")
    if isinstance(picture, np.generic):
        picture = picture.item()
    if isinstance(picture, str | os.PathLike):
        name = picture
    source = b"" if picture is None else picture
    return Subject(Path(name or ""), caption if isinstance(caption, str) else "", source)

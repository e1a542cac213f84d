"""`vc.caption_pictures`: what `vischat caption` does, as an iterator."""

import os
from collections.abc import Generator, Iterable

from mlx_vischat.api.pair import Pair
from mlx_vischat.caption.generate import Described, describe
from mlx_vischat.caption.outputs.targets import Outputs
from mlx_vischat.caption.plan import RunPlan
from mlx_vischat.caption.run import CaptionResult, run_plan
from mlx_vischat.caption.settings import RunSettings
from mlx_vischat.caption.walk import Shard
from mlx_vischat.caption.wording import Subject, Wording
from mlx_vischat.engine.engine import DEFAULT_SLOTS
from mlx_vischat.engine.media_encoder import DEFAULT_WORKERS
from mlx_vischat.engine.params import SamplingParams
from mlx_vischat.media.files import included_extensions
from mlx_vischat.media.open import MediaOptions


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
    files = (pair.model.file, pair.require_embedder().file) if pair else ()
    settings = RunSettings(
        model_files=(lambda: files) if pair else None,
        wording=wording or Wording(),
        outputs=outputs or Outputs(),
        params=params or SamplingParams(),
        shard=Shard.parse(shard),
        root=root,
        restart=restart,
        redo=redo,
        extensions=included_extensions(include),
        media=MediaOptions(fps, max_frames, pages),
        batch_size=batch_size,
        workers=workers,
    )

    def ask(subjects: Iterable[Subject]) -> Generator[Described, None, None]:
        assert pair is not None  # Without one, no picture waits for a caption.
        return describe(pair, settings, subjects)

    return run_plan(
        RunPlan([paths] if isinstance(paths, str | os.PathLike) else paths, settings), ask
    )

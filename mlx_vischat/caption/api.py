"""`vc.caption_pictures`: what `vischat caption` does, as an iterator."""

import os
from collections.abc import Generator, Iterable
from functools import partial

from mlx_vischat.caption.generate import describe
from mlx_vischat.caption.job import DEFAULT_WORKERS, Job
from mlx_vischat.caption.outputs import Outputs
from mlx_vischat.caption.plan import Plan
from mlx_vischat.caption.run import CaptionResult, run_plan
from mlx_vischat.caption.walk import Shard
from mlx_vischat.caption.wording import Wording
from mlx_vischat.engine.engine import DEFAULT_SLOTS
from mlx_vischat.engine.params import SamplingParams
from mlx_vischat.pair import Pair


def caption_pictures(
    pair: Pair,
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    wording: Wording | None = None,
    outputs: Outputs | None = None,
    params: SamplingParams | None = None,
    shard: str = "1/1",
    root: str | os.PathLike[str] | None = None,
    restart: bool = False,
    batch_size: int = DEFAULT_SLOTS,
    workers: int = DEFAULT_WORKERS,
) -> Generator[CaptionResult, None, None]:
    """Caption files and folders, by default into name.txt beside each picture.

    Collisions and unusable outputs raise at once. Work is done as the result is iterated, and a
    picture that fails is a result too. Leaving the loop stops the run; the same call resumes it.
    """
    files = pair.model.file, pair.require_embedder().file
    job = Job(
        model_files=lambda: files,
        wording=wording or Wording(),
        outputs=outputs or Outputs(),
        params=params or SamplingParams(),
        shard=Shard.parse(shard),
        root=root,
        restart=restart,
        batch_size=batch_size,
        workers=workers,
    )
    plan = Plan([paths] if isinstance(paths, str | os.PathLike) else paths, job)
    return run_plan(plan, partial(describe, pair, job))

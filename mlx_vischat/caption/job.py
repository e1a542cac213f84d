"""The settings of one caption run, and which of them make a rerun the same run."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property

from mlx_vischat.caption.fingerprint import fingerprint
from mlx_vischat.caption.outputs import Outputs
from mlx_vischat.caption.walk import Shard
from mlx_vischat.caption.wording import Wording
from mlx_vischat.engine.engine import DEFAULT_SLOTS
from mlx_vischat.engine.media_encoder import DEFAULT_WORKERS
from mlx_vischat.engine.params import SamplingParams
from mlx_vischat.errors import require_count
from mlx_vischat.weights.gguf_file import GGUFFile

_LATER_PARAMS = ("presence_penalty", "frequency_penalty", "logit_bias")


@dataclass(frozen=True)
class Job:
    """`restart` ignores what earlier runs of the same job have done, but for a stopped restart.

    `model_files` gives the decoder and mmproj. It may download them, so it is called late.
    """

    model_files: Callable[[], Sequence[GGUFFile]] = tuple
    wording: Wording = field(default_factory=Wording)
    outputs: Outputs = field(default_factory=Outputs)
    params: SamplingParams = field(default_factory=SamplingParams)
    shard: Shard = field(default_factory=Shard)
    root: str | os.PathLike[str] | None = None
    restart: bool = False
    batch_size: int = DEFAULT_SLOTS
    workers: int = DEFAULT_WORKERS

    def __post_init__(self) -> None:
        require_count("batch_size", self.batch_size)
        require_count("workers", self.workers)

    @property
    def settings_identity(self) -> str:
        settings: list[object] = [self.outputs.existing, asdict(self.wording)]
        # An append that ran out of memory and is rerun with lower limits must not land twice.
        if not self.outputs.adds_to_existing:
            # Fields that came after the first journals count only where they are set.
            params = asdict(self.params)
            settings.append({k: v for k, v in params.items() if v or k not in _LATER_PARAMS})
        return json.dumps(settings, default=str)

    @cached_property
    def model_identity(self) -> str:
        files = self.model_files()
        # Nor must an append land twice because the rerun takes a smaller mmproj.
        return fingerprint(files[:1] if self.outputs.adds_to_existing else files)

"""The settings of one caption run, and which of them make a rerun the same job."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property

from mlx_vischat.atomic import digest
from mlx_vischat.caption.outputs.targets import Outputs
from mlx_vischat.caption.resume.journal import ADDITION
from mlx_vischat.caption.wording import Wording
from mlx_vischat.engine.engine import DEFAULT_SLOTS
from mlx_vischat.engine.media_encoder import DEFAULT_WORKERS
from mlx_vischat.engine.params import SamplingParams
from mlx_vischat.errors import InvalidInputError, require_count
from mlx_vischat.media.open import MediaOptions
from mlx_vischat.walk import Shard, fingerprint
from mlx_vischat.weights.gguf_file import GGUFFile

_ADDING = ("append", "prepend")
# Other fields are in a job's name only when set, so that stored journals keep their jobs' names.
_ALWAYS_NAMED = (
    *("preset", "prompt", "system", "opening", "prefix", "suffix", "temperature", "top_k", "top_p"),
    *("min_p", "repetition_penalty", "seed", "stop", "max_tokens", "json_schema"),
)


@dataclass(frozen=True)
class RunSettings:
    """Every argument of a run except its paths. The fields are those of `caption_pictures`.

    `model_files` gives the decoder and mmproj. It may download them, so it is called late.
    None stands for a run without a model.
    """

    model_files: Callable[[], Sequence[GGUFFile]] | None = tuple
    adapter_key: str = ""
    wording: Wording = field(default_factory=Wording)
    outputs: Outputs = field(default_factory=Outputs)
    params: SamplingParams = field(default_factory=SamplingParams)
    shard: Shard = field(default_factory=Shard)
    root: str | os.PathLike[str] | None = None
    restart: bool = False
    redo: str | None = None
    extensions: frozenset[str] = frozenset()
    """What `include` adds to the pictures that are taken from folders."""
    media: MediaOptions = field(default_factory=MediaOptions)
    batch_size: int = DEFAULT_SLOTS
    workers: int = DEFAULT_WORKERS

    def __post_init__(self) -> None:
        require_count("batch_size", self.batch_size)
        require_count("workers", self.workers)
        if self.redo not in (None, "flagged"):
            raise InvalidInputError(f"--redo {self.redo}: the only choice is flagged.")
        if self.redo and self.model_files is None:
            raise InvalidInputError("--redo needs a model. Leave out --no-model.")
        if self.adds and self.wording.json_schema:
            raise InvalidInputError(
                f"--existing {self.mode} joins texts, which a schema's columns are not. "
                "Use skip, which fills the empty ones, or overwrite."
            )

    @cached_property
    def mode(self) -> str:
        """A choice of `--existing`, "redo", or "no model"."""
        if self.model_files is None:
            return "no model"
        return "redo" if self.redo else self.outputs.existing

    @property
    def adds(self) -> bool:
        return self.mode in _ADDING

    @cached_property
    def job(self) -> str:
        """The journal's name for this run and its reruns. Empty if they need none."""
        if self.mode in ("skip", "no model"):
            return ""
        if self.mode == "redo":
            return f"redo-{digest(self.identity)}"
        return f"{ADDITION * self.adds}{digest(self.identity)}-{self.model_identity}"

    @cached_property
    def identity(self) -> str:
        settings: list[object] = [self.outputs.existing, _set_fields(self.wording)]
        # An append that is rerun with lower limits is still the same job.
        if self.outputs.existing not in _ADDING:
            settings.append(_set_fields(self.params))
            if any(parts := (self.media.fps, self.media.max_frames, self.media.pages)):
                settings.append(parts)
            if any(span := (self.media.start, self.media.end, self.media.no_sound)):
                settings.append(span)
        return json.dumps(settings, default=str)

    @cached_property
    def model_identity(self) -> str:
        files = self.model_files() if self.model_files else ()
        # An append that is rerun with a smaller mmproj is still the same job.
        files = files[:1] if self.outputs.existing in _ADDING else files
        return fingerprint(path for file in files for path in file.paths) + self.adapter_key


def _set_fields(settings: Wording | SamplingParams) -> dict[str, object]:
    return {k: v for k, v in asdict(settings).items() if v or k in _ALWAYS_NAMED}

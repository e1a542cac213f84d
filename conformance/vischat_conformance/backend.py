"""What a Python adapter offers the suite."""

import importlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from vischat_conformance.errors import ADAPTER_FAILURES, ConformanceError

DEFAULT_BACKEND = "vischat_conformance.adapters.mlx_vischat:MlxVischat"
SHORT_NAMES = {
    "mlx-vischat": DEFAULT_BACKEND,
    "llama.cpp": "vischat_conformance.adapters.llama_cpp:with_defaults",
    "transformers": "vischat_conformance.adapters.transformers:Transformers",
    "mlx-vlm": "vischat_conformance.adapters.mlx_vlm:MlxVlm",
    "openai": "vischat_conformance.adapters.openai:OpenAiServer",
}
MEDIA_MARKER = "<__media__>"
VIEW_TOKEN = -1


@dataclass(frozen=True)
class View:
    """One pass of the tower: a whole picture, one of its tiles, or a whole sound."""

    rows: np.ndarray  # [count, width]
    grid: tuple[int, int] = (0, 0)  # (x, y) under M-RoPE
    pixels: np.ndarray | None = None  # uint8 [height, width, 3], resized but not normalised
    features: np.ndarray | None = None  # a sound's [frames, bins]: all that its front end gave
    is_sound: bool = False


@dataclass(frozen=True)
class Clip:
    """A video's frames, already sampled and at size, with the second at which each is shown."""

    frames: tuple[Path, ...]
    times: tuple[float, ...]


@dataclass(frozen=True)
class Sound:
    """A WAV file of 16-bit mono samples at 16 kHz."""

    path: Path


Medium = Path | Clip | Sound  # clips need a backend with `video = True`, and sounds `audio = True`
Loras = Sequence[tuple[Path, float]]  # LoRA files, each with its scale
Part = list[int] | View
Trace = Callable[[int, ArrayLike], None]  # (layer, some of its output rows); calling it is optional


class Session(Protocol):
    def feed(self, parts: Sequence[Part]) -> ArrayLike:
        """Append to the context, and return the last row's logits or log-probabilities."""


class Batch(Protocol):
    def feed(self, parts: Sequence[Sequence[Part]]) -> ArrayLike:
        """Append to every sequence at once, and return each one's logits, as `Session` does."""


class Pair(Protocol):
    """A loaded decoder and mmproj.

    It may also have `encode_pixels(pixels, trace) -> View`, which runs the tower on one view that
    llama.cpp has resized. Without it the suite passes such a view to `encode`, as a picture.
    A runtime that batches also has `start_batch(size) -> Batch`, of that many empty contexts.
    """

    def encode(self, picture: Any, trace: Trace) -> Sequence[View]:
        """The views of a picture's Path, a Clip or a Sound, in the prompt's order."""

    def tokenize(self, text: str, pictures: Sequence[Any], first: bool) -> Sequence[int]:
        """Token ids, with -1 for each view. Only the `first` text of a context may get a BOS."""

    def positions(self, parts: Sequence[Part]) -> ArrayLike:
        """[rows, 3]: each row's (t, y, x) from an empty context; all equal without M-RoPE."""

    def start(self, trace: Trace) -> Session:
        """An empty context. The suite never goes back to an earlier one."""


class Backend(Protocol):
    """A runtime under test.

    Optional attributes: `deviations`, those it follows; `profile` and `stages`, its defaults; and
    `video` and `audio`, true if it takes clips and sounds. With `lora = True`, `load` is given
    `Loras` as a fifth argument in the cases that have some.

    One that cannot be driven stage by stage has, in place of
    `load`, `judge(case, golden, files, pictures, limits)`, which returns its own checks, and
    perhaps `close()`.
    """

    def describe(self) -> str:
        """The runtime, device and precision, for the report."""

    def load(
        self, decoder: Path, mmproj: Path, min_tokens: int | None, max_tokens: int | None
    ) -> Pair: ...


def to_parts(tokens: Sequence[int], views: Sequence[View]) -> list[Part]:
    """Split token ids at each -1, and put the views there."""
    wanted = list(tokens).count(VIEW_TOKEN)
    if wanted != len(views):
        raise ValueError(f"the prompt has places for {wanted} views, but there are {len(views)}")
    remaining = iter(views)
    parts: list[Part] = []
    for token in tokens:
        if token == VIEW_TOKEN:
            parts.append(next(remaining))
        elif parts and isinstance(parts[-1], list):
            parts[-1].append(int(token))
        else:
            parts.append([int(token)])
    return parts


def parse_backend_name(name: str) -> tuple[str, str]:
    module_name, _, attribute = SHORT_NAMES.get(name, name).partition(":")
    if not module_name or not attribute:
        raise ConformanceError(
            f"--backend {name}: write it as module:object, or use one of {', '.join(SHORT_NAMES)}."
        )
    return module_name, attribute


def parse_options(options: Sequence[str]) -> dict[str, str]:
    if malformed := [option for option in options if "=" not in option]:
        raise ConformanceError(f"--option {malformed[0]}: write it as key=value.")
    return dict(option.split("=", 1) for option in options)


def load_backend(name: str, options: Sequence[str] = ()) -> Backend:
    """Import `module:object`. A class or function is called with the `key=value` options."""
    module_name, attribute = parse_backend_name(name)
    settings = parse_options(options)
    # A console script, unlike `python -m`, does not look in the working directory.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        target = getattr(importlib.import_module(module_name), attribute)
        backend = target(**settings) if callable(target) or settings else target
    except ADAPTER_FAILURES as error:
        raise ConformanceError(
            f"--backend {name} did not load ({type(error).__name__}: {error}). Check its name, "
            "options and dependencies, or use `export` and `check`, which need no adapter."
        ) from error
    needed = ("describe", "judge" if hasattr(backend, "judge") else "load")
    if missing := [method for method in needed if not hasattr(backend, method)]:
        raise ConformanceError(f"--backend {name} has no {missing[0]}() method; add one.")
    return backend

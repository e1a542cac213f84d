"""Give every runtime the same job in turn, and reduce their rounds to medians and ratios."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from ctypes.util import find_library
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from PIL import Image

from mlx_vischat.api.loading import load_model, load_vision_embedder
from mlx_vischat.api.pair import DEFAULT_QUESTION
from mlx_vischat.errors import ModelNotFoundError, VischatError
from mlx_vischat.hub.resolve import default_model, resolve_decoder, resolve_pair
from mlx_vischat.kernels.device import dtype_name
from mlx_vischat.kernels.mlx.attention import SpanAttention
from mlx_vischat.media.image.decode import VisionImage, load_image_rgb
from mlx_vischat.prompt.prompter import MEDIA_MARKER, Prompter
from mlx_vischat.text.message import Fragment, MediaSlot, Message
from mlx_vischat.user_cache import cache_folder
from mlx_vischat.vision.embedder import VisionEmbedder
from mlx_vischat.weights.gguf_file import GGUFFile

OURS = "mlx-vischat"
MEASURES = {
    "load_seconds": "load, s",
    "encode_seconds": "encode, s",
    "prefill_seconds": "prefill, s",
    "first_token_seconds": "first token, s",
    "decode_tokens_per_second": "decode, tokens/s",
    "batch_tokens_per_second": "sequences together, tokens/s",
    "follow_up_seconds": "follow-up's first token, s",
    "pictures_per_minute": "pictures a minute",
    "peak_memory_gb": "peak memory, GB",
}
_MORE_IS_BETTER = ("decode_tokens_per_second", "batch_tokens_per_second", "pictures_per_minute")
_MAX_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
# On Linux a process's peak memory starts at its parent's, so each runtime gets a small parent.
_THROUGH_A_SHELL = ("/bin/sh", "-c", '"$@"; exit', "sh")
SAMPLE_PICTURE = str(files("mlx_vischat") / "assets" / "cat.jpg")
_FOLLOW_UP = "What colours do you see?"


@dataclass(frozen=True)
class Workload:
    """What to time. `model`, `mmproj` and `dtype` are as for `load`."""

    model: str | None = None
    mmproj: str | None = None
    dtype: str | None = None
    picture: str = SAMPLE_PICTURE
    image_tokens: int | None = None
    new_tokens: int = 64
    pictures: int = 0
    """If not 0, caption this many pictures instead of holding one conversation."""
    sequences: int = 8
    """How many replies mlx-vischat then writes at once. 0 leaves that out."""

    def checkpoint(self) -> str | None:
        """The model's name, if it names safetensors, which other MLX runtimes can load too."""
        name = self.model or default_model()
        was_imported = resolve_decoder(name).is_relative_to(cache_folder())
        return name if was_imported and not name.lower().endswith(".gguf") else None


def _prepare_job(workload: Workload, scratch: Path) -> dict[str, Any]:
    """What each runtime's script reads, as JSON values. Its pictures are written to `scratch`."""
    picture = load_image_rgb(workload.picture)
    found = resolve_pair(workload.model, workload.mmproj)
    if found.mmproj is None:
        raise ModelNotFoundError(f"No mmproj was found for {found.decoder}. Name it with --mmproj.")
    embedder = load_vision_embedder(
        found.mmproj, dtype=workload.dtype, max_image_tokens=workload.image_tokens
    )
    if embedder.kernels.name == "host":
        load_model(found.decoder, dtype=workload.dtype)  # Compiles its loops, once for a machine.
    prompter = Prompter(GGUFFile(found.decoder))
    rows = embedder.count_tokens(picture.width, picture.height)
    is_limited = workload.image_tokens is not None
    canvas, canvas_tokens = _canvas(embedder, picture) if is_limited else (picture.pixels, 0)
    # Shifted copies, so that no cache can tell that they are one picture.
    paths = [scratch / f"{number:04}.png" for number in range(max(1, workload.pictures))]
    for number, path in enumerate(paths):
        Image.fromarray(np.roll(canvas, 3 * number, axis=1)).save(path, compress_level=1)
    turns = [
        Message("user", [MediaSlot(0), DEFAULT_QUESTION]),
        Message("assistant", [""]),
        Message("user", [_FOLLOW_UP]),
    ]
    template, tokenizer = prompter.template, prompter.tokenizer
    bos = tokenizer.text_of(tokenizer.bos_id or 0) if tokenizer.adds_bos else ""
    is_causal = prompter.span_attention(None, embedder.family) is SpanAttention.CAUSAL
    return {
        "decoder": str(found.decoder),
        "mmproj": str(found.mmproj),
        "dtype": workload.dtype,
        "compute_dtype": dtype_name(embedder.kernels.dtype),
        "picture": str(paths[0]),
        "folder": list(map(str, paths)) if workload.pictures else [],
        "image_tokens": rows if is_limited else None,
        "canvas_tokens": canvas_tokens,
        "canvas_side": max(canvas.shape),
        "longest_span": 0 if is_causal else rows,
        "new_tokens": workload.new_tokens,
        "sequences": workload.sequences,
        "question": DEFAULT_QUESTION,
        "follow_up": _FOLLOW_UP,
        "rendered": bos + _as_text(template.render(turns[:1])).removeprefix(bos),
        "rendered_follow_up": _as_text(template.render_continuation(turns)),
    }


def _canvas(embedder: VisionEmbedder, picture: VisionImage) -> tuple[np.ndarray, int]:
    """The picture at the size that the token limit gives it, and its rows without an overview.

    Runtimes read a token limit differently, but agree on a picture that is already at size.
    """
    prepared = embedder.prepare(picture)
    columns, rows = (max(1, count) for count in prepared.tile_grid)
    lines = [prepared.views[row * columns : (row + 1) * columns] for row in range(rows)]
    per_view = prepared.rows // len(prepared.views)
    return np.vstack([np.hstack(line) for line in lines]), per_view * columns * rows


def _as_text(fragments: list[Fragment]) -> str:
    return "".join(MEDIA_MARKER if isinstance(f, MediaSlot) else f.text for f in fragments)


@dataclass(frozen=True)
class Runtime:
    """`module` is the package to time, and run_<module>.py the script that does it."""

    name: str
    module: str
    python: str = sys.executable
    checkpoint: str | None = None
    runs_on_mlx: bool = False

    def is_installed(self) -> bool:
        probe = f"import importlib.util as u, sys; sys.exit(not u.find_spec({self.module!r}))"
        return subprocess.run([self.python, "-c", probe], check=False).returncode == 0

    def run(self, job: dict[str, Any]) -> dict[str, Any]:
        script = Path(__file__).with_name(f"run_{self.module}.py")
        environment = dict(os.environ)
        # MLX's Linux wheel bundles a slow reference BLAS, so preload the system's.
        if self.runs_on_mlx and sys.platform == "linux" and (blas := find_library("openblas")):
            environment["LD_PRELOAD"] = blas
        done = subprocess.run(
            [*_THROUGH_A_SHELL, self.python, "-P", str(script)],
            input=json.dumps(job | {"checkpoint": self.checkpoint}),
            capture_output=True,
            env=environment,
            text=True,
            errors="replace",
            check=False,
        )
        if done.returncode:
            lines = done.stderr.splitlines() or [f"exit code {done.returncode}"]
            # ggml follows a failed assertion with a backtrace.
            cause = next((line for line in lines if "ASSERT" in line), lines[-1])
            raise VischatError(f"{self.name} failed: {cause}")
        figures = json.loads(done.stdout.strip().rpartition("\n")[2])
        if "encode_seconds" in figures:
            figures["first_token_seconds"] = figures["encode_seconds"] + figures["prefill_seconds"]
        # Resident memory misses buffers that only a GPU has touched.
        resident = figures.pop("max_rss") * _MAX_RSS_UNIT
        peak = max(resident, figures.pop("mlx_peak", 0))
        return figures | {"peak_memory_gb": peak / 1e9}


def run_benchmark(
    workload: Workload,
    runtimes: Sequence[Runtime],
    rounds: int = 1,
    progress: Callable[[str], None] = lambda text: None,
) -> dict[str, Any]:
    """The first runtime is ours. Another that fails is reported under "failed", and left out."""
    results: dict[str, list[dict[str, Any]]] = {runtime.name: [] for runtime in runtimes}
    failed = {}
    with tempfile.TemporaryDirectory() as scratch:
        job = _prepare_job(workload, Path(scratch))
        mx.clear_cache()
        for number in range(1, rounds + 1):
            for runtime in (runtime for runtime in runtimes if runtime.name in results):
                progress(f"round {number} of {rounds}: {runtime.name}")
                _read_into_page_cache(job["decoder"], job["mmproj"])
                try:
                    results[runtime.name].append(runtime.run(job))
                except VischatError as error:
                    if runtime is runtimes[0]:
                        raise
                    failed[runtime.name] = str(error)
                    del results[runtime.name]
    medians = {name: _median(runs) for name, runs in results.items()}
    ours, *rivals = medians
    return {
        "model": Path(job["decoder"]).name,
        "rounds": rounds,
        "engines": medians,
        "ratios": {name: _ratios(medians[ours], medians[name]) for name in rivals},
        "failed": failed,
    }


def _read_into_page_cache(*paths: str) -> None:
    """So that the first runtime does not pay for reading the files from disk."""
    for path in paths:
        with Path(path).open("rb", buffering=0) as file:
            while file.read(1 << 20):
                pass


def _median(runs: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        key: statistics.median(run[key] for run in runs) if key in MEASURES else value
        for key, value in runs[0].items()
    }


def _ratios(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, float]:
    """Above 1, ours is better. Our batched rate is compared with their rate for one sequence."""
    if "decode_tokens_per_second" in theirs:
        theirs = theirs | {"batch_tokens_per_second": theirs["decode_tokens_per_second"]}
    return {
        key: ours[key] / theirs[key] if key in _MORE_IS_BETTER else theirs[key] / ours[key]
        for key in MEASURES
        if key in ours and key in theirs
    }

"""A picture through each family at its published sizes, beside llama.cpp.

llama.cpp rounds the activations that meet quantised and BF16 weights, so it is given its own
float32 copy of each file. That copy takes up to 10 GB of disk while a family runs.
"""

import gc
import tempfile
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from PIL import Image

import mlx_vischat as vc
from support.published import PUBLISHED
from vischat_conformance.adapters.mlx_vischat import MlxVischat
from vischat_conformance.backend import to_parts
from vischat_conformance.cases import FORMATS, QUESTION, Case
from vischat_conformance.driver import ignore_layers
from vischat_conformance.pairs import write_pair
from vischat_conformance.pictures import SIZES, draw
from vischat_conformance.recording import record
from vischat_conformance.tolerances import PROFILES, logit_errors, row_errors

pytestmark = [pytest.mark.reference, pytest.mark.slow]

ROW_LIMIT, LOGIT_LIMIT, STEPS = 0.01, 0.02, 4
# MLX's CPU backend is too slow to decode a picture at these widths, so half precision gets a few
# rows of text. Some towers also get a small picture on those kernels, in float32.
TOWER_ON_MLX = (
    *("qwen2vl-2b", "ministral3-3b", "mistral-small-24b"),
    *("joycaption", "lightonocr-1b", "glm-ocr"),
)
ALSO_IN_HALF = (
    *TOWER_ON_MLX,
    *("gemma4-e2b", "gemma4-e4b", "gemma4-26b", "qwen3vl-30b"),
    *("qwen35-0.8b", "qwen35-27b", "qwen35-35b"),
)
HALF_FEEDS = ([300, 301, 302, 50_000], [303])
SMALL = "small.png"
OMNI_MARKERS = ("<|vision_bos|>", "<|vision_eos|>")


@dataclass
class Run:
    files: tuple[Path, Path]
    picture: Path
    text: str
    golden: dict[str, np.ndarray]
    half_logits: list[np.ndarray]
    small_rows: np.ndarray | None


def run_llama_cpp(spec, folder):
    from vischat_conformance.adapters.llama_cpp import LlamaCpp

    llama, files, picture = LlamaCpp(), write_pair(spec, folder), folder / "picture.png"
    twins = [file.with_suffix(".f32") for file in files]
    for file, twin in zip(files, twins, strict=True):
        llama.dequantise(file, twin)
    # SmolVLM scales every picture up to four tiles a side; a strip keeps that to one row of them.
    size = SIZES["strip" if spec.tower.projector == "idefics3" else "wide"]
    Image.fromarray(draw(*size, seed=0)).save(picture)
    # E2B is small enough for a prompt that outruns its window.
    question = QUESTION + " xyz" * (spec.decoder.window // 4 if spec.name == "gemma4-e2b" else 0)
    turn = FORMATS[spec.tower.projector].turn(question, [picture.name])
    markers = OMNI_MARKERS if spec.tower.projector == "qwen2.5o" else ()

    pair = llama.load(*twins, None, None)
    golden = record(pair, Case(spec.name, "picture", (turn,)), folder, STEPS, markers)
    session = pair.start(ignore_layers)
    half_logits = [session.feed([feed]) for feed in HALF_FEEDS if spec.name in ALSO_IN_HALF]
    small_rows = None
    if spec.name in TOWER_ON_MLX:
        Image.fromarray(draw(110, 56, seed=1)).save(folder / SMALL)
        small_rows = pair.encode(folder / SMALL, ignore_layers)[0].rows
    for twin in twins:
        twin.unlink()
    return Run(files, picture, turn.text, golden, half_logits, small_rows)


def host_errors(run):
    pair = MlxVischat("host").load(*run.files, None, None)
    views = pair.encode(run.picture, ignore_layers)
    tokens = pair.tokenize(run.text, [run.picture], True)
    assert tokens == run.golden["tokens"].tolist()
    session = pair.start(ignore_layers)
    feeds = [to_parts(tokens, views), *([[token]] for token in run.golden["step_tokens"].tolist())]
    logits = np.stack([session.feed(parts) for parts in feeds])
    wanted = np.vstack([run.golden["logits"], run.golden["step_logits"]])
    rows = np.concatenate([view.rows for view in views])
    return {
        "rows": row_errors(rows, run.golden["rows"]).max(),
        "logits": logit_errors(logits, wanted).max(),
    }


def half_error(run):
    session = MlxVischat("mlx", "float16").load(*run.files, None, None).start(ignore_layers)
    logits = np.stack([session.feed([feed]) for feed in HALF_FEEDS])
    return logit_errors(logits, np.stack(run.half_logits)).max()


def mlx_tower_error(run):
    embedder = vc.load_vision_embedder(run.files[1], kernels="mlx", dtype="float32")
    rows = embedder.encode_image(run.picture.with_name(SMALL)).rows
    return row_errors(np.array(rows), run.small_rows).max()


def release_memory():
    gc.collect()
    mx.clear_cache()


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_shapes_agree_with_llama_cpp(name, record_property):
    pytest.importorskip("llama_cpp")
    limits = {"rows": ROW_LIMIT, "logits": LOGIT_LIMIT, "half logits": PROFILES["half"].logits}
    limits["mlx rows"] = ROW_LIMIT
    with tempfile.TemporaryDirectory() as folder:
        run = run_llama_cpp(PUBLISHED[name], Path(folder))
        release_memory()
        errors = host_errors(run)
        release_memory()
        if name in ALSO_IN_HALF:
            errors["half logits"] = half_error(run)
            release_memory()
        if name in TOWER_ON_MLX:
            errors["mlx rows"] = mlx_tower_error(run)
    for measure, error in errors.items():
        record_property(measure, float(error))
    print(name, ", ".join(f"{measure} {error:.3%}" for measure, error in errors.items()))
    assert all(error <= limits[measure] for measure, error in errors.items()), errors

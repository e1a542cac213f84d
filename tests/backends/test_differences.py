"""Each difference in docs/backends.md is the whole cause: without it, the two sides agree."""

import math
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from backends.table import LLAMA_SERVER, LLAMA_SERVER_COMMAND
from vischat_conformance import Suite, check_backend
from vischat_conformance.adapters.openai import OpenAiServer
from vischat_conformance.backend import load_backend, to_parts
from vischat_conformance.driver import ignore_layers
from vischat_conformance.golden import Golden
from vischat_conformance.pairs import PAIRS
from vischat_conformance.tolerances import PROFILES

pytestmark = pytest.mark.backends

STAGES = ("tower", "decoder", "end-to-end", "steps", "second-turn")


def passes(*cases):
    return check_backend(load_backend("transformers"), cases, stages=STAGES).ok


def test_budget_in_transformers():
    assert passes("gemma4e/wide", "gemma4moe/wide")


def test_span_mask_in_transformers(monkeypatch):
    from transformers.models.gemma4_unified import modeling_gemma4_unified as unified

    monkeypatch.setattr(unified, "create_masks_for_generate", unified.create_masks_for_vision_model)
    assert passes("gemma4uv/second-turn", "gemma4uv-full/long-reply")


@pytest.mark.parametrize(
    ("backend", "cases"),
    [
        ("mlx-vlm", ["gemma4e/wide"]),
        ("mlx_vlm_masks:MaskedAsLlamaCpp", ["gemma4moe/wide", "gemma4uv/second-turn"]),
    ],
    ids=["budget", "span mask"],
)
def test_mlx_vlm(backend, cases):
    """In a process of its own, since mlx-vlm replaces transformers' processors as it loads."""
    words = ["run", *cases, "--backend", backend, "--stages", ",".join(STAGES)]
    program = [sys.executable, "-m", "vischat_conformance"]
    subprocess.run([*program, *words], cwd=Path(__file__).parent, check=True)


def test_l2_epsilon_in_transformers(monkeypatch):
    from transformers.models.qwen3_5 import modeling_qwen3_5

    l2norm, epsilon = modeling_qwen3_5.l2norm, PAIRS["qwen35-epsilon"].decoder.epsilon
    monkeypatch.setattr(modeling_qwen3_5, "l2norm", lambda x, dim, eps: l2norm(x, dim, epsilon))
    assert passes("qwen35-epsilon")


def stop_two_pairs(decoder):
    decoder.rotary_emb.inv_freq[61:63] = 0


def transpose_square_experts(decoder):
    for layer in decoder.layers:
        down = layer.mlp.experts.down_proj
        down.copy_(down.mT.clone())


@pytest.mark.parametrize(
    ("name", "change"),
    [("qwen3vl-still-pairs", stop_two_pairs), ("qwen3vlmoe-q4_k", transpose_square_experts)],
)
def test_qwen3_vl_variants_in_transformers(name, change, pair_files):
    backend = load_backend("transformers")
    pair = backend.load(*pair_files(name), None, None)
    change(pair.model.get_decoder())
    backend.load = lambda *_: pair
    assert check_backend(backend, [name]).ok


def old_resize(picture, width, height):
    """Fit the picture on black, blending the four nearest pixels with the corners aligned."""
    import torch

    with Image.open(picture) as image:
        scale = min(width / image.width, height / image.height)
        size = [
            min(math.ceil(scale * old), new)
            for old, new in zip(image.size, (width, height), strict=True)
        ]
        planes = torch.tensor(np.array(image)).permute(2, 0, 1)[None].float()
    fitted = torch.nn.functional.interpolate(
        planes, size[::-1], mode="bilinear", align_corners=True
    )
    canvas = Image.new("RGB", (width, height))
    corner = ((width - size[0]) // 2, (height - size[1]) // 2)
    canvas.paste(Image.fromarray(fitted[0].permute(1, 2, 0).byte().numpy()), corner)
    return np.array(canvas)


def old_position_table(pair, monkeypatch):
    """Resample the table with antialiasing, and without aligning its corners."""
    import torch
    from transformers.models.qwen3_vl import modeling_qwen3_vl

    def weights(grid, *, num_grid_per_side, **_):
        cells, (_, height, width) = num_grid_per_side**2, grid[0].tolist()
        one_hot = torch.eye(cells).reshape(1, cells, num_grid_per_side, -1)
        mix = torch.nn.functional.interpolate(
            one_hot, (height, width), mode="bilinear", antialias=True
        )
        mix = mix.reshape(cells, height // 2, 2, width // 2, 2).permute(1, 3, 2, 4, 0)
        return torch.arange(cells).expand(height * width, -1), mix.reshape(-1, cells)

    monkeypatch.setattr(modeling_qwen3_vl, "get_vision_interpolation_indices_and_weights", weights)


def old_gemma_4(pair, monkeypatch):
    """Normalise the rows after projecting them, and open the span in every layer of every size."""
    from transformers.models.gemma3.modeling_gemma3 import create_masks_for_vision_model
    from transformers.models.gemma4 import modeling_gemma4

    embedder = pair.model.model.embed_vision
    norm, project = embedder.embedding_pre_projection_norm, embedder.embedding_projection
    embedder.forward = lambda inputs_embeds: norm(project(inputs_embeds))
    pair.text_config.use_bidirectional_attention = "vision"
    monkeypatch.setattr(
        modeling_gemma4, "create_masks_for_vision_model", create_masks_for_vision_model
    )


@pytest.mark.skipif(not shutil.which(LLAMA_SERVER), reason="needs llama-server, build 9222")
@pytest.mark.parametrize(
    ("name", "size", "change"),
    [
        ("gemma3", (280, 280), None),
        ("qwen25vl", (224, 140), None),
        ("qwen3vl", (224, 160), old_position_table),  # 144 pixels are 4.5 rows, rounded up
        ("gemma4moe", (960, 624), old_gemma_4),
    ],
)
def test_transformers_changed_to_match_build_9222(name, size, change, pair_files, monkeypatch):
    suite, files = Suite(), pair_files(name)
    case, picture = suite.case(f"{name}/chat-picture"), suite.picture("wide.png")
    pair = load_backend("transformers").load(*files, None, None)
    if change:
        change(pair, monkeypatch)
    view = pair.encode_pixels(old_resize(picture, *size), ignore_layers)
    parts = to_parts(suite.golden(case)["tokens"].tolist(), [view])
    session = pair.start(ignore_layers)
    logits = [session.feed(parts)]
    for _ in range(4):
        logits.append(session.feed([[int(logits[-1].argmax())]]))
    imitation = {
        "positions": pair.positions(parts),
        "spans": np.array([[len(view.rows), *view.grid]]),
        "logits": logits[0],
        "step_logits": np.stack(logits[1:]),
        "step_tokens": np.argmax(logits[:-1], axis=1),
    }
    with closing(OpenAiServer(LLAMA_SERVER_COMMAND)) as server:
        checks = server.judge(
            case, Golden(imitation), files, {"wide.png": picture}, PROFILES["float32"]
        )
    print(name, [f"{check.error:.2%}" for check in checks[1:]])
    assert {check.status for check in checks} == {"passed"}, checks

"""Clips beside transformers' own processors and models: frames, tokens, positions and logits."""

import json

import numpy as np
import pytest

import mlx_vischat as vc
from mlx_vischat.media.image.geometry import Tiles
from mlx_vischat.vision import clips
from mlx_vischat.vision.markers import in_words
from support.clips import write_clip
from vischat_conformance.hf import write_checkpoint
from vischat_conformance.pictures import draw
from vischat_conformance.tolerances import PROFILES, logit_errors

pytestmark = pytest.mark.backends

RATE = 25
LENGTHS = [(total, rate) for total in (5, 33, 97, 250, 1801, 20_011) for rate in (12, 25, 29.97)]


@pytest.fixture(scope="module")
def hf():
    return pytest.importorskip("transformers")


def metadata(hf, total, rate, indices=None):
    return hf.video_utils.VideoMetadata(
        total, fps=rate, duration=total / rate, frames_indices=indices
    )


@pytest.mark.parametrize(
    ("form", "processor", "options"),
    [
        (clips.SMOLVLM, "SmolVLMVideoProcessor", {"fps": 1, "num_frames": 64}),
        (clips.GEMMA4, "Gemma4VideoProcessor", {}),
        (clips.QWEN25, "Qwen2VLVideoProcessor", {"fps": 2}),
        (clips.QWEN3, "Qwen3VLVideoProcessor", {}),
    ],
    ids=["smolvlm", "gemma4", "qwen2.5", "qwen3"],
)
def test_the_same_frames_are_chosen(hf, form, processor, options):
    theirs = getattr(hf, processor)()
    for total, rate in LENGTHS:
        if form is clips.GEMMA4 and total < 32:
            continue  # transformers refuses such a clip.
        expected = theirs.sample_frames(metadata(hf, total, rate), **options)
        chosen = form.sampling.pick(total, rate, form.sampling.max_frames)
        assert chosen.tolist() == expected.tolist(), (total, rate)


def test_frames_get_the_same_sizes(hf):
    from transformers.models.gemma4.video_processing_gemma4 import get_aspect_ratio_preserving_size
    from transformers.models.qwen2_vl.video_processing_qwen2_vl import smart_resize
    from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize as qwen3_resize

    sizes = [(1920, 1080), (1080, 1920), (3840, 2160), (640, 480), (176, 144), (2000, 20), (42, 70)]
    for width, height in sizes:
        for form, cell, (high, wide) in [
            (clips.GEMMA4, 48, get_aspect_ratio_preserving_size(height, width, 16, 630, 3)),
            (clips.QWEN25, 28, smart_resize(height, width, 28, 3136, 768 * 28**2)),
            (clips.QWEN25_OMNI, 28, smart_resize(height, width, 28, 100_352, 602_112)),
            (clips.QWEN3, 32, qwen3_resize(40, height, width, 2, 32, 4096, 25_165_824)),
        ]:
            assert form.grid(width, height, cell, 40) == (wide // cell, high // cell)


def test_counts_are_spelled_as_num2words_does():
    num2words = pytest.importorskip("num2words").num2words
    assert [in_words(count) for count in range(2200)] == list(map(num2words, range(2200)))


def compare(hf, pair, folder, video, total, prompt, **options):
    """Run both on the clip's frames. They are already at size, so the pixels are the same."""
    import torch

    processor = hf.AutoProcessor.from_pretrained(folder)
    model = hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    if model.config.model_type != "smolvlm":
        # The tiny vocabularies have no placeholder for a clip's rows, so another token stands in.
        processor.video_token, token = (
            processor.tokenizer.eos_token,
            processor.tokenizer.eos_token_id,
        )
        processor.video_token_id = model.config.video_token_id = token
    indices = [round(time * RATE) for time in video["times"]]
    inputs = processor(
        text=prompt.format(options.pop("around", "{}").format(processor.video_token)),
        videos=[np.stack(video["frames"])],
        video_metadata=[metadata(hf, total, RATE, indices)],
        do_sample_frames=False,
        add_special_tokens=False,
        return_tensors="pt",
        **options,
    )
    soft = video["soft"]
    parts = pair.model.tokenize_mm(prompt.format(vc.MEDIA_MARKER), [soft])
    ours = pair.model.prompter.prompt(parts)

    config = model.config
    row_tokens = [getattr(config, f"{kind}_token_id", None) for kind in ("image", "video")]
    ids = inputs["input_ids"][0].tolist()
    assert ours.tokens.tolist() == [-1 if token in row_tokens else token for token in ids]
    positions = np.tile(np.arange(len(ids)), (3, 1))
    if hasattr(model.model, "get_rope_index"):
        positions = model.model.get_rope_index(**inputs)[0][:, 0].numpy()
    assert ours.positions.tolist() == positions.tolist()

    with torch.no_grad():
        expected = model(**inputs, logits_to_keep=1).logits[0, -1].numpy()
    session = pair.model.create_session()
    session.decode_parts(parts)
    error = logit_errors(np.array(session.logits), expected).max()
    print(f"{len(ids)} tokens, logits within {error:.1e} standard deviations")
    assert error < PROFILES["float32"].logits


def sampled(pair, path):
    """A file's soft tokens, and the frames and times that the model was given."""
    clip = vc.load_video(path)
    sampling = pair.embedder._family.video_format(pair.embedder.file).sampling
    times, frames = zip(*clip.take(clip.plan(sampling, sampling.max_frames)), strict=True)
    soft = pair.embedder.encode_video(clip)
    return {"soft": soft, "times": times, "frames": [frame.pixels for frame in frames]}


@pytest.mark.parametrize(
    ("name", "size", "total", "start"),
    [
        ("smolvlm", None, 110, "<|im_start|>User: "),
        ("gemma4moe", (480, 336), 70, "<bos>Look: "),
        ("qwen25vl", (140, 84), 91, "Look: "),
        ("qwen25vl", (56, 112), 412, "Look: "),
        ("qwen3vl", (160, 96), 91, "Look: "),
    ],
)
def test_tokens_positions_and_logits(hf, tiny, pair_files, tmp_path, name, size, total, start):
    pair, folder = tiny(name), tmp_path / "checkpoint"
    write_checkpoint(*pair_files(name), folder)
    sizing, options = pair.embedder.sizing, {"do_resize": False}
    if isinstance(sizing, Tiles):
        size = sizing.side, sizing.side
    if name == "qwen25vl":
        config = json.loads((folder / "config.json").read_text())
        config["vision_config"]["tokens_per_second"] = 2  # as published; a GGUF does not say
        (folder / "config.json").write_text(json.dumps(config))
        options["around"] = "<|vision_start|>{}<|vision_end|>"
    pictures = [np.asarray(draw(*size, seed=seed)) for seed in range(7)]
    path = write_clip(tmp_path / "a.mp4", (pictures[i // 5 % 7] for i in range(total)), RATE)
    compare(hf, pair, folder, sampled(pair, path), total, start + "{}\nWhat happens?", **options)


def test_the_default_model_on_real_weights(hf, tmp_path):
    from huggingface_hub import snapshot_download

    pair = vc.load(dtype="float32")
    cat = vc.load_image_rgb(vc.__path__[0] + "/assets/cat.jpg")
    (tile,) = Tiles(512, 512, max_views=1).prepare(cat).views
    frames = (np.roll(tile, 4 * index, axis=1) for index in range(3 * RATE))
    path = write_clip(tmp_path / "cat.mp4", frames, RATE, options={"preset": "ultrafast"})
    folder = snapshot_download(vc.DEFAULT_MODEL, allow_patterns=["*.json", "model.safetensors"])
    prompt = "<|im_start|>User: {}What happens?<end_of_utterance>\nAssistant:"
    compare(hf, pair, folder, sampled(pair, path), 3 * RATE, prompt, do_resize=False)

"""SmolVLM-256M learns a caption style. With -s it prints the figures."""

import time

import pytest

import mlx_vischat as vc
from mlx_vischat.caption.wording import PRESETS
from mlx_vischat.hub.resolve import resolve_pair
from support.caption_style import CAPTIONS, STAMPS, is_right
from support.full_size import quantise
from support.photos import SUBJECTS, photo_path

pytestmark = pytest.mark.real

MODEL, QUESTION = "smolvlm-256m", PRESETS["short"].prompt


@pytest.mark.parametrize("label", ["F16", pytest.param("Q4_K_M", marks=pytest.mark.reference)])
def test_a_few_small_photographs_teach_a_form(tmp_path, label):
    found = resolve_pair(MODEL)
    decoder = found.decoder
    if label != "F16":
        pytest.importorskip("llama_cpp")
        decoder = quantise(decoder, tmp_path / "quantised.gguf", label)
    examples = [
        (photo_path(name), QUESTION, f"Subject: {words[0]} | #archive")
        for name, words in list(SUBJECTS.items())[:8]
    ]
    pair = vc.load(decoder, found.mmproj, max_image_tokens=64)
    print(result := vc.tune(pair, examples, tmp_path / "style.gguf", epochs=4))
    assert result.losses.best[1] < 0.3 * result.losses.held_out[0][1]
    (comparison,) = result.comparisons
    assert comparison.after.startswith("Subject: ") and comparison.after.endswith(" | #archive")


@pytest.mark.bench
def test_the_defaults_learn_a_style_from_24_photographs(tmp_path):
    if not STAMPS.is_dir():
        pytest.skip("install Debian's tuxpaint-stamps-default")
    examples = [(STAMPS / name, QUESTION, caption) for name, caption in CAPTIONS.items()]
    started = time.perf_counter()
    print(result := vc.tune(vc.load(MODEL), examples, tmp_path / "style.gguf"))
    print(f"{(time.perf_counter() - started) / 60:.1f} minutes")
    tuned = vc.load(MODEL, lora=result.path)
    captions = {name: tuned.ask(photo_path(name), QUESTION) for name in SUBJECTS}
    print(*captions.items(), sep="\n")
    assert sum(is_right(*entry) for entry in captions.items()) >= 10

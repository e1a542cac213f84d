"""Sound through the Python API: alone, as a clip's track, stored, and refused."""

import shutil
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map

import mlx_vischat as vc
from mlx_vischat.prompt.sound import NO_SOUND
from support.clips import numbered_clip, tone, write_sound
from support.engine import picture, script
from vischat_conformance.pairs import PAIRS, write_pair

HEARING = ["gemma4e-audio", "gemma4uv-audio", "qwen25omni-audio", "qwen3omni-audio"]
BRIEFLY = vc.SamplingParams(max_tokens=3)
NOISE = np.random.default_rng(0).normal(0, 0.1, 24_000).astype("f")

pytestmark = pytest.mark.filterwarnings("ignore:The answer was cut off")


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Four seconds, with sound."""
    path = tmp_path_factory.mktemp("clip") / "a.mkv"
    return write_sound(path, tone(4), codec="flac", frames=range(40))


def text_of(pair, soft):
    parts = pair.model.tokenize_mm(vc.MEDIA_MARKER, [soft])
    spell = pair.model.tokenizer.text_of
    return "".join("".join(map(spell, p)) if isinstance(p, list) else "#" for p in parts)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * ("qwen25" in n)) for n in HEARING]
)
def test_every_way_in_gives_the_same_reply(tiny, tmp_path, name):
    pair, path = tiny(name), write_sound(tmp_path / "a.wav", NOISE, codec="pcm_f32le")
    (expected,) = pair.ask_many([path], "What?", BRIEFLY)
    pair.audio_embedder.encode_audio(vc.Audio(NOISE, 16_000)).save(tmp_path / "a.npz")
    soft = vc.SoftTokens.load(tmp_path / "a.npz")
    assert (len(soft), soft.seconds) == (expected.usage.image_tokens, 1.5)

    chat = pair.create_chat()
    chat.add_user_audio(path)
    chat.add_user("What?")
    chat.save(tmp_path / "chat")
    content = [{"type": "audio", "audio": path}, {"type": "text", "text": "What?"}]
    replies = [
        pair.stream(soft, "What?", BRIEFLY),
        pair.load_chat(tmp_path / "chat").respond(BRIEFLY),
        pair.complete([{"role": "user", "content": content}], BRIEFLY),
    ]
    assert [reply.read() for reply in replies] == [expected.text] * 3


def test_the_tower_is_loaded_only_for_sound(pair_files):
    pair = vc.load(*pair_files("qwen3omni-audio"))
    pair.ask(picture(), "What?", BRIEFLY)
    assert "tower" not in vars(pair.audio_embedder)


@pytest.mark.parametrize("name", ["gemma4e-audio", "gemma4uv-audio", "qwen3omni-audio"])
@pytest.mark.parametrize("samples", [1, 161, 321])
def test_the_shortest_sounds_get_a_row(tiny, name, samples):
    assert len(tiny(name).audio_embedder.encode_audio(vc.Audio(NOISE[:samples], 16_000))) == 1


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * ("qwen25" in n)) for n in HEARING]
)
def test_a_tower_is_a_module_that_gradients_pass_through(pair_files, name):
    embedder = vc.load_audio_embedder(pair_files(name)[1], kernels="mlx", dtype="float32")
    tower, features = embedder.tower, np.stack(embedder.features(NOISE[:8000]).views)
    stored = (t for n, t in embedder.file.tensors.items() if n.startswith(("a.", "mm.a.")))
    held = sum(value.size for _, value in tree_flatten(tower.parameters()))
    unused = (1500 - 13) * 32 * ("qwen3" in name)  # It reads 13 rows of its table of positions.
    assert held == sum(tensor.size for tensor in stored if tensor.size > 1) - unused

    def loss():
        return mx.sin(tower(features)).mean()

    before, gradient = nn.value_and_grad(tower, loss)()
    square = sum((value**2).sum() for _, value in tree_flatten(gradient)).item()
    step = 1e-3 / square**0.5
    tower.update(tree_map(lambda p, g: p + step * g, tower.trainable_parameters(), gradient))
    assert (loss() - before).item() == pytest.approx(step * square, rel=0.05)
    assert embedder.version > 0


@pytest.mark.parametrize("name", ["gemma4e-audio", "qwen3omni-audio"])
def test_convolving_in_bands_changes_nothing(tiny, monkeypatch, name):
    embedder, sound = tiny(name).audio_embedder, vc.Audio(NOISE, 16_000)
    whole = embedder.encode_audio(sound).rows
    monkeypatch.setattr(embedder.kernels, "tower_patches", 1)
    np.testing.assert_allclose(embedder.encode_audio(sound).rows, whole, atol=1e-4)


def test_sound_and_text_that_share_a_pass_keep_their_own_positions(tiny):
    pair, entries = tiny("qwen3omni-audio"), [vc.Audio(NOISE, 16_000), None, picture()]
    together = [reply.tokens for reply in pair.ask_many(entries, "What?", BRIEFLY)]
    pair.model.clear_cache()
    alone = pair.ask_many(entries, "What?", BRIEFLY, batch_size=1)
    assert together == [reply.tokens for reply in alone]


def test_gemma_hears_a_clips_sound_after_its_frames(tiny, clip):
    pair = tiny("gemma4uv-audio")
    soft = pair.embedder.encode_video(vc.load_video(clip, max_frames=2))
    assert len(soft) == len(soft.rows) + 100
    assert text_of(pair, soft).endswith("<|image>#<image|><|audio>#<audio|>")


@pytest.mark.parametrize(
    ("name", "markers", "turns"),
    [
        ("qwen3omni-audio", "<|vision_start|><|audio_start|>#", [13, 13, 13, 13]),
        pytest.param(
            "qwen25omni-audio", "<|vision_bos|><|audio_bos|>#", [50, 50], marks=pytest.mark.slow
        ),
    ],
)
def test_frames_and_sound_take_turns_in_an_omni_model(tiny, clip, tmp_path, name, markers, turns):
    pair = tiny(name, max_image_tokens=8)
    pair.embedder.encode_video(clip).save(tmp_path / "a.npz")
    soft = vc.SoftTokens.load(tmp_path / "a.npz")
    assert text_of(pair, soft).startswith(markers)
    prompt = pair.model.prompter.prompt(pair.model.tokenize_mm(vc.MEDIA_MARKER, [soft]))
    span = prompt.runs[1]
    runs = np.split(span.is_sound, np.flatnonzero(np.diff(span.is_sound)) + 1)
    assert [len(run) for run in runs[1::2]] == turns
    assert span.positions[0, span.is_sound].tolist() == list(range(sum(turns)))
    np.testing.assert_array_equal(np.array(span.values)[span.is_sound], soft.sound.rows)
    assert pair.ask(clip, "What?", BRIEFLY) == pair.ask(soft, "What?", BRIEFLY)


def test_a_model_that_cannot_hear_is_told_so_and_so_is_the_user(tiny, clip, tmp_path, caplog):
    pair = tiny("qwen3vl", max_image_tokens=8)
    silent = pair.stream(numbered_clip(tmp_path / "a.mp4", 40), "What?", BRIEFLY)
    assert silent.warnings == caplog.messages == []
    for _ in range(2):  # The second comes from the cache.
        reply = pair.stream(clip.read_bytes(), "What?", BRIEFLY)
        assert reply.warnings == [
            "The video data: its sound was left out, as this model can't hear."
        ]
        note = len(pair.model.tokenizer.encode(NO_SOUND))
        assert reply.usage.prompt_tokens == silent.usage.prompt_tokens + note
    assert caplog.messages == reply.warnings * 2


def test_sound_that_is_left_out_on_purpose_is_no_warning(tiny, clip, tmp_path, caplog):
    pair = tiny("qwen3omni-audio", max_image_tokens=8)
    pair.embedder.encode_video(vc.load_video(clip, sound=False)).save(tmp_path / "a.npz")
    soft = vc.SoftTokens.load(tmp_path / "a.npz")
    assert (soft.sound, soft.is_muted, caplog.messages) == (None, True, [])


def test_sound_that_does_not_fit_is_refused_alone_and_left_out_of_a_clip(tiny, tmp_path):
    pair = tiny("qwen3omni-audio", max_image_tokens=8, context_length=300)
    path = write_sound(tmp_path / "a.mkv", tone(30), codec="flac", frames=range(10))
    with pytest.raises(vc.ContextOverflowError, match="vischat transcribe"):
        pair.ask(vc.load_audio(path), "What?")
    long = vc.load_audio(path, end=14)  # More than half of the context.
    assert pair.stream([picture(), long], "What?", BRIEFLY).usage.image_tokens > 14 * 13
    assert "there is room for 1" in pair.stream(path, "What?", BRIEFLY).warnings[0]


def test_each_model_refuses_what_it_has_no_tower_for(tiny, pair_files, clip):
    sound, deaf, blind = vc.Audio(NOISE, 16_000), tiny("qwen3vl"), tiny("qwen3omni-asr")
    assert (deaf.audio_embedder, blind.embedder) == (None, None)
    for attempt in (deaf.ask, deaf.transcribe, deaf.create_chat().add_user_audio):
        with pytest.raises(vc.InvalidInputError, match=r"can't hear.*gemma4-e2b"):
            attempt(sound)
    with pytest.raises(vc.UnsupportedModelError, match="no audio tower"):
        vc.load_audio_embedder(pair_files("qwen3vl")[1])
    with pytest.raises(vc.InvalidInputError, match="only an audio tower"):
        blind.ask(picture())
    with pytest.raises(vc.InvalidInputError, match="qwen3a audio tower"):
        tiny("gemma4uv-audio").ask(blind.audio_embedder.encode_audio(sound))
    assert "no frames" in blind.stream(clip, "What?", BRIEFLY).warnings[0]


def test_an_mmproj_that_sees_is_preferred_to_one_that_only_hears(pair_files, tmp_path):
    decoder, both = (shutil.copy(file, tmp_path) for file in pair_files("qwen3omni-audio"))
    spec = PAIRS["qwen3omni-audio"]
    ears = write_pair(replace(spec, audio=replace(spec.audio, alone=True)), tmp_path / "ears")[1]
    shutil.copy(ears, tmp_path / "mmproj-audio.gguf")
    assert str(vc.load(decoder).require_embedder().file.path) == both


def test_silence_is_named(tiny, tmp_path):
    path = write_sound(tmp_path / "a.wav", np.zeros(8000))
    assert "it is silent" in tiny("gemma4uv-audio").stream(path, "What?", BRIEFLY).warnings[0]
    assert list(tiny("gemma4uv-audio").transcribe(path)) == []


def test_a_transcript_has_the_words_and_times_of_each_audible_piece(tiny, monkeypatch):
    pair = tiny("qwen3omni-asr")
    tokenizer = pair.model.tokenizer
    reply = tokenizer.encode("language English<asr_text>a cat<|im_end|>", special=True)
    script(monkeypatch, reply)
    samples = np.concatenate([np.zeros(41 * 16_000, "f"), tone(4)])
    (piece,) = pair.transcribe(vc.Audio(samples, 16_000))
    assert (piece.start, piece.end, piece.text) == (pytest.approx(20.1), pytest.approx(45), "a cat")

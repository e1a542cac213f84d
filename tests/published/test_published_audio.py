"""Sound through each audio tower at its published widths, and through Whisper's real weights."""

from dataclasses import replace

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import mlx_vischat as vc
from support.published_audio import PROJECTORS, published_audio
from vischat_conformance import sounds
from vischat_conformance.adapters.mlx_vischat import MlxVischat
from vischat_conformance.backend import Sound, to_parts
from vischat_conformance.cases import FORMATS, QUESTION, Case
from vischat_conformance.driver import ignore_layers
from vischat_conformance.pairs import AudioSpec, write_pair
from vischat_conformance.pairs.seeded import Tensor
from vischat_conformance.pairs.tower import tower_metadata
from vischat_conformance.pairs.writer import write_gguf
from vischat_conformance.recording import record
from vischat_conformance.tolerances import PROFILES, logit_errors, row_errors

pytestmark = [pytest.mark.reference, pytest.mark.slow]

WHISPER_NAMES = {
    "model.encoder.layers.": "a.blk.",
    "model.encoder.conv": "a.conv1d.",
    "model.encoder.embed_positions": "a.position_embd",
    "model.encoder.layer_norm": "a.post_ln",
    "self_attn_layer_norm": "ln1",
    "final_layer_norm": "ln2",
    "self_attn.": "attn_",
    "_proj": "",
    "fc1": "ffn_up",
    "fc2": "ffn_down",
}


def assert_agree(spec, files, twins, sound, dtypes):
    """llama.cpp runs the F32 twins. The host kernels run `files`, exactly and with rounding."""
    pytest.importorskip("llama_cpp")
    from vischat_conformance.adapters.llama_cpp import LlamaCpp

    turn = FORMATS[spec.tower.projector].turn(QUESTION, [sound.name])
    reference = LlamaCpp().load(*twins, None, None)
    golden = record(reference, Case(spec.name, "sound", (turn,)), sound.parent, steps=1)
    for dtype in dtypes:
        backend = MlxVischat("host", dtype)
        pair, limits = backend.load(*files, None, None), PROFILES[backend.profile]
        views = pair.encode(Sound(sound), ignore_layers)
        logits = pair.start(ignore_layers).feed(to_parts(golden["tokens"].tolist(), views))
        rows_off = row_errors(views[0].rows, golden["rows"]).max()
        logits_off = logit_errors(logits, golden["logits"]).max()
        print(f"{spec.name}, {sound.name}, {dtype}: rows {rows_off:.3%}, logits {logits_off:.3%}")
        assert rows_off <= limits.rows
        assert logits_off <= limits.logits


@pytest.mark.parametrize("name", sounds.SOUNDS)
@pytest.mark.parametrize("projector", PROJECTORS)
def test_published_widths_agree_with_llama_cpp(tmp_path, projector, name):
    spec = published_audio(projector, most_layers=2)
    files, twins = write_pair(spec, tmp_path), write_pair(spec, tmp_path, twin=True)
    sounds.write_built_in(tmp_path)
    assert_agree(spec, files, twins, tmp_path / name, ("float32", "float16"))
    for file in (*files, *twins):
        file.unlink()


def whisper_tensors():
    weights = load_file(hf_hub_download("openai/whisper-tiny", "model.safetensors"))
    for name, values in weights.items():
        for old, new in WHISPER_NAMES.items():
            name = name.replace(old, new)
        if name.startswith("a."):
            yield name, values[:, None] if "conv1d" in name and values.ndim == 1 else values
    yield "mm.a.fc.weight", np.eye(384)
    yield "mm.a.fc.bias", np.zeros(384)


def test_whisper_tinys_encoder_gives_llama_cpps_rows_for_real_speech(tmp_path, llama_source):
    spec = published_audio("qwen2a", most_layers=4, width=384)
    whisper = AudioSpec(layers=4, width=384, heads=6, ffn=1536, alone=True)
    spec = replace(spec, name="whisper-tiny", audio=whisper)
    files = write_pair(spec, tmp_path)
    tensors = [Tensor(n, v.shape, values=tuple(v.ravel().tolist())) for n, v in whisper_tensors()]
    metadata = tower_metadata(spec) | {"clip.audio.num_mel_bins": 80}
    write_gguf(files[1], metadata, tensors, seed="", types=(), twin=False)
    speech = vc.load_audio(llama_source / "tools/mtmd/test-2.mp3").samples
    sounds.write_wav(tmp_path / "speech.wav", speech.clip(-1, 1))
    assert_agree(spec, files, files, tmp_path / "speech.wav", ("float32",))

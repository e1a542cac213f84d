"""llama.cpp's converter turns each exported checkpoint back into the pair that it came from."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from vischat_conformance.hf import CONVERTERS, write_checkpoint
from vischat_conformance.hf.source import GgufFile
from vischat_conformance.pairs.catalogue import FAMILIES

pytestmark = pytest.mark.backends

NAMES = [spec.name for spec in FAMILIES if spec.tower.projector in CONVERTERS]
AUDIO = ("a.", "mm.a.", "clip.audio.", "clip.has_audio_encoder")
NOT_CARRIED = (
    "GGUF.",
    "general.",
    "tokenizer.ggml.scores",  # the converter gives every added token the same one
    "tokenizer.ggml.token_type",  # it marks <unk> and </s> by rules of its own
    "tokenizer.ggml.add_space_prefix",  # byte-level BPE ignores it
)
# Keys that a pair gets wrong on purpose, or that the converter or transformers overrules.
ODD_KEYS = {
    "qwen25omni": {"clip.vision.feed_forward_length"},
    "qwen3omni": {"qwen3vlmoe.expert_shared_feed_forward_length", "tokenizer.ggml.bos_token_id"},
    "gemma4e": {"gemma4.attention.sliding_window_pattern"},
}


@pytest.fixture(scope="module")
def converted(pair_files, llama_source, tmp_path_factory):
    root, jobs = tmp_path_factory.mktemp("checkpoints"), []
    for name in NAMES:
        decoder, mmproj = pair_files(name)
        write_checkpoint(decoder, mmproj, root / name)
        jobs.append(f"{root / name}={GgufFile(decoder).keys.get('tokenizer.ggml.pre')}")
    script = Path(__file__).with_name("convert_back.py")
    subprocess.run([sys.executable, script, llama_source, *jobs], check=True)
    return root


@pytest.fixture(params=[0, 1], ids=["decoder", "mmproj"])
def both(request, name, converted, pair_files):
    back = converted / name / ("decoder.gguf", "mmproj.gguf")[request.param]
    return GgufFile(pair_files(name)[request.param]), GgufFile(back)


@pytest.mark.parametrize("name", NAMES)
def test_the_tensors_come_back(name, both):
    want, got = ({n: a for n, a in f.tensors.items() if not n.startswith(AUDIO)} for f in both)
    assert got.keys() == want.keys()
    for tensor, values in want.items():
        if name == "gemma3" and tensor == "mm.input_projection.weight":
            values = values.astype(np.float16).astype(np.float32)  # the converter insists
        if tensor.endswith(("norm.weight", "ssm_a")):  # through w - 1 + 1, or exp(log(a))
            np.testing.assert_allclose(
                got[tensor], values, 3e-7, 1.2e-7, err_msg=tensor, strict=True
            )
        else:
            np.testing.assert_array_equal(got[tensor], values, err_msg=tensor, strict=True)


@pytest.mark.parametrize("name", NAMES)
def test_the_keys_come_back(name, both):
    original, back = both
    want = {
        key: value
        for key, value in original.keys.items()
        if not key.startswith(AUDIO + NOT_CARRIED) and key not in ODD_KEYS.get(name, ())
    }
    assert {key: back.keys.get(key) for key in want} == want

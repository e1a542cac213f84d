"""`export --format hf`. The round trip through llama.cpp's converter is in tests/backends."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file
from sentencepiece import SentencePieceProcessor

from vischat_conformance import ConformanceError, Suite
from vischat_conformance.hf import CONVERTERS, write_checkpoint
from vischat_conformance.hf.source import GgufFile
from vischat_conformance.pairs import PAIRS, build_pair, write_pair
from vischat_conformance.pairs.catalogue import FAMILIES

FILES = {
    "model.safetensors",
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
}


def exported(files, folder):
    write_checkpoint(*files, folder)
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    "name", [spec.name for spec in FAMILIES if spec.tower.projector in CONVERTERS]
)
def test_a_checkpoint_has_its_files_and_every_weight(name, pair_files, tmp_path):
    tensors = exported(pair_files(name), tmp_path)
    assert {path.name for path in tmp_path.iterdir()} - {"tokenizer.model"} == FILES
    left_out = ("rope_freqs",) if name == "gemma4uv" else ("rope_freqs", "a.", "mm.a.")
    assert sum(array.size for array in tensors.values()) == sum(
        array.size
        for file in pair_files(name)
        for tensor, array in GgufFile(file).tensors.items()
        if not tensor.startswith(left_out)
    )


def test_the_command_lists_each_checkpoint_and_imports_no_torch(tmp_path):
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None, mlx=None)\n"
        "from vischat_conformance.cli import main; main()"
    )
    words = ["export", tmp_path, "qwen3vl/wide", "smolvlm/wide", "--format", "hf"]
    subprocess.run([sys.executable, "-c", program, *words], check=True)
    cases = json.loads((tmp_path / "cases.json").read_text())["cases"]
    configs = [json.loads((tmp_path / c["checkpoint"] / "config.json").read_text()) for c in cases]
    assert [config["model_type"] for config in configs] == ["qwen3_vl", "smolvlm"]


def test_a_pair_with_no_layout_is_exported_without_a_checkpoint(command, tmp_path):
    cases = ("llava/tiny", "gemma3-yarn/wide")
    assert command("export", tmp_path, *cases, "--format", "hf").exit_code == 0
    listed = json.loads((tmp_path / "cases.json").read_text())["cases"]
    assert ["checkpoint" in case for case in listed] == [False, False]


def test_an_unknown_format_is_wrong_usage(command, tmp_path):
    assert command("export", tmp_path, "--format", "onnx").exit_code == 2


def test_the_sentencepiece_model_gives_llama_cpps_tokens(pair_files, tmp_path):
    write_checkpoint(*pair_files("gemma3"), tmp_path)
    suite = Suite()
    case = suite.case("gemma3/text-only")
    text = case.turns[0].text.removeprefix("<start_of_turn>").partition("<end_of_turn>")[0]
    got = SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode(text)
    assert len(got) > 30
    assert got == suite.golden(case)["tokens"][2 : 2 + len(got)].tolist()


def test_quantised_weights_are_written_as_their_values(pair_files, tmp_path):
    got = exported(pair_files("qwen25vl-q5_0"), tmp_path / "quantised")
    spec = PAIRS["qwen25vl-q5_0"]
    assert spec.tensor_types
    want = exported(build_pair(spec.name, tmp_path, twin=True), tmp_path / "float")
    np.testing.assert_equal(got, want)


def test_old_files_get_the_published_names_and_shapes(pair_files, tmp_path):
    """The old pair has a fused QKV, swapped FFN names and no output matrix of its own."""
    old, new = (
        {tensor: array.shape for tensor, array in exported(pair_files(n), tmp_path / n).items()}
        for n in ("qwen25vl-legacy", "qwen25vl")
    )
    del new["lm_head.weight"]
    assert old == new


def test_a_pair_that_no_config_describes_is_refused(tmp_path):
    spec = PAIRS["gemma4e-narrow"]
    odd = replace(spec, decoder=replace(spec.decoder, shared_ffn=3 * spec.decoder.ffn))
    with pytest.raises(ConformanceError, match="twice as wide"):
        write_checkpoint(*write_pair(odd, tmp_path), tmp_path / "checkpoint")
    assert not (tmp_path / "checkpoint").exists()

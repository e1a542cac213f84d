"""PEFT adapters go through llama.cpp's converter, and then give llama.cpp's logits here."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mlx_vischat as vc
from support.adapters import llama_cpp_logits, random_pair
from support.engine import logit_gap, logits_after
from vischat_conformance.hf import CONVERTERS, write_checkpoint
from vischat_conformance.pairs.catalogue import FAMILIES
from vischat_conformance.tolerances import PROFILES

pytestmark = pytest.mark.reference

NAMES = [spec.name for spec in FAMILIES if spec.tower.projector in CONVERTERS]
# llama.cpp refuses the converter's Qwen3.5 adapters on a base whose projections are fused.
NAMES[NAMES.index("qwen35")] = "qwen35-mtp"
TARGET = re.compile(
    r"(?!.*vis[iu]).*layers\.\d+\.(self_attn|mlp|linear_attn|mlp.shared_expert)\.\w*proj\w*\.weight"
)
TOKENS = list(range(30, 70))
CONVERT_ALL = """
import runpy, sys
source, *folders = sys.argv[1:]
sys.path.insert(0, source)
for folder in folders:
    sys.argv[1:] = [f"{folder}/peft", "--base", folder, "--outfile", f"{folder}/lora.gguf"]
    runpy.run_path(f"{source}/convert_lora_to_gguf.py", run_name="__main__")
"""


@pytest.fixture(scope="module")
def converted(pair_files, llama_source, tmp_path_factory):
    python = os.environ.get("TORCH_PYTHON", sys.executable)
    if subprocess.run([python, "-c", "import torch"], capture_output=True).returncode:
        pytest.skip("the converter needs torch; name a Python that has it in TORCH_PYTHON")
    root, random = tmp_path_factory.mktemp("adapters"), np.random.default_rng(0)
    for name in NAMES:
        write_checkpoint(*pair_files(name), root / name)
        if name.startswith("qwen35"):  # The converter needs this key, which published ones have.
            config = json.loads((path := root / name / "config.json").read_text())
            config["text_config"]["mtp_num_hidden_layers"] = 1
            path.write_text(json.dumps(config))
        factors = {
            f"base_model.model.{key.removesuffix('.weight')}.lora_{side}.weight": values
            for key, weight in load_file(root / name / "model.safetensors").items()
            if TARGET.fullmatch(key)
            for side, values in zip("AB", random_pair(random, weight.shape, 0.2), strict=True)
        }
        (peft := root / name / "peft").mkdir()
        save_file(factors, peft / "adapter_model.safetensors")
        (peft / "adapter_config.json").write_text(json.dumps({"lora_alpha": 6}))
    folders = [root / name for name in NAMES]
    subprocess.run([python, "-c", CONVERT_ALL, llama_source, *folders], check=True)
    return root


@pytest.mark.parametrize("name", NAMES)
def test_a_converted_adapter_gives_llama_cpps_logits(converted, pair_files, name):
    files, lora = pair_files(name), (converted / name / "lora.gguf", 0.8)
    expected = llama_cpp_logits(files, [lora], TOKENS)
    assert logit_gap(llama_cpp_logits(files, [], TOKENS), expected) > 0.1
    for kernels in ("host", "mlx"):
        model = vc.load_model(files[0], kernels=kernels, dtype="float32", lora=lora)
        assert logit_gap(logits_after(model, [TOKENS]), expected) < PROFILES["float32"].logits

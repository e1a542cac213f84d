"""The default model, quantised by llama.cpp, on the packed path."""

import re

import numpy as np
import pytest

import mlx_vischat as vc
from mlx_vischat.bench.benchmark import SAMPLE_PICTURE
from mlx_vischat.hub.resolve import DEFAULT_MODEL, resolve_pair
from mlx_vischat.kernels.host.matrices import PackedMatrix
from support.full_size import quantise
from vischat_conformance.tolerances import PROFILES

pytestmark = [pytest.mark.real, pytest.mark.reference]


@pytest.mark.parametrize("label", ["Q4_K_M", "Q8_0"])
def test_the_quantised_default_model_describes_the_photograph(tmp_path, label):
    pytest.importorskip("llama_cpp")
    found = resolve_pair(DEFAULT_MODEL, None)
    decoder = quantise(found.decoder, tmp_path / "quantised.gguf", label)
    pair = vc.load(decoder, found.mmproj, kernels="host", max_image_tokens=64)
    down = pair.model.decoder.blocks[0].ffn.dense.down.matrix
    assert isinstance(down, PackedMatrix) and down.tensors[0].type.name.startswith("Q")
    assert not down.tensors[0].data.flags.owndata

    soft = pair.embedder.encode_image(SAMPLE_PICTURE)
    description = pair.ask(soft, "Describe this photograph briefly.", max_tokens=40)
    print(label, description)
    assert re.search(r"\bcat\b", description) and re.search(r"\b(eyes|fur|face)\b", description)

    def decoded_logits(model):
        session = model.create_session()
        session.eval(model.tokenizer.encode(description)[:-1])
        session.eval(model.tokenizer.encode(description)[-1:])
        return np.array(session.logits)

    exact = decoded_logits(vc.load_model(decoder, kernels="host", dtype="float32"))
    gap = np.abs(decoded_logits(pair.model) - exact).max() / exact.std()
    print(label, "largest logit error, in standard deviations:", gap)
    assert gap < PROFILES["quantised"].logits

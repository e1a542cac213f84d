"""An adapter gives what its base gives with the products merged in."""

import json
import zipfile

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlx_vischat as vc
from mlx_vischat.kernels.host.build import NO_LOOPS
from mlx_vischat.weights.gguf_file import GGUFFile
from support.adapters import random_pair, seeded_factors, write_lora, write_merged
from support.engine import KERNELS, assert_same_logits, logit_gap, logits_after

TOKENS = list(range(30, 70))


def logits(decoder, kernels="host", **options):
    """After a prompt, and after one more token, which takes the paths for few rows."""
    session = vc.load_model(decoder, kernels=kernels, dtype="float32", **options).create_session()
    session.eval(TOKENS)
    first = session.logits
    session.eval([31])
    return mx.concatenate([first, session.logits])


@pytest.mark.parametrize(
    "name", ["gemma4moe-q4_k", "qwen35-q4_k", "qwen25vl-legacy", "qwen3vl-lossy", "gemma4e-narrow"]
)
def test_two_scaled_adapters_equal_the_merged_model(pair_files, tmp_path, monkeypatch, name):
    decoder = pair_files(name)[0]
    one, two = seeded_factors(decoder), seeded_factors(decoder, 1, kinds=("attn_k", "ffn_up"))
    lora = [
        write_lora(tmp_path / "one.gguf", decoder, one),
        (write_lora(tmp_path / "two.gguf", decoder, two, alpha=6), -0.5),
    ]
    changes = {tensor: b @ a for tensor, (a, b) in one.items()}
    for tensor, (a, b) in two.items():
        changes[tensor] += -0.5 * 6 / b.shape[-1] * (b @ a)
    expected = logits(write_merged(tmp_path / "merged.gguf", decoder, changes))
    assert logit_gap(logits(decoder), expected) > 0.3
    for kernels in KERNELS:
        assert_same_logits(logits(decoder, kernels, lora=lora), expected)
    monkeypatch.setenv("VISCHAT_HOST_LOOPS", NO_LOOPS)
    assert_same_logits(logits(decoder, lora=lora), expected)


@pytest.mark.parametrize("kernels", KERNELS)
def test_embeddings_and_the_output_take_adapters(pair_files, tmp_path, kernels):
    decoder, random = pair_files("smolvlm-q8_0")[0], np.random.default_rng(0)
    shape = GGUFFile(decoder).tensors["output.weight"].shape
    (a, b), output = random_pair(random, shape, gain=4), random_pair(random, shape)
    factors = {"token_embd": (b, a.T.copy()), "output": output}
    lora = write_lora(tmp_path / "a.gguf", decoder, factors)
    changes = {"token_embd": b @ a, "output": output[1] @ output[0]}
    merged = write_merged(tmp_path / "merged.gguf", decoder, changes)
    assert_same_logits(logits(decoder, kernels, lora=lora), logits(merged))
    schema = {"yes": {"type": "boolean", "description": "Is it?"}}
    adapted, expected = (
        vc.load(file, kernels=kernels, dtype="float32", **options).decide(schema, "Hm")
        for file, options in ((decoder, {"lora": lora}), (merged, {}))
    )
    probabilities = expected["fields"]["yes"]["probabilities"]
    assert adapted["fields"]["yes"]["probabilities"] == pytest.approx(probabilities, abs=1e-3)


def test_an_adapter_of_tied_embeddings_leaves_the_output_alone(pair_files, tmp_path):
    decoder = pair_files("qwen3vl")[0]
    shape = GGUFFile(decoder).tensors["token_embd.weight"].shape
    a, b = random_pair(np.random.default_rng(0), shape)
    lora = write_lora(tmp_path / "a.gguf", decoder, {"token_embd": (b, a.T.copy())})
    base, adapted = (vc.load_model(decoder, dtype="float32", lora=one) for one in (None, lora))
    session = base.create_session()
    session.eval_embd(np.array(base.embed_text_rows(TOKENS))[:, : shape[1]] + (b @ a)[TOKENS])
    assert_same_logits(logits_after(adapted, [TOKENS]), session.logits)


@pytest.mark.parametrize(
    ("name", "fused", "parts"),
    [
        ("qwen35", "attn_qkv_gate", {"attn_qkv": 320, "attn_gate": 192}),
        ("qwen35", "ssm_beta_alpha", {"ssm_beta": 6, "ssm_alpha": 6}),
        ("qwen25vl-legacy", "attn_qkv", {"attn_q": 64, "attn_k": 32, "attn_v": 32}),
        ("qwen25vl", "attn_qkv", {"attn_q": 64, "attn_k": 32, "attn_v": 32}),
        ("qwen35moe-routing", "ffn_gate_up_exps", {"ffn_gate_exps": 32, "ffn_up_exps": 32}),
    ],
)
def test_an_adapter_need_not_be_fused_as_its_base_is(pair_files, tmp_path, name, fused, parts):
    decoder = pair_files(name)[0]
    tensors = GGUFFile(decoder).tensors
    stored = tensors.get(f"blk.0.{fused}.weight") or tensors["blk.0.attn_q.weight"]
    *stack, _, inputs = stored.shape
    a, b = random_pair(np.random.default_rng(0), (*stack, sum(parts.values()), inputs), gain=1)
    pieces = np.split(b, np.cumsum([*parts.values()])[:-1], axis=-2)
    apart = {f"blk.0.{part}": (a, piece.copy()) for part, piece in zip(parts, pieces, strict=True)}
    whole = logits(
        decoder, lora=write_lora(tmp_path / "a.gguf", decoder, {f"blk.0.{fused}": (a, b)})
    )
    assert logit_gap(logits(decoder), whole) > 0.01
    assert_same_logits(logits(decoder, lora=write_lora(tmp_path / "b.gguf", decoder, apart)), whole)


def test_a_quantised_base_is_not_expanded(pair_files, tmp_path):
    decoder = pair_files("qwen3vl-lossy")[0]
    lora = write_lora(tmp_path / "a.gguf", decoder, seeded_factors(decoder))
    base, adapted = (
        dict(tree_flatten(vc.load_model(decoder, kernels="mlx", lora=one).decoder.parameters()))
        for one in (None, lora)
    )
    kept = {name.replace(".base", ""): a.nbytes for name, a in adapted.items() if name[-2] != "."}
    assert kept == {name: array.nbytes for name, array in base.items()}


A, B = np.ones((2, 64), np.float32), np.ones((64, 2), np.float32)
Q = "blk.0.attn_q"


@pytest.mark.parametrize(
    ("factors", "options", "error", "cause"),
    [
        ({Q: (A[:, :48], B)}, {}, vc.PairMismatchError, r"blk.0.attn_q.weight .* \[64, 64\]"),
        ({Q: (A[:1], B)}, {}, vc.PairMismatchError, "blk.0.attn_q.weight"),
        ({"blk.9.attn_q": (A, B)}, {}, vc.PairMismatchError, "blk.9.attn_q.weight"),
        ({"v.blk.0.attn_q": (A, B)}, {}, vc.PairMismatchError, "v.blk.0.attn_q.weight"),
        ({Q: (A, B)}, {"keys": {"general.architecture": "gemma3"}}, vc.PairMismatchError, "gemma3"),
        ({}, {"extra": {f"{Q}.weight.lora_a": A}}, vc.ModelFileError, "attn_q.weight.lora_b"),
        ({Q: (A, B)}, {"extra": {f"{Q}.bias": A}}, vc.ModelFileError, "attn_q.bias"),
        ({Q: (A * np.nan, B)}, {}, vc.ModelFileError, "NaN"),
        ({}, {}, vc.ModelFileError, "no LoRA tensors"),
        ({Q: (A, B)}, {"keys": {"general.type": "model"}}, vc.ModelFileError, "not an adapter"),
        ({Q: (A, B)}, {"keys": {"adapter.type": "ia3"}}, vc.UnsupportedModelError, "ia3"),
        (
            {Q: (A, B)},
            {"keys": {"adapter.alora.invocation_tokens": [3]}},
            vc.UnsupportedModelError,
            "aLoRA",
        ),
    ],
)
def test_a_wrong_adapter_is_refused(pair_files, tmp_path, factors, options, error, cause):
    decoder = pair_files("smolvlm")[0]
    with pytest.raises(error, match=cause):
        vc.load_model(decoder, lora=write_lora(tmp_path / "a.gguf", decoder, factors, **options))


@pytest.fixture
def lora(pair_files, tmp_path):
    decoder = pair_files("smolvlm")[0]
    return write_lora(tmp_path / "style.gguf", decoder, seeded_factors(decoder))


def test_wrong_arguments_are_named(pair_files, lora):
    decoder = pair_files("smolvlm")[0]
    for given in (3, [(lora, "0.5")], (lora, float("nan")), {lora: 1}):
        with pytest.raises(vc.InvalidInputError, match="lora holds"):
            vc.load_model(decoder, lora=given)
    for files in ((lora,), (decoder, lora)):
        with pytest.raises(vc.PairMismatchError, match="is an adapter, not a model"):
            vc.load(*files)


def test_the_key_follows_content_and_scale_and_not_the_name(pair_files, lora, tmp_path):
    decoder = pair_files("smolvlm")[0]
    (copy := tmp_path / "copy.gguf").write_bytes(lora.read_bytes())
    other = write_lora(tmp_path / "other.gguf", decoder, seeded_factors(decoder, 1))

    def key(given):
        return vc.load_model(decoder, lora=given).adapter_key

    assert key(None) == key([]) == key((lora, 0)) == ""
    assert key(lora) == key([(str(copy), 1)])
    assert len({key(given) for given in (None, lora, other, (lora, 0.5), [lora, other])}) == 5


def test_a_saved_chat_opens_only_with_its_adapters(tiny, pair_files, lora, tmp_path):
    adapted = vc.load(*pair_files("smolvlm"), lora=lora)
    chat = adapted.create_chat()
    chat.add_user("Hello")
    chat.save(path := tmp_path / "chat.vischat")
    assert json.loads(zipfile.ZipFile(path).read("chat.json"))["adapters"] == ["style.gguf:1"]
    adapted.load_chat(path)
    with pytest.raises(vc.PairMismatchError, match=r"style\.gguf:1"):
        tiny("smolvlm").load_chat(path)

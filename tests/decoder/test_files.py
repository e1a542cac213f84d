"""Which decoder files load, and what the others are told."""

from dataclasses import replace

import numpy as np
import pytest

import mlx_vischat as vc
from mlx_vischat.decoder.cache import Cache
from mlx_vischat.decoder.config import read_config
from mlx_vischat.decoder.model import Decoder
from mlx_vischat.kernels import select_kernels
from mlx_vischat.weights.gguf_file import GGUFFile, TensorInfo
from mlx_vischat.weights.loader import Weights
from support.engine import KERNELS, assert_same_logits, logit_gap
from support.passes import feed, fresh_logits, random_tokens, run, segment


@pytest.mark.parametrize(
    ("metadata", "error", "message"),
    [
        ({"general.architecture": "qwen4exp"}, vc.UnsupportedModelError, "Qwen3.8-Flash-Next"),
        ({"prism.hadamard.version": 1}, vc.UnsupportedModelError, "Hadamard-rotated"),
        ({"qwen35.ssm.group_count": 4}, vc.ModelFileError, "4 key heads and 6 value heads"),
        ({"qwen35.ssm.inner_size": 100}, vc.ModelFileError, "inner size of 100"),
        ({"qwen35.nextn_predict_layers": 8}, vc.ModelFileError, "claims 8 layers"),
        ({"qwen35.attention.shared_kv_layers": 1}, vc.ModelFileError, "among recurrent layers"),
    ],
)
def test_a_file_that_cannot_run_is_refused_by_name(pair_files, metadata, error, message):
    file = GGUFFile(pair_files("qwen35")[0])
    file.metadata = {**file.metadata, **metadata}
    with pytest.raises(error, match=message):
        read_config(file)


def test_a_file_with_only_an_mtp_block_is_refused(pair_files):
    file = GGUFFile(pair_files("qwen35-mtp")[0])
    file.tensors = {name: one for name, one in file.tensors.items() if name.startswith("blk.4.")}
    with pytest.raises(vc.UnsupportedModelError, match="only a multi-token prediction"):
        read_config(file)


def changed_decoder(path, kernels, change):
    """`change` edits a dict of the file's tensors as floats."""
    file = GGUFFile(path)
    values = {name: tensor.floats() for name, tensor in file.tensors.items()}
    change(values)
    file.tensors = {name: replace(TensorInfo.of(one), name=name) for name, one in values.items()}
    return Decoder(Weights(file, select_kernels(kernels, "float32")), read_config(file))


def fuse_the_delta_net(values):
    for fused, parts in (
        ("attn_qkv_gate", "attn_qkv attn_gate"),
        ("ssm_beta_alpha", "ssm_beta ssm_alpha"),
    ):
        stored = [values.pop(f"blk.0.{part}.weight") for part in parts.split()]
        values[f"blk.0.{fused}.weight"] = np.concatenate(stored)


def move_factors_into_scales(values):
    for name, factor in (("attn_k", 4), ("attn_v", 8), ("ffn_up", 2), ("ffn_down", 4)):
        values[f"blk.0.{name}.weight"] = values[f"blk.0.{name}.weight"] / factor
        values[f"blk.0.{name}.scale"] = np.array([factor], np.float32)


def fuse_qkv_with_unused_keys(values):
    for block in ("blk.0", "blk.4"):
        stored = [values.pop(f"{block}.attn_{part}.weight") for part in "qkv"]
        values[f"{block}.attn_qkv.weight"] = np.concatenate(stored)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen35moe", fuse_the_delta_net),
        ("qwen25vl", move_factors_into_scales),
        ("gemma4e-narrow", fuse_qkv_with_unused_keys),
    ],
)
def test_another_way_to_store_the_same_weights(decoders, pair_files, name, change, kernels):
    changed, tokens = changed_decoder(pair_files(name)[0], kernels, change), random_tokens(9)
    assert_same_logits(fresh_logits(changed, tokens), fresh_logits(decoders(name), tokens))


@pytest.mark.parametrize("name", ["qwen3vl", "gemma4e", "qwen35"])
def test_the_configs_cache_size_is_what_a_cache_takes(decoders, monkeypatch, name):
    monkeypatch.setattr("mlx_vischat.decoder.state.GROWTH_ROWS", 0)
    decoder = decoders(name, "mlx", "half")
    cache = Cache(decoder)
    for tokens in (random_tokens(39), [30]):
        feed(decoder, cache, tokens)
    assert cache.nbytes == decoder.config.cache_bytes(40, decoder.kernels)


@pytest.mark.parametrize("name", ["qwen25vl", "qwen3omni", "qwen35"])
def test_fractional_times_are_not_rounded(decoders, name):
    def logits(kernels, times):
        decoder = decoders(name, kernels)
        rows = segment(Cache(decoder), random_tokens(8))
        positions = np.stack([times, *rows.positions[1:]])
        return run(decoder, [replace(rows, positions=positions)])[0]

    times = np.arange(8) * 2.45
    assert_same_logits(logits("mlx", times), logits("host", times))
    assert logit_gap(logits("mlx", times), logits("mlx", np.floor(times))) > 0.01
    assert_same_logits(logits("mlx", np.floor(times) + 1e-6), logits("mlx", np.floor(times)))

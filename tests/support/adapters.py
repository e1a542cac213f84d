"""Adapter files with seeded factors, and the same changes merged into a copy of the base."""

import numpy as np
import pytest
from gguf import GGUFReader, GGUFWriter

from mlx_vischat.weights.gguf_file import GGUFFile
from vischat_conformance.driver import ignore_layers


def seeded_factors(decoder, seed=0, gain=0.3, kinds=("attn_", "ffn_", "ssm_", "inp_gate", "proj")):
    """A and B, of many ranks, for every matrix of a block whose name starts like one of `kinds`."""
    random, factors = np.random.default_rng(seed), {}
    for name, tensor in GGUFFile(decoder).tensors.items():
        name, kind = name.removesuffix(".weight"), name.split(".")[-2]
        is_matrix = len(tensor.shape) > 1 and "conv" not in kind
        if is_matrix and name.startswith("blk.") and kind.startswith(kinds):
            factors[name] = random_pair(random, tensor.shape, gain)
    return factors


def random_pair(random, shape, gain=0.3):
    *stack, outputs, inputs = shape
    rank = int(random.integers(1, 12))
    a = random.standard_normal((*stack, rank, inputs), np.float32) * inputs**-0.5
    return a, random.standard_normal((*stack, outputs, rank), np.float32) * gain * rank**-0.5


def write_lora(path, decoder, factors, alpha=0.0, keys=(), extra=()):
    """`keys` replace or add to the metadata, and `extra` are further tensors."""
    keys = {"general.type": "adapter", "adapter.type": "lora", **dict(keys)}
    keys.setdefault("adapter.lora.alpha", float(alpha))
    tensors = {
        f"{name}.weight.lora_{side}": values
        for name, pair in factors.items()
        for side, values in zip("ab", pair, strict=True)
    }
    architecture = keys.pop("general.architecture", GGUFFile(decoder).architecture)
    writer = GGUFWriter(path, architecture)
    for key, value in keys.items():
        add = {str: writer.add_string, float: writer.add_float32, list: writer.add_array}
        add[type(value)](key, value)
    return _finish(writer, tensors | dict(extra))


def write_merged(path, decoder, changes):
    """The decoder in F32, with `changes[name]` added to each named matrix."""
    file = GGUFFile(decoder)
    writer = GGUFWriter(path, file.architecture)
    for key, field in GGUFReader(decoder).fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    tensors = {name: tensor.floats() for name, tensor in file.tensors.items()}
    for name, change in changes.items():
        # A file's own scale multiplies a matrix, and not its LoRA.
        scale = tensors.get(f"{name}.scale", np.ones(1)) if "_exps" in name else np.ones(1)
        change = change / scale.reshape(-1, *[1] * (change.ndim - 1))
        tensors[f"{name}.weight"] = (tensors[f"{name}.weight"] + change).astype(np.float32)
    return _finish(writer, tensors)


def _finish(writer, tensors):
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    path = writer.path
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def llama_cpp_logits(files, adapters, tokens):
    """The last token's, with these (path, scale)."""
    pytest.importorskip("llama_cpp")
    from vischat_conformance.adapters.llama_cpp import LlamaCpp

    pair = LlamaCpp().load(*files, None, None, adapters)
    return np.array(pair.start(ignore_layers).feed([tokens]))

"""Tiny draft heads, and llama.cpp's logits for them.

`python tests/support/draft_heads.py` dumps those logits again. It needs llama-cpp-python.
"""

import ctypes
import tempfile
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from vischat_conformance.pairs import PAIRS, write_pair
from vischat_conformance.pairs.decoder import decoder_metadata, decoder_tensors
from vischat_conformance.pairs.seeded import matrix
from vischat_conformance.pairs.writer import write_gguf

GOLDEN = Path(__file__).with_name("draft_heads.npz")
HEADS = ("qwen35-mtp", "qwen35moe-routing", "qwen35-own-tables", "gemma4e", "gemma4uv")
# The prompt is longer than Gemma's windows. The head guesses after it, and again after the reply.
BEFORE, GRID, AFTER = list(range(40, 70)), (5, 4), list(range(80, 92))
REPLY, LAST, GUESSES = [100, 101, 102, 103, 104], 105, 3


def picture_rows(width):
    return np.random.default_rng(0).normal(size=(GRID[0] * GRID[1], width)).astype(np.float32)


def write_with_head(name, folder):
    """The decoder's, the mmproj's and the head's files, in one folder."""
    spec = PAIRS["qwen35-mtp" if name == "qwen35-own-tables" else name]
    if name == "qwen35-own-tables":
        spec = replace(spec, name=name)
    if name == "gemma4e":  # As in published models, the last layer is global.
        spec = replace(spec, decoder=replace(spec.decoder, layers=6, shared_layers=3))
    decoder, mmproj = write_pair(spec, folder)
    target = spec.decoder
    if name == "qwen35-own-tables":
        tensors = list(decoder_tensors(target))
        tables = [
            f"blk.{target.layers}.nextn.{n}.weight" for n in ("embed_tokens", "shared_head_head")
        ]
        tensors = [one for one in tensors if "shared_head_norm" not in one.name]
        tensors += [matrix(table, *tensors[0].shape) for table in tables]
        _write(decoder, decoder_metadata(target) | dict(target.metadata), tensors)
    if target.arch != "gemma4":
        return decoder, mmproj, decoder
    _write_assistant(head := folder / f"mtp-{name}.gguf", target)
    return decoder, mmproj, head


def _write_assistant(path, target):
    own = replace(
        target, layers=3, global_every=3, width=32, ffn=48, shared_layers=3, shared_ffn=48,
        junk_shared_kv=False, per_layer_width=0, soft_cap=0,
    )  # fmt: skip
    keys = {
        key.replace("gemma4.", "gemma4-assistant."): value
        for key, value in decoder_metadata(own).items()
    }
    keys |= {
        "general.architecture": "gemma4-assistant",
        "gemma4-assistant.embedding_length_out": target.width,
        "gemma4-assistant.nextn_predict_layers": own.layers,
    }
    projections = [
        matrix("nextn.pre_projection.weight", own.width, 2 * target.width),
        matrix("nextn.post_projection.weight", target.width, own.width),
    ]
    _write(path, keys, chain(decoder_tensors(own), projections))


def _write(path, keys, tensors):
    write_gguf(path, keys, tensors, seed=path.name, types=(), twin=False)


def reference_logits(name, folder):
    """[2, GUESSES, vocabulary], by the steps of `draft-mtp` in common/speculative.cpp."""
    import llama_cpp as llama
    from llama_cpp import llama_cpp_ext as ext

    decoder, _, head = write_with_head(name, folder)
    has_own_cache = head == decoder
    llama.llama_backend_init()
    options = llama.llama_model_default_params()
    options.load_mtp = True
    models = [llama.llama_model_load_from_file(bytes(path), options) for path in (decoder, head)]
    width = llama.llama_model_n_embd(models[0])
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(models[0]))

    def context(model, other=None):
        params = llama.llama_context_default_params()
        params.n_ctx, params.n_threads, params.n_threads_batch = 256, 1, 1
        params.type_k = params.type_v = llama.GGML_TYPE_F32
        params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        if other:
            params.ctx_type, params.ctx_other = llama.LLAMA_CONTEXT_TYPE_MTP, other
        made = llama.llama_init_from_model(model, params)
        ext.llama_set_embeddings_nextn(made, True, True)
        return made

    def embd(row):
        return llama.llama_embd(row.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, width)

    def run(ctx, inputs, positions, states=None):
        """Each row's output, and the last row's logits."""
        batch = llama.llama_batch_ext_init(ctx)
        for index, (row, position) in enumerate(zip(inputs, positions, strict=True)):
            if isinstance(row, int):
                llama.llama_batch_ext_add_token(batch, 0, row)
            else:
                llama.llama_batch_ext_add_embd(batch, 0, embd(row))
            axes = position if isinstance(position, tuple) else (position,) * 3
            llama.llama_batch_ext_set_pos(batch, index, (llama.llama_pos * 4)(*axes, 0))
            llama.llama_batch_ext_set_output_logits(batch, index, True)
            assert states is None or llama.llama_batch_ext_set_embd_state(
                batch, index, embd(states[index])
            )
        assert llama.llama_process(ctx, llama.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
        llama.llama_batch_ext_free(batch)
        outputs = [ext.llama_get_embeddings_nextn_ith(ctx, i)[:width] for i in range(len(inputs))]
        logits = llama.llama_get_logits_ith(ctx, -1)[:vocabulary]
        return np.array(outputs, np.float32), np.array(logits, np.float32)

    target = context(models[0])
    drafter = context(models[1], target)
    hidden, position, results = np.zeros((1, width), np.float32), 0, []
    for inputs, pending in (
        (BEFORE, None),
        (picture_rows(width), None),
        (AFTER, REPLY[0]),
        (REPLY, LAST),
    ):
        positions, advance = [position + i for i in range(len(inputs))], len(inputs)
        if has_own_cache and not isinstance(inputs, list):  # M-RoPE: time, row and column.
            cells = (divmod(i, GRID[0]) for i in range(len(inputs)))
            positions = [(position, position + y, position + x) for y, x in cells]
            advance = max(GRID)
        outputs, _ = run(target, inputs, positions)
        if has_own_cache:
            run(drafter, inputs, positions, np.vstack([hidden, outputs[:-1]]))
        hidden, position = outputs[-1:], position + advance
        if pending is not None:
            token, state = pending, hidden
            for depth in range(GUESSES):
                state, logits = run(drafter, [token], [position + depth * has_own_cache], state)
                token = int(logits.argmax())
                results.append(logits)
            if has_own_cache:
                llama.llama_memory_seq_rm(llama.llama_get_memory(drafter), 0, position, -1)
    for made in (drafter, target):
        llama.llama_free(made)
    for model in models:
        llama.llama_model_free(model)
    return np.reshape(results, (2, GUESSES, vocabulary))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(GOLDEN, **{name: reference_logits(name, Path(scratch, name)) for name in HEADS})

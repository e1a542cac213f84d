"""Time llama.cpp through llama-cpp-python, with its default cache and attention, on every core."""

from __future__ import annotations

import ctypes
import json
import os
import resource
import sys
from time import perf_counter
from typing import Any

import llama_cpp as llama
import numpy as np
from llama_cpp import mtmd_cpp as mtmd

_BATCH = 2048
_CONTEXT = 8192
_ALL_LAYERS = 999


class LlamaCpp:
    def __init__(self, job: dict[str, Any]) -> None:
        threads = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
        llama.llama_backend_init()
        loading = llama.llama_model_default_params()
        loading.n_gpu_layers = _ALL_LAYERS
        self.model = llama.llama_model_load_from_file(os.fsencode(job["decoder"]), loading)
        text = llama.llama_context_default_params()
        text.n_ctx, text.n_batch = _CONTEXT, _BATCH
        text.n_ubatch = max(text.n_ubatch, job["longest_span"])
        text.n_threads = text.n_threads_batch = threads
        self.context = self.model and llama.llama_init_from_model(self.model, text)
        vision = mtmd.mtmd_context_params_default()
        vision.n_threads, vision.print_timings, vision.warmup = threads, False, False
        vision.image_max_tokens = job["canvas_tokens"] or -1
        mmproj = os.fsencode(job["mmproj"])
        self.vision = self.context and mtmd.mtmd_init_from_file(mmproj, self.model, vision)
        if not self.vision:
            sys.exit("llama.cpp could not load the pair")
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))
        self.batch = llama.llama_batch_init(1, 0, 1)
        self.position = llama.llama_pos(0)

    def clear(self) -> None:
        llama.llama_memory_clear(llama.llama_get_memory(self.context), False)
        self.position.value = 0

    def feed(self, text: str, picture: str | None = None) -> tuple[int, float]:
        """Returns the number of tokens, and the seconds spent on the picture."""
        started = perf_counter()
        bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)()
        if picture:
            path = os.fsencode(picture)
            bitmaps[0] = mtmd.mtmd_helper_bitmap_init_from_file(self.vision, path, False)
        chunks, data = mtmd.mtmd_input_chunks_init(), text.encode()
        prompt = ctypes.byref(mtmd.mtmd_input_text(data, len(data), False, True))
        _check(mtmd.mtmd_tokenize(self.vision, chunks, prompt, bitmaps, int(bool(picture))))
        encoding, count = perf_counter() - started, mtmd.mtmd_input_chunks_size(chunks)
        for index in range(count):
            encoding += self._feed_chunk(
                mtmd.mtmd_input_chunks_get(chunks, index), index == count - 1
            )
        tokens = mtmd.mtmd_helper_get_n_tokens(chunks)
        mtmd.mtmd_input_chunks_free(chunks)
        if picture:
            mtmd.mtmd_bitmap_free(bitmaps[0])
        self.best_token()
        return tokens, encoding

    def _feed_chunk(self, chunk: Any, is_last: bool) -> float:
        head, place = (self.vision, self.context, chunk), (self.position.value, 0, _BATCH)
        after = ctypes.byref(self.position)
        if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
            _check(mtmd.mtmd_helper_eval_chunk_single(*head, *place, is_last, after))
            return 0.0
        started = perf_counter()
        _check(mtmd.mtmd_encode_chunk(self.vision, chunk))
        encoding, rows = perf_counter() - started, mtmd.mtmd_get_output_embd(self.vision)
        no_callback = mtmd.mtmd_helper_post_decode_callback()
        _check(mtmd.mtmd_helper_decode_image_chunk(*head, rows, *place, after, no_callback, None))
        return encoding

    def best_token(self) -> int:
        logits = llama.llama_get_logits_ith(self.context, -1)
        return int(np.ctypeslib.as_array(logits, (self.vocabulary,)).argmax())

    def generate(self, count: int) -> None:
        batch, token = self.batch, self.best_token()
        batch.n_tokens, batch.n_seq_id[0], batch.seq_id[0][0], batch.logits[0] = 1, 1, 0, True
        for _ in range(count):
            batch.token[0], batch.pos[0] = token, self.position.value
            _check(llama.llama_decode(self.context, batch))
            self.position.value += 1
            token = self.best_token()


def _check(status: int) -> None:
    if status:
        sys.exit(f"llama.cpp failed with status {status}")


def measure(job: dict[str, Any]) -> dict[str, Any]:
    started = perf_counter()
    runtime = LlamaCpp(job)
    runtime.feed("Hello")
    runtime.clear()
    loaded = perf_counter()
    device = "GPU" if llama.llama_supports_gpu_offload() else "CPU"
    figures = {
        "load_seconds": loaded - started,
        "ran_on": f"llama-cpp-python {llama.__version__}, {device}",
    }
    if "context_tokens" in job:  # Decode alone, after filler text of this length.
        runtime.feed(" a" * job["context_tokens"])
        started = perf_counter()
        runtime.generate(job["new_tokens"])
        return figures | {
            "decode_tokens_per_second": job["new_tokens"] / (perf_counter() - started)
        }
    if job["folder"]:
        for picture in job["folder"]:
            runtime.clear()
            runtime.feed(job["rendered"], picture)
            runtime.generate(job["new_tokens"])
        return figures | {
            "pictures_per_minute": 60 * len(job["folder"]) / (perf_counter() - loaded)
        }
    tokens, encoding = runtime.feed(job["rendered"], job["picture"])
    prefilled = perf_counter()
    runtime.generate(job["new_tokens"])
    decoded = perf_counter()
    runtime.feed(job["rendered_follow_up"])
    return figures | {
        "prompt_tokens": tokens,
        "encode_seconds": encoding,
        "prefill_seconds": prefilled - loaded - encoding,
        "decode_tokens_per_second": job["new_tokens"] / (decoded - prefilled),
        "follow_up_seconds": perf_counter() - decoded,
    }


if __name__ == "__main__":
    result = measure(json.load(sys.stdin))
    print(json.dumps(result | {"max_rss": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}))

"""llama.cpp on the CPU, through llama-cpp-python. It is the reference, and a backend too."""

import ctypes
import os
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
from gguf import GGMLQuantizationType
from llama_cpp import mtmd_cpp as mtmd
from llama_cpp._ggml import libggml

from vischat_conformance.adapters.ggml_tap import Tap
from vischat_conformance.backend import (
    MEDIA_MARKER,
    VIEW_TOKEN,
    Clip,
    Loras,
    Medium,
    Part,
    Sound,
    Trace,
    View,
)
from vischat_conformance.errors import ConformanceError
from vischat_conformance.model_facts import read_mmproj
from vischat_conformance.suite import shards

COMMITS = {"0.3.38": "f5e6915c2"}
BATCH = 2048  # above Gemma 4's 1120 rows: a bidirectional span must not be split
CONTEXT = 12288
SMALL_FILE = 50_000_000  # below this, threads cost more than they save
LOG_ERROR = 4

_errors: deque[str] = deque(maxlen=3)


class _GgufParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("ctx", ctypes.c_void_p))


def _bind(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, libggml))


_gguf_open = _bind("gguf_init_from_file", ctypes.c_void_p, ctypes.c_char_p, _GgufParams)
_gguf_count = _bind("gguf_get_n_tensors", ctypes.c_int64, ctypes.c_void_p)
_gguf_type = _bind("gguf_get_tensor_type", ctypes.c_int, ctypes.c_void_p, ctypes.c_int64)
_gguf_free = _bind("gguf_free", None, ctypes.c_void_p)


@llama.llama_log_callback
def _keep_errors(level: int, text: bytes, _: int) -> None:
    if level == LOG_ERROR:
        _errors.append(text.decode(errors="replace").strip())


def _require(succeeded: object, action: str) -> None:
    logged = "; ".join(_errors) or "it gave no reason"
    _errors.clear()
    if not succeeded:
        raise ConformanceError(f"llama.cpp could not {action}: {logged}.")


class LlamaCpp:
    """`precision="float32"` is the reference; `"half"` is llama.cpp's default set-up."""

    video = audio = lora = True

    def __init__(self, precision: str = "float32") -> None:
        if precision not in ("float32", "half"):
            raise ConformanceError(f"precision is {precision!r}; use float32 or half.")
        self.profile = precision
        llama.llama_log_set(_keep_errors, None)
        mtmd.mtmd_helper_log_set(_keep_errors, None)
        llama.llama_backend_init()

    def settings(self) -> dict[str, Any]:
        exact = self.profile == "float32"
        return {
            "commit": COMMITS.get(llama.__version__, "unknown"),
            "llama_cpp_python": llama.__version__,
            "device": "CPU",
            "kv_cache": "F32" if exact else "F16",
            "flash_attention": not exact,
            "micro_batch": BATCH,
        }

    def describe(self) -> str:
        settings = self.settings()
        return (
            f"llama.cpp {settings['commit']} on the CPU, {settings['kv_cache']} cache, "
            f"flash attention {'on' if settings['flash_attention'] else 'off'}"
        )

    def load(
        self,
        decoder: Path,
        mmproj: Path,
        min_tokens: int | None,
        max_tokens: int | None,
        lora: Loras = (),
    ) -> "LlamaPair":
        return LlamaPair(decoder, mmproj, min_tokens, max_tokens, self.profile == "float32", lora)

    def tensor_types(self, path: Path) -> frozenset[str]:
        """Read by ggml, as the gguf package takes most of a minute over a real vocabulary."""
        types = set()
        for shard in shards(path):
            header = _gguf_open(bytes(shard), _GgufParams(True, None))
            _require(header, f"read {shard} as a GGUF file")
            types |= {_gguf_type(header, number) for number in range(_gguf_count(header))}
            _gguf_free(header)
        return frozenset(GGMLQuantizationType(kind).name for kind in types)

    def dequantise(self, source: Path, target: Path) -> None:
        """Write the F32 twin of a GGUF file."""
        params = llama.llama_model_quantize_default_params()
        params.ftype, params.allow_requantize = llama.LLAMA_FTYPE_ALL_F32, True
        status = llama.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(params))
        _require(status == 0, f"write an F32 copy of {source} in {target.parent}")


with_defaults = partial(LlamaCpp, precision="half")


class LlamaPair:
    """Also the session: there is one context, which `start` empties."""

    def __init__(
        self,
        decoder: Path,
        mmproj: Path,
        min_tokens: int | None,
        max_tokens: int | None,
        exact: bool,
        lora: Loras,
    ) -> None:
        self.facts = read_mmproj(mmproj)
        self._owned = ExitStack()
        weakref.finalize(self, self._owned.close)
        self._tap = Tap()
        self._callback = llama.ggml_backend_sched_eval_callback(self._tap)
        self._chunks: dict[tuple[int, tuple[int, int]], Any] = {}
        self._sound_chunks: dict[int, list[Any]] = {}
        self._position = 0
        self.flip_span_mask = False
        threads = 1 if mmproj.stat().st_size < SMALL_FILE else os.cpu_count() or 1
        flash = (
            llama.LLAMA_FLASH_ATTN_TYPE_DISABLED if exact else llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
        )

        loading = llama.llama_model_default_params()
        loading.n_gpu_layers = 0
        self._model = llama.llama_model_load_from_file(bytes(decoder), loading)
        _require(self._model, f"load {decoder} as a decoder")
        self._owned.callback(llama.llama_model_free, self._model)
        self._row_width = llama.llama_model_n_embd_inp(self._model)
        self.width: int = llama.llama_model_n_embd(self._model)
        self._tap.deepstack_layers = self._row_width // self.width - 1

        text = llama.llama_context_default_params()
        text.n_ctx, text.n_batch, text.n_ubatch = CONTEXT, BATCH, BATCH
        text.n_threads = text.n_threads_batch = threads
        text.offload_kqv = text.op_offload = False
        text.flash_attn_type, text.cb_eval = flash, self._callback
        if exact:
            text.type_k = text.type_v = GGMLQuantizationType.F32
        self._context = llama.llama_init_from_model(self._model, text)
        _require(self._context, f"make a context for {decoder}")
        self._owned.callback(llama.llama_free, self._context)
        # The model frees its adapters.
        adapters = (llama.llama_adapter_lora_p_ctypes * len(lora))()
        for number, (path, _) in enumerate(lora):
            adapters[number] = llama.llama_adapter_lora_init(self._model, bytes(path))
            _require(adapters[number], f"load {path} as a LoRA of {decoder}")
        scales = (ctypes.c_float * len(lora))(*(scale for _, scale in lora))
        llama.llama_set_adapters_lora(self._context, adapters, len(lora), scales)

        vision = mtmd.mtmd_context_params_default()
        vision.use_gpu = vision.warmup = vision.print_timings = False
        vision.n_threads, vision.flash_attn_type, vision.cb_eval = threads, flash, self._callback
        vision.image_min_tokens, vision.image_max_tokens = min_tokens or -1, max_tokens or -1
        self._vision = mtmd.mtmd_init_from_file(bytes(mmproj), self._model, vision)
        _require(self._vision, f"load {mmproj} beside {decoder}")
        self._owned.callback(mtmd.mtmd_free, self._vision)

    def _split(self, text: str, media: Sequence[Medium], first: bool) -> list[Any]:
        text, pictures = _with_frames(text, media)
        chunks = mtmd.mtmd_input_chunks_init()
        self._owned.callback(mtmd.mtmd_input_chunks_free, chunks)
        with ExitStack() as temporary:
            bitmaps = (mtmd.mtmd_bitmap_p_ctypes * len(pictures))()
            for number, (picture, is_frame) in enumerate(pictures):
                bitmap = mtmd.mtmd_helper_bitmap_init_from_file(self._vision, bytes(picture), False)
                _require(bitmap, f"read {picture}")
                temporary.callback(mtmd.mtmd_bitmap_free, bitmap)
                mtmd.mtmd_bitmap_set_mergeable(bitmap, is_frame)
                mtmd.mtmd_bitmap_set_is_video(bitmap, is_frame)
                bitmaps[number] = bitmap
            encoded = text.encode()
            prompt = mtmd.mtmd_input_text(encoded, len(encoded), first, True)
            status = mtmd.mtmd_tokenize(
                self._vision, chunks, ctypes.byref(prompt), bitmaps, len(pictures)
            )
        _require(status == 0, "tokenize the prompt")
        count = mtmd.mtmd_input_chunks_size(chunks)
        return [mtmd.mtmd_input_chunks_get(chunks, number) for number in range(count)]

    def tokenize(self, text: str, pictures: Sequence[Medium], first: bool) -> list[int]:
        tokens: list[int] = []
        for chunk in self._split(text, pictures, first):
            count = ctypes.c_size_t()
            ids = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
            if _is_sound(chunk):  # A sound's pieces are one view.
                tokens += [VIEW_TOKEN] * (tokens[-1:] != [VIEW_TOKEN])
            else:
                tokens += [VIEW_TOKEN] if _is_image(chunk) else ids[: count.value]
        return tokens

    def encode(self, picture: Medium, trace: Trace) -> list[View]:
        self._tap.trace = trace
        chunks = self._split(MEDIA_MARKER, [picture], False)
        if isinstance(picture, Sound):
            return [self._encode_sound(list(filter(_is_sound, chunks)))]
        return [self._encode_view(chunk) for chunk in chunks if _is_image(chunk)]

    def _encode_chunk(self, chunk: Any) -> np.ndarray:
        self._tap.wants_pixels = True
        _require(mtmd.mtmd_encode_chunk(self._vision, chunk) == 0, "encode a picture or a sound")
        shape = (mtmd.mtmd_input_chunk_get_n_tokens(chunk), self._row_width)
        return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self._vision), shape).copy()

    def _encode_sound(self, chunks: list[Any]) -> View:
        """The tower's input is the front end's result, [1, bins, frames]."""
        pieces = [(self._encode_chunk(chunk), self._tap.pixels[0].T) for chunk in chunks]
        rows, features = map(np.concatenate, zip(*pieces, strict=True))
        self._sound_chunks[len(rows)] = chunks
        return View(rows, features=features, is_sound=True)

    def _encode_view(self, chunk: Any) -> View:
        count = len(rows := self._encode_chunk(chunk))
        grid = (0, 0)
        if mtmd.mtmd_decode_use_mrope(self._vision):
            _, y, x = _view_positions(chunk, 0)[-1]
            grid = (x + 1, y + 1)
        # llama.cpp positions and masks rows by the chunk that they came from.
        self._chunks[count, grid] = chunk
        unit = self._tap.pixels.transpose(1, 2, 0) * self.facts.std + self.facts.mean
        return View(rows, grid, np.rint(unit * 255).astype(np.uint8))

    def _chunk_of(self, view: View) -> Any:
        if (len(view.rows), view.grid) not in self._chunks:
            raise ConformanceError("llama.cpp takes rows only after the stage geometry has run")
        return self._chunks[len(view.rows), view.grid]

    def positions(self, parts: Sequence[Part]) -> np.ndarray:
        positions: list[tuple[int, int, int]] = []
        start = 0
        for part in parts:
            if isinstance(part, View) and not part.is_sound:
                chunk = self._chunk_of(part)
                positions += _view_positions(chunk, start)
                start += mtmd.mtmd_input_chunk_get_n_pos(chunk)
            else:
                count = len(part.rows if isinstance(part, View) else part)
                positions += [(p, p, p) for p in range(start, start + count)]
                start += count
        return np.array(positions, np.int32)

    def start(self, trace: Trace) -> "LlamaPair":
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        self._tap.trace, self._position = trace, 0
        return self

    def feed(self, parts: Sequence[Part]) -> np.ndarray:
        for part in parts:
            if isinstance(part, View) and part.is_sound:
                chunks = self._sound_chunks[len(part.rows)]
                stops = np.cumsum([mtmd.mtmd_input_chunk_get_n_tokens(chunk) for chunk in chunks])
                for chunk, rows in zip(chunks, np.split(part.rows, stops[:-1]), strict=True):
                    self._feed_rows(chunk, rows)
            elif isinstance(part, View):
                self._feed_rows(self._chunk_of(part), part.rows)
            else:
                self._feed_tokens(part, wants_logits=part is parts[-1])
        size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(self._context, -1), (size,)).copy()

    def _feed_tokens(self, tokens: list[int], wants_logits: bool) -> None:
        while len(tokens) > BATCH:
            self._feed_tokens(tokens[:BATCH], wants_logits=False)
            tokens = tokens[BATCH:]
        batch = llama.llama_batch_init(len(tokens), 0, 1)
        batch.n_tokens = len(tokens)
        for row, token in enumerate(tokens):
            batch.token[row], batch.pos[row] = token, self._position + row
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
            batch.logits[row] = wants_logits and row == len(tokens) - 1
        status = llama.llama_decode(self._context, batch)
        llama.llama_batch_free(batch)
        _require(status == 0, "decode the tokens")
        self._position += len(tokens)

    def _feed_rows(self, chunk: Any, rows: np.ndarray) -> None:
        rows = np.ascontiguousarray(rows, np.float32)
        bidirectional = mtmd.mtmd_decode_use_non_causal(self._vision, chunk)
        # A row that is decoded alone cannot see the later ones, whatever the mask.
        batch = 1 if self.flip_span_mask and bidirectional else BATCH
        llama.llama_set_causal_attn(self._context, bidirectional or not self.flip_span_mask)
        after = llama.llama_pos()
        status = mtmd.mtmd_helper_decode_image_chunk(
            self._vision,
            self._context,
            chunk,
            rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float)),
            self._position,
            0,
            batch,
            ctypes.byref(after),
            mtmd.mtmd_helper_post_decode_callback(),
            None,
        )
        llama.llama_set_causal_attn(self._context, True)
        _require(status == 0, "decode a picture's rows")
        self._position = after.value


def _with_frames(text: str, media: Sequence[Medium]) -> tuple[str, list[tuple[Path, bool]]]:
    """The text with each clip spelled out, and every picture with whether it is a frame.

    llama.cpp's video helper needs ffmpeg, so this writes what it writes for Qwen3-VL and Qwen3.5:
    each two frames follow the mean of their times.
    """
    written, *rest = text.split(MEDIA_MARKER)
    pictures: list[tuple[Path, bool]] = []
    for medium, following in zip(media, rest, strict=True):
        if isinstance(medium, Clip):
            pictures += [(frame, True) for frame in medium.frames]
            for first in range(0, len(medium.frames), 2):
                times = medium.times[first : first + 2]
                written += f"<{sum(times) / len(times):.1f} seconds>" + MEDIA_MARKER * len(times)
        else:
            pictures.append((medium.path if isinstance(medium, Sound) else medium, False))
            written += MEDIA_MARKER
        written += following
    return written, pictures


def _is_image(chunk: Any) -> bool:
    return mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE


def _is_sound(chunk: Any) -> bool:
    return mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_AUDIO


def _view_positions(chunk: Any, start: int) -> list[tuple[int, int, int]]:
    image = mtmd.mtmd_input_chunk_get_tokens_image(chunk)
    rows = range(mtmd.mtmd_input_chunk_get_n_tokens(chunk))
    places = (mtmd.mtmd_image_tokens_get_decoder_pos(image, start, row) for row in rows)
    return [(place.t, place.y, place.x) for place in places]

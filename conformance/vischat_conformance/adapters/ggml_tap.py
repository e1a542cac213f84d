"""Reads layer outputs and input pixels out of a running ggml graph on the CPU."""

import ctypes
import re

import numpy as np

from vischat_conformance.backend import Trace

LAYER_OUTPUT = re.compile(rb"(l_out|layer_out|deepstack_out)-(\d+)")


class GgmlTensor(ctypes.Structure):
    """`struct ggml_tensor`, up to its name."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("ne", ctypes.c_int64 * 4),
        ("nb", ctypes.c_size_t * 4),
        ("op", ctypes.c_int),
        ("op_params", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("src", ctypes.c_void_p * 10),
        ("view_src", ctypes.c_void_p),
        ("view_offs", ctypes.c_size_t),
        ("data", ctypes.c_void_p),
        ("name", ctypes.c_char * 64),
    )

    def floats(self) -> np.ndarray:
        shape, strides = tuple(self.ne)[::-1], tuple(self.nb)[::-1]
        size = sum((count - 1) * step for count, step in zip(shape, strides, strict=True)) + 4
        memory = (ctypes.c_char * size).from_address(self.data)
        return np.ndarray(shape, np.float32, memoryview(memory), strides=strides).copy()


class Tap:
    """An evaluation callback. ggml first asks whether a node is wanted, then shows its value."""

    def __init__(self) -> None:
        self.trace: Trace | None = None
        self.deepstack_layers = 0
        self.wants_pixels = self.clears_leaves = False
        self.pixels = np.empty((3, 0, 0), np.float32)  # normalised, channels first

    def __call__(self, address: int, asking: bool, _: int) -> bool:
        node = GgmlTensor.from_address(address)
        layer = self._layer_of(node.name)
        if asking:
            if self.wants_pixels:
                self._look_for_pixels(node)
            if self.clears_leaves:
                _clear_unnamed_leaves(node)
            return layer is not None
        if layer is not None and self.trace and all(node.ne):
            self.trace(layer, node.floats())
        return True

    def _layer_of(self, name: bytes) -> int | None:
        found = LAYER_OUTPUT.fullmatch(name)
        # A layer's output is what the next one reads, so it includes the deepstack slice.
        if not found or (found[1] == b"l_out" and int(found[2]) < self.deepstack_layers):
            return None
        return int(found[2])

    def _look_for_pixels(self, node: GgmlTensor) -> None:
        # The input is no node itself, and its memory is reused once its first reader has run.
        for source in map(GgmlTensor.from_address, filter(None, node.src)):
            if source.name == b"inp_raw":
                self.pixels, self.wants_pixels = source.floats()[0], False


def _clear_unnamed_leaves(node: GgmlTensor) -> None:
    """Pixtral's graph makes zeros by multiplying fresh memory by 0, which keeps any NaN in it."""
    for source in map(GgmlTensor.from_address, filter(None, node.src)):
        if source.name.startswith(b"leaf_"):
            ctypes.memset(source.data, 0, source.nb[3] * source.ne[3])

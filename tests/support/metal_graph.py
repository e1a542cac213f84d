"""The graph that Metal would get, built on a CPU and never evaluated.

MLX's CPU backend spells its fused operations out. Here each is one node, as it is on Metal.
"""

import functools
import io
import re
from collections import Counter

import mlx.core as mx

from mlx_vischat.kernels.metal import self_check, sub_block

VIEWS = {
    *("AsStrided", "Broadcast", "ExpandDims", "Flatten", "Reshape", "Slice", "Split", "Squeeze"),
    *("StopGradient", "Transpose", "Unflatten", "View"),
}


@functools.cache
def _placeholder(shape, dtype):
    array = mx.zeros(shape, dtype)
    mx.eval(array)
    return array


def one_launch(inputs, *outputs):
    """Arrays of the given (shape, dtype), from a single node over the inputs."""
    arrays = [x for x in inputs if isinstance(x, mx.array)]
    return mx.depends([_placeholder(tuple(shape), dtype) for shape, dtype in outputs], arrays)


def _rms_norm(x, weight, eps):
    if weight is not None and weight.dtype != x.dtype:
        dtype = mx.result_type(x, weight)
        x, weight = x.astype(dtype), weight.astype(dtype)
    return one_launch([x, weight], (x.shape, x.dtype))[0]


def _rope(x, dims, *, offset, **_):
    return one_launch([x, offset], (x.shape, x.dtype))[0]


def _attention(q, k, v, *, mask=None, **_):
    return one_launch([q, k, v, mask], (q.shape, q.dtype))[0]


def delta_update(q, k, v, decay, strength, state, mask=None):
    inputs = [q, k, v, decay, strength, state, mask]
    return one_launch(inputs, (v.shape, q.dtype), (state.shape, state.dtype))


def _custom_kernel(*, inputs, output_shapes, output_dtypes, **_):
    return one_launch(inputs, *zip(output_shapes, output_dtypes, strict=True))


def pretend_metal(patch):
    """From here on, graphs are built as on a Mac."""
    patch.setattr(mx.metal, "is_available", lambda: True)
    patch.setattr(mx, "default_device", lambda: mx.gpu)
    patch.setattr(mx.fast, "rms_norm", _rms_norm)
    patch.setattr(mx.fast, "rope", _rope)
    patch.setattr(mx.fast, "scaled_dot_product_attention", _attention)
    patch.setattr(mx.fast, "gated_delta_update", delta_update)
    patch.setattr(self_check.SelfCheck, "passes", lambda *_: True)
    patch.setattr(sub_block, "_kernel", lambda *_: _custom_kernel)


def launches(arrays):
    """By operation: none for a view, one for each input of a concatenation, else one."""
    dot = io.StringIO()
    mx.export_to_dot(dot, *arrays)
    nodes = dict(re.findall(r'\{ (\d+) \[label ="(\w+)"', dot.getvalue()))
    inputs = Counter(re.findall(r"-> (\d+)\n", dot.getvalue()))
    counts = Counter()
    for node, name in nodes.items():
        if name not in VIEWS:
            kind = "Compiled" if name.startswith("Compiled") else name.replace("Depends", "Fused")
            counts[kind] += inputs[node] if name == "Concatenate" else 1
    return counts

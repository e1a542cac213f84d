"""The graph that Metal would get, built on a CPU and never evaluated.

MLX's CPU backend spells its fused operations out. Here each is one node, as it is on Metal.
"""

import functools
import io
import re
from collections import Counter

import mlx.core as mx
import numpy as np

from mlx_vischat.decoder.cache import Cache
from mlx_vischat.decoder.config import POSITION_AXES
from mlx_vischat.decoder.segment import Segment
from mlx_vischat.kernels.metal import self_check, sub_block
from support.passes import segment

VIEWS = {
    *("AsStrided", "Broadcast", "ExpandDims", "Flatten", "Reshape", "Slice", "Split", "Squeeze"),
    *("CustomTransforms", "StopGradient", "Transpose", "Unflatten", "View"),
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
    return mx.depends(x, [] if weight is None else [weight])


def _rope(x, dims, *, offset, **_):
    return mx.depends(x, [] if isinstance(offset, int) else [offset])


def _attention(q, k, v, *, mask=None, **_):
    return mx.depends(q, [k, v, mask] if isinstance(mask, mx.array) else [k, v])


def delta_update(q, k, v, decay, strength, state, mask=None):
    inputs = [q, k, v, decay, strength, state, mask]
    matrices = (len(v), *v.shape[2:], k.shape[3])
    return one_launch(inputs, (v.shape, q.dtype), (matrices, mx.float32))


def _dequantize(words, scales, offsets=None, group_size=64, *_, **options):
    shape = (*scales.shape[:-1], scales.shape[-1] * group_size)
    return one_launch([words, scales, offsets], (shape, scales.dtype))[0]


def _custom_kernel(*, inputs, output_shapes, output_dtypes, **_):
    return one_launch(inputs, *zip(output_shapes, output_dtypes, strict=True))


def pretend_metal(patch):
    """From here on, graphs are built as on a Mac."""
    patch.setattr(mx.metal, "is_available", lambda: True)
    patch.setattr(mx, "default_device", lambda: mx.gpu)
    patch.setattr(mx, "dequantize", _dequantize)
    patch.setattr(mx.fast, "rms_norm", _rms_norm)
    patch.setattr(mx.fast, "rope", _rope)
    patch.setattr(mx.fast, "scaled_dot_product_attention", _attention)
    patch.setattr(mx.fast, "gated_delta_update", delta_update)
    patch.setattr(self_check.SelfCheck, "passes", lambda *_: True)
    patch.setattr(sub_block, "_kernel", lambda *_: _custom_kernel)


def decoding_step(decoder, prompts):
    """A function that builds the graph of one more token for each prompt."""
    caches = [Cache(decoder) for _ in prompts]
    for cache, prompt in zip(caches, prompts, strict=True):
        decoder([segment(cache, prompt)])
        cache.commit(len(prompt))
    token = mx.array([30], mx.uint32)
    positions = np.array([np.full((POSITION_AXES, 1), cache.length - 1) for cache in caches])

    def step():
        positions[:] += 1
        segments = [
            Segment(cache, token, own) for cache, own in zip(caches, positions, strict=True)
        ]
        logits = decoder.logits(decoder(segments))
        for cache in caches:
            cache.commit(1)
        return [logits]

    return step


def verifying_step(decoder, rows, kept):
    """As `decoding_step`, for one sequence with a draft: `kept` of its `rows` are committed."""
    cache, tokens = Cache(decoder), mx.array([30] * rows, mx.uint32)
    decoder([segment(cache, [20, 21, 22])])
    cache.commit(3)

    def step():
        positions = np.tile(cache.length + np.arange(rows), (POSITION_AXES, 1))
        hidden = decoder([Segment(cache, tokens, positions, last_rows=rows, has_draft=rows > 1)])
        cache.commit(kept)
        return [decoder.logits(hidden)]

    return step


def launches_of_a_step(step):
    """What a call of `step` adds to the graph, once the caches have settled into their buffers."""
    settled = step()
    before = _launches(settled)
    return _launches([*settled, *step()]) - before


def _launches(arrays):
    """By operation: none for a view, one for each input of a concatenation, else one."""
    dot = io.StringIO()
    mx.export_to_dot(dot, *arrays)
    nodes = re.findall(r'\{ (\d+) \[label ="(\w+)"', dot.getvalue())
    inputs = Counter(re.findall(r"-> (\d+)\n", dot.getvalue()))
    uses = Counter(node for node, _ in nodes)  # The replays of a compiled graph share its nodes.
    counts = Counter()
    for node, name in nodes:
        if name not in VIEWS:
            kind = "Compiled" if name.startswith("Compiled") else name.replace("Depends", "Fused")
            counts[kind] += inputs[node] // uses[node] if name == "Concatenate" else 1
    return counts

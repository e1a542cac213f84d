"""mlx-vlm with Gemma 4's pictures masked as llama.cpp masks them."""

import mlx.core as mx
from mlx_vlm.models.gemma4.language import Gemma4TextModel

from vischat_conformance.adapters.mlx_vlm import MlxVlm

make_masks = Gemma4TextModel._make_masks


def span_in_sliding_layers(self, rows, cache, token_types=None):
    masks = make_masks(self, rows, cache)
    if token_types is None:
        return masks
    spans = self._block_sequence_ids_for_mask(token_types)[0]
    same_span = (spans[:, None] == spans) & (spans >= 0)
    for number, layer in enumerate(self.layers):
        if layer.layer_type == "sliding_attention":
            earlier = min(cache[number].offset, self.window_size - 1)
            behind = mx.arange(len(spans))[:, None] - mx.arange(-earlier, len(spans))
            visible = (behind >= 0) | mx.pad(same_span, [(0, 0), (earlier, 0)])
            masks[number] = visible & (behind < self.window_size)
    return masks


class MaskedAsLlamaCpp(MlxVlm):
    def __init__(self):
        Gemma4TextModel._make_masks = span_in_sliding_layers

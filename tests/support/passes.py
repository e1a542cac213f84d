"""Decoder passes on plain tokens, with no engine above them."""

import mlx.core as mx
import numpy as np

from mlx_vischat.decoder.cache import Cache
from mlx_vischat.decoder.config import POSITION_AXES, read_config
from mlx_vischat.decoder.model import Decoder
from mlx_vischat.decoder.segment import Segment
from mlx_vischat.kernels import select_kernels
from mlx_vischat.weights.gguf_file import GGUFFile
from mlx_vischat.weights.loader import Weights


def load_decoder(path, kernels="host", dtype="float32"):
    file = GGUFFile(path)
    return Decoder(Weights(file, select_kernels(kernels, dtype)), read_config(file))


def segment(cache, tokens, branches=None, **options):
    offsets = np.arange(len(tokens)) if branches is None else branches.depths
    positions = np.tile(cache.length + offsets, (POSITION_AXES, 1))
    return Segment(cache, mx.array(tokens, mx.uint32), positions, branches=branches, **options)


def run(decoder, segments):
    """The logits of a pass, which is evaluated and not committed."""
    hidden = decoder(segments)
    mx.eval([one.cache.arrays for one in segments])
    return [] if hidden is None else np.array(decoder.logits(hidden))


def feed(decoder, cache, tokens):
    """Commit the tokens, and return the last one's logits."""
    (logits,) = run(decoder, [segment(cache, tokens)])
    cache.commit(len(tokens))
    return logits


def fresh_logits(decoder, tokens):
    return feed(decoder, Cache(decoder), tokens)


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(20, 200, count).tolist()

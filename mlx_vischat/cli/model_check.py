"""For `vischat doctor -m`: run a real model on fixed prompts, and compare two such runs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib.resources import files

import mlx.core as mx
import numpy as np

from mlx_vischat.api.pair import Pair
from mlx_vischat.decoder.cache import Cache
from mlx_vischat.text.message import Message
from mlx_vischat.vision.soft_tokens import SoftTokens

_TEXT = (
    "Explain how a lighthouse works.",
    "A lighthouse is a tower with a lamp at its top. A ring of glass prisms, which Augustin "
    "Fresnel devised in 1822, gathers the light into a narrow beam that ships can see from 20 "
    "nautical miles away. The lens turns, so each station flashes in its own rhythm, and a "
    "navigator who counts the seconds between flashes can find it on the chart.",
)
_PICTURE = (
    "Describe this photograph.",
    "The photograph is a close view of a tabby cat. It has green eyes, a pink nose and long white "
    "whiskers, and it is looking a little to one side of the camera.",
)
# The last rows of each prompt are scored. The last of those go one at a time, as in decoding.
_SCORED_ROWS, _DECODED_ROWS = 32, 8
_TOWER_ROWS_KEPT = 32
# In nats. llama.cpp's own rounding costs a small quantised model about 0.01.
MAX_DIVERGENCE = 0.05
# The median row's distance from the reference's, as a share of its length.
MAX_LAYER_ERROR = 0.2


@dataclass
class Recording:
    """Some rows of each layer's output, in the order of the layers, and the log-probabilities."""

    layers: dict[str, list[np.ndarray]] = field(default_factory=dict)
    overflowed: set[str] = field(default_factory=set)
    logprobs: list[np.ndarray] = field(default_factory=list)

    def keep(self, name: str, output: mx.array, rows: slice) -> None:
        values = np.array(output.astype(mx.float32)).reshape(-1, output.shape[-1])
        self.layers.setdefault(name, []).append(values[rows].copy())
        if not np.isfinite(values).all():
            self.overflowed.add(name)

    def tracer(self, network: str, rows: slice) -> Callable[[int, mx.array], None]:
        return lambda index, output: self.keep(f"{network} layer {index}", output, rows)


@dataclass(frozen=True)
class Comparison:
    divergence: float
    """The mean Kullback-Leibler divergence from the reference."""
    agreement: float
    """The share of rows with the same likeliest token."""
    fault: str
    """The first layer that overflows or departs, in words. Empty if there is none."""

    @property
    def passes(self) -> bool:
        return not self.fault and self.divergence <= MAX_DIVERGENCE

    def __str__(self) -> str:
        layers = self.fault or "no layer overflows or departs"
        return f"divergence {self.divergence:.1e}, top-1 agreement {self.agreement:.0%}, {layers}"


def record(pair: Pair) -> dict[str, Recording]:
    """A run of the text prompt and, if the pair can see, of the picture prompt."""
    text, picture = Recording(), Recording()
    _decode(pair, text, [], *_TEXT)
    if (embedder := pair.embedder) is None:
        return {"text": text}
    photograph = embedder.prepare((files("mlx_vischat") / "assets" / "cat.jpg").read_bytes())
    trace = picture.tracer("tower", slice(-_TOWER_ROWS_KEPT, None))
    encoded = []
    for view in photograph.views:  # By the tower itself, as soft tokens must be finite.
        encoded.append(embedder.tower(view[None], trace)[0])
        picture.keep("the projector", encoded[-1], slice(-_TOWER_ROWS_KEPT, None))
    if not picture.overflowed:
        _decode(pair, picture, [embedder.soft_tokens(photograph, encoded)], *_PICTURE)
    return {"text": text, "picture": picture}


def _decode(
    pair: Pair, recording: Recording, pictures: list[SoftTokens], question: str, answer: str
) -> None:
    prompter, decoder = pair.model.prompter, pair.model.decoder
    rest = prompter.prompt(
        prompter.render([Message("user", [*pictures, question])], opening=answer)
    )
    cache, position, scored = Cache(decoder), 0, _SCORED_ROWS - _DECODED_ROWS
    while len(rest):
        chunk, rest = rest.split(max(1, len(rest) - _DECODED_ROWS))
        rows = min(len(chunk), scored)
        segment = replace(chunk.segment(decoder, cache, position, True), last_rows=rows)
        hidden = decoder([segment], recording.tracer("decoder", slice(-rows, None)))
        assert hidden is not None
        logits = decoder.logits(hidden)
        recording.keep("the output layer", logits, slice(0))
        recording.logprobs.append(np.array(logits - mx.logsumexp(logits, axis=1, keepdims=True)))
        cache.commit(len(chunk))
        position += chunk.advance


@np.errstate(all="ignore")
def compare(got: Recording, wanted: Recording) -> Comparison:
    faults = (_fault(name, got, wanted) for name in got.layers)
    fault = next(filter(None, faults), "")
    if not (got.logprobs and wanted.logprobs):
        return Comparison(np.nan, 0, fault)
    ours, exact = (np.vstack(one.logprobs).astype(np.float64) for one in (got, wanted))
    divergence = (np.exp(exact) * (exact - ours)).sum(axis=1).mean()
    agreement = (ours.argmax(axis=1) == exact.argmax(axis=1)).mean()
    return Comparison(abs(float(divergence)), float(agreement), fault)


def _fault(name: str, got: Recording, wanted: Recording) -> str:
    if name in wanted.overflowed:
        return f"{name} is not finite even in float32, so the file is damaged"
    if name in got.overflowed:
        return f"{name} overflows"
    for ours, exact in zip(got.layers[name], wanted.layers[name], strict=True):
        errors = np.linalg.norm(ours - exact, axis=1) / np.linalg.norm(exact, axis=1)
        if len(errors) and (error := np.median(errors)) > MAX_LAYER_ERROR:
            return f"{name} departs by {error:.0%}"
    return ""

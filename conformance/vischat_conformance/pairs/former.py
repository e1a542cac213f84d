"""The seeded pairs as format 1 goldens know them, so that those goldens still run."""

from dataclasses import replace

from vischat_conformance.pairs import templates
from vischat_conformance.pairs.spec import PairSpec

# llama-server takes neither a template with `loop.cycle` nor a Gemma with no global layer.
_CYCLING_TEMPLATE = templates.gemma3(
    "loop.cycle('user', 'assistant')", "loop.cycle('user', 'model')"
)
_LAYERS = {"gemma3-q4_0": 2}


def former_pair(spec: PairSpec) -> PairSpec:
    decoder = spec.decoder
    if decoder.dialect != "gemma3":
        return spec
    metadata = {**decoder.metadata, "tokenizer.chat_template": _CYCLING_TEMPLATE}
    layers = _LAYERS.get(spec.name, decoder.layers)
    return replace(spec, decoder=replace(decoder, layers=layers, metadata=metadata))

"""An 8-field decision against generating the same JSON, with the picture already encoded.

Both sides have the same prompt and start from its cached prefix. The generated reply is held to
the schema. They run turn about, and their medians are compared.
"""

import json
import statistics
import time
from importlib.resources import files

import pytest

import mlx_vischat as vc
from mlx_vischat.decision import wording
from mlx_vischat.decision.schema import parse_schema
from mlx_vischat.engine.requests import GenerateRequest

pytestmark = pytest.mark.bench

ROUNDS, LEAST_SPEEDUP = 9, 3
CHOICES = {
    "animal": ("Which animal is it?", ["cat", "dog", "bird", "none"]),
    "colour": ("What is its colour?", ["black", "white", "brown", "grey"]),
    "place": ("Where is it?", ["indoors", "outdoors"]),
    "framing": ("How is it framed?", ["close", "medium", "wide"]),
    "light": ("How is the light?", ["bright", "dim"]),
    "people": ("Are there people?", ["yes", "no"]),
    "text": ("Is there any text?", ["yes", "no"]),
    "sharp": ("Is it sharp?", ["yes", "no"]),
}
SCHEMA = {
    "type": "object",
    "properties": {
        name: {"enum": choices, "description": question}
        for name, (question, choices) in CHOICES.items()
    },
    "required": list(CHOICES),
    "additionalProperties": False,
}


def generator(model, soft):
    fields = parse_schema(SCHEMA)
    request = GenerateRequest(
        wording.conversation(fields, "", [soft]), vc.SamplingParams(json_schema=SCHEMA)
    )

    def generate():
        return vc.Reply.start(model.create_engine(), request).read()

    return generate


def test_an_eight_field_decision_beats_generating_its_json(benchmark):
    pair = vc.load(max_tokens=64)
    soft = pair.embedder.encode_image((files("mlx_vischat") / "assets/cat.jpg").read_bytes())
    generate, seconds, generated = generator(pair.model, soft), [], {}

    def time_generation():
        started = time.perf_counter()
        generated.update(json.loads(generate()))
        seconds.append(time.perf_counter() - started)

    reply = benchmark.pedantic(
        lambda: pair.decide_batch(SCHEMA, [""], [soft]),
        setup=time_generation,
        rounds=ROUNDS,
        warmup_rounds=1,
    )
    assert generated.keys() == reply["results"][0]["decision"].keys()
    generation, decision = statistics.median(seconds[1:]), benchmark.stats["median"]
    benchmark.extra_info |= {"generation_seconds": generation, "speedup": generation / decision}
    print(f"generation {generation:.2f} s, decision {decision:.2f} s")
    assert generation / decision >= LEAST_SPEEDUP

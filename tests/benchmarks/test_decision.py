"""An 8-field decision against generating the same JSON, with the picture already encoded.

The generated reply is held to the schema, and starts from its cached system prompt. Each round has
a picture that the cache has not seen. The two take turns, and their medians are compared.
"""

import json
import statistics
import time
from dataclasses import replace
from importlib.resources import files
from itertools import count

import pytest

import mlx_vischat as vc
from mlx_vischat.engine.requests import GenerateRequest
from mlx_vischat.text.message import Message

pytestmark = pytest.mark.bench

ROUNDS, LEAST_SPEEDUP = 5, 1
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


def generate(model, soft):
    messages = [Message("user", [soft, "Look at the picture."])]
    request = GenerateRequest(messages, vc.SamplingParams(json_schema=SCHEMA))
    return vc.Reply.start(model.create_engine(), request).read()


def test_an_eight_field_decision_beats_generating_its_json(benchmark):
    pair = vc.load(max_image_tokens=64)
    soft = pair.embedder.encode_image((files("mlx_vischat") / "assets/cat.jpg").read_bytes())
    unseen = (replace(soft, rows=soft.rows + 1e-4 * number) for number in count())
    seconds, generated = [], {}

    def time_generation():
        started = time.perf_counter()
        generated.update(json.loads(generate(pair.model, next(unseen))))
        seconds.append(time.perf_counter() - started)

    reply = benchmark.pedantic(
        lambda: pair.decide_batch(SCHEMA, [""], [next(unseen)]),
        setup=time_generation,
        rounds=ROUNDS,
        warmup_rounds=1,
    )
    assert generated.keys() == reply["results"][0]["decision"].keys()
    generation, decision = statistics.median(seconds[1:]), benchmark.stats["median"]
    benchmark.extra_info |= {"generation_seconds": generation, "speedup": generation / decision}
    print(f"generation {generation:.2f} s, decision {decision:.2f} s")
    assert generation / decision >= LEAST_SPEEDUP

import os
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest

from support.live_server import live_server
from support.serving import (
    CHAT,
    WEATHER,
    call,
    chat_body,
    decision_body,
    long_chat,
    picture,
    schema_format,
    send,
    user,
    wait_for_load,
)

pytestmark = pytest.mark.slow

CLIENTS, ROUNDS, EACH_ROUND, PICTURES = 16, 5, 100, 200
CACHE_BYTES = 16 << 20


def mixed_request(number):
    """(path, body, whether its client leaves)."""
    chance = random.Random(number)
    seeds = (number % PICTURES, chance.randrange(PICTURES))
    one, two = (picture(seed, (40 + seed, 200 - seed // 2)) for seed in seeds)
    common = {"stream": chance.random() < 0.5, "logprobs": True, "max_tokens": 8}
    history = [user(one, "What?"), {"role": "assistant", "content": "A cat."}, user(two, "Now?")]
    pet = schema_format({"enum": [{"pet": "cat"}, {"pet": "dog"}]})
    forced = {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False}
    made = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "1", "content": user(two)["content"]}
    called = [user(one, "Sunny?"), {"role": "assistant", "tool_calls": [made]}, result]
    return chance.choice(
        [
            (CHAT, chat_body(one, "Sunny?", **common | forced | {"max_tokens": 200}), False),
            (CHAT, chat_body(**common, messages=called, tools=[WEATHER]), False),
            (CHAT, chat_body(f"Question {number}", **common), False),
            (CHAT, chat_body(one, "What?", temperature=1, seed=number, **common), False),
            (CHAT, chat_body(**common, messages=history), False),
            (CHAT, chat_body(one, response_format=pet, **common), False),
            (CHAT, chat_body(one[:150]), False),
            ("/decision", decision_body(one, two, stream=common["stream"]), False),
            ("/decision", decision_body(instructions=f"Rule {number % 7}"), False),
            (CHAT, long_chat(5000, one, stream=True), True),
            ("/decision", decision_body(*[one, two] * 20, stream=True), True),
        ]
    )


def outcome(url, path, body, leaves):
    """What must be the same, and the numbers that must be close."""
    if leaves:
        connection = send(url, path, body)
        with connection.getresponse() as response:
            assert response.readline()
        connection.close()
        return None, []
    answer = call(url, path, body)
    if answer.status != 200:
        return answer.refusal(400), []
    pieces = [data for _, data in answer.events] if body.get("stream") else [answer.json]
    assert not any("error" in piece for piece in pieces)
    if path == CHAT:
        choices = [piece["choices"][0] for piece in pieces]
        tokens = [token for c in choices if c["logprobs"] for token in c["logprobs"]["content"]]
        said = [(c.get("delta") or c.get("message"), c["finish_reason"]) for c in choices]
        for made in (made for delta, _ in said for made in (delta or {}).get("tool_calls", ())):
            del made["id"]
        return said, [token["logprob"] for token in tokens]
    results = pieces[1:-1] or pieces[0]["results"]
    fields = [field for result in results for field in result["fields"].values()]
    probabilities = [p for field in fields for p in field["probabilities"].values()]
    return [result["decision"] for result in results], probabilities


def resident_bytes():
    return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())]))


def test_concurrent_answers_equal_solo_answers_and_memory_levels_off(pair):
    requests = [mixed_request(number) for number in range(ROUNDS * EACH_ROUND)]
    together, arrays, resident = [], [], []
    before = mx.get_active_memory()
    with live_server(pair, cache_bytes=CACHE_BYTES) as url, ThreadPoolExecutor(CLIENTS) as clients:
        for start in range(0, len(requests), EACH_ROUND):
            some = requests[start : start + EACH_ROUND]
            together += clients.map(lambda request: outcome(url, *request), some)
            wait_for_load(url, 0)
            arrays.append(mx.get_active_memory() - before)
            resident.append(resident_bytes())
    print("MiB of arrays", [n >> 20 for n in arrays], "resident", [n >> 20 for n in resident])
    print("cancelled", sum(leaves for *_, leaves in requests))
    with live_server(pair, cache_bytes=0) as url:
        for request, (said, numbers) in zip(requests, together, strict=True):
            if not request[-1]:
                assert (said, pytest.approx(numbers, abs=1e-4)) == outcome(url, *request)
    assert max(arrays) <= CACHE_BYTES
    # One leaked sequence for each of the last 200 requests would be over 100 MiB.
    assert resident[-1] - resident[-3] < 32 << 20

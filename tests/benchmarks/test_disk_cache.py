"""The first token of a 4,000-token prompt after a restart, against the same prompt computed cold.

Each side is the first request to a new server with a newly loaded model. The entry is in the
system's file cache, as it is after a restart of the server but not of the machine.
"""

import json
import time

import pytest

import mlx_vischat as vc
from support.engine import words
from support.live_server import live_server
from support.serving import CHAT, send

pytestmark = pytest.mark.bench

TOKENS, LEAST_SPEEDUP = 4000, 10


def first_request(folder):
    """(seconds to the first token, the reply, its usage)"""
    pair = vc.load()
    messages = [
        {"role": "system", "content": words(pair.model, TOKENS)},
        {"role": "user", "content": "Name three colours."},
    ]
    body = {"messages": messages, "max_tokens": 16, "stream": True}
    with live_server(pair, cache_dir=folder) as url:
        started, arrivals = time.perf_counter(), []
        connection = send(url, CHAT, body | {"stream_options": {"include_usage": True}})
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                arrivals.append((time.perf_counter() - started, json.loads(line[6:])))
        connection.close()
    *chunks, (_, last) = arrivals
    pieces = [(at, text) for at, c in chunks if (text := c["choices"][0]["delta"].get("content"))]
    return pieces[0][0], "".join(text for _, text in pieces), last["usage"]


def test_a_long_prompt_is_read_back_after_a_restart(tmp_path):
    cold, reply, _ = first_request(tmp_path)
    warm, again, usage = first_request(tmp_path)
    size = sum(path.stat().st_size for path in tmp_path.glob("*/*"))
    print(f"{usage}: cold {cold:.2f} s, warm {warm:.2f} s, {cold / warm:.1f}x, {size / 1e6:.0f} MB")
    assert again == reply
    assert cold / warm >= LEAST_SPEEDUP

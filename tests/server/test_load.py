"""Limits, batching, clients that leave, and failures."""

import threading

import mlx.core as mx
import pytest

from mlx_vischat.server.http import intake
from mlx_vischat.server.service import Service
from mlx_vischat.server.settings import Settings
from mlx_vischat.server.worker import Subscription
from support.live_server import live_server, serving
from support.serving import (
    CHAT,
    call,
    chat_body,
    content,
    decision_body,
    long_chat,
    picture,
    receive,
    send,
    wait_for_load,
)

LIMITS = {"body_bytes": 100_000, "images": 2, "pixels": 5000, "queue": 1}


@pytest.fixture(scope="module")
def small(pair):
    with live_server(pair, slots=1, **LIMITS) as url:
        yield url


def test_props_states_the_limits(small):
    props = call(small, "/props").json
    assert props["limits"] == LIMITS | {"contexts": 256}
    assert (props["media_marker"], props["vision"], props["thinking"]) == (
        "<__media__>",
        True,
        False,
    )


def test_limits_are_answered_while_the_model_is_busy(small, passes):
    with passes.held():
        running = send(small, CHAT, chat_body())
        wait_for_load(small, 1)
        assert "100,000 bytes" in call(small, CHAT, b" " * 3_000_000).refusal(413)
        call(small, CHAT, b"", {"Content-Length": str(10**12)}).refusal(413)
        call(small, CHAT, iter([b" " * 60_000] * 2)).refusal(413)
        for path, body in ((CHAT, chat_body), ("/decision", decision_body)):
            assert "3 pictures" in call(small, path, body(*[picture(1)] * 3)).refusal()
            assert "100x51" in call(small, path, body(picture(1, (100, 51)))).refusal()
        waiting = send(small, "/decision", decision_body())
        wait_for_load(small, 1, 1)
        full = call(small, CHAT, chat_body())
        assert "--max-queue" in full.refusal(429)
        assert full.headers["Retry-After"]
        assert call(small, "/health").json == {"status": "ok"}
    assert [receive(running).status, receive(waiting).status] == [200, 200]


def test_a_stalled_upload_loses_its_place(small, monkeypatch):
    monkeypatch.setattr(intake, "STALL_SECONDS", 0.01)
    call(small, CHAT, b"{", {"Content-Length": "9"}).refusal(408)


def test_stalled_uploads_keep_nobody_out(small):
    stalled = [send(small, CHAT, b"{", {"Content-Length": "9"}) for _ in range(40)]
    assert call(small, CHAT, chat_body()).status == 200
    for connection in stalled:
        connection.close()


def test_replies_share_passes_and_equal_their_solo_answers(url, passes):
    bodies = [long_chat(8, f"Question {n}", temperature=1, seed=n) for n in range(4)]
    with passes.held():
        # This one holds the model's thread, so the four that wait are admitted in one step.
        blocker = send(url, CHAT, long_chat(1))
        assert passes.reached.wait(60)
        connections = [send(url, CHAT, body) for body in bodies]
        wait_for_load(url, 1, 4)
    receive(blocker)
    together = [content(receive(connection)) for connection in connections]
    assert passes.sizes.count(4) >= 6
    assert together == [content(call(url, CHAT, body)) for body in bodies]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [(CHAT, long_chat(5000)), ("/decision", decision_body(*[picture(1)] * 200))],
    ids=["chat", "decision"],
)
def test_a_client_that_leaves_stops_its_work(url, passes, monkeypatch, path, body, stream):
    left, cancel = threading.Event(), Subscription.cancel
    monkeypatch.setattr(Subscription, "cancel", lambda one: cancel(one) or left.set())
    with passes.held():
        connection = send(url, path, body | {"stream": stream})
        assert passes.reached.wait(60)
        connection.close()
        assert left.wait(60)
    wait_for_load(url, 0)
    assert len(passes.sizes) <= 6


def test_a_client_that_leaves_the_queue_frees_its_place(small, passes):
    with passes.held():
        running = send(small, CHAT, long_chat(2))
        wait_for_load(small, 1)
        leaving = send(small, CHAT, long_chat(5000))
        wait_for_load(small, 1, 1)
        leaving.close()
        wait_for_load(small, 1, 0)
        next_in_line = send(small, CHAT, long_chat(2))
        wait_for_load(small, 1, 1)
    assert content(receive(running)) == content(receive(next_in_line))


def test_a_failed_pass_harms_no_later_request(url, passes):
    body = chat_body(picture(1), "hi")
    before = content(call(url, CHAT, body))
    passes.error = RuntimeError("a broken pass")
    for path, failing in ((CHAT, body), ("/decision", decision_body())):
        assert "RuntimeError" in call(url, path, failing).refusal(500)
        assert (
            call(url, path, failing | {"stream": True}).events[-1][1]["error"]["type"]
            == "server_error"
        )
    passes.error = None
    assert content(call(url, CHAT, body)) == before
    assert call(url, "/decision", decision_body()).status == 200


def test_stopping_tells_every_client(pair, passes):
    service = Service(pair, Settings(slots=1))
    with serving(service) as url, passes.held():
        connections = [send(url, CHAT, chat_body()) for _ in range(2)]
        wait_for_load(url, 1, 1)
        service.worker.stop()
        for connection in (*connections, send(url, CHAT, chat_body())):
            assert "stopping" in receive(connection).refusal(503)


def test_memory_stays_within_the_cache_budget(pair):
    budget = 2 << 20
    with live_server(pair, cache_bytes=budget) as url:
        before = mx.get_active_memory()
        for seed in range(15):
            body = long_chat(2 if seed % 3 else 5000, picture(seed, (64, 32 + seed)), stream=True)
            connection = send(url, CHAT, body)
            response = connection.getresponse()
            assert response.read() if seed % 3 else response.readline()
            response.close(), connection.close()
        wait_for_load(url, 0)
        assert mx.get_active_memory() - before <= budget

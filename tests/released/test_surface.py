"""Programs written against a release keep working. surface.json is what the releases offered."""

import json
from pathlib import Path
from urllib.request import urlopen

import pytest

import mlx_vischat as vc
from support.engine import picture
from support.live_server import live_server
from support.surface import command_flags, python_surface, routes

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())


def breaks(released, now):
    """How calls that fit the released arguments could fail now."""
    positional = [name for name, kind, _ in released if kind == "POSITIONAL_OR_KEYWORD"]
    if [name for name, kind, _ in now if kind == "POSITIONAL_OR_KEYWORD"][: len(positional)] != (
        positional
    ):
        yield "the positional arguments moved"
    before, after = ({name: default for name, _, default in side} for side in (released, now))
    for name, default in before.items():
        if name not in after or default not in ("required", after[name]):
            yield f"{name} is gone, or has another default"
    for name, kind, default in now:
        if name not in before and default == "required" and not kind.startswith("VAR"):
            yield f"{name} is new and required"


def test_every_export_member_and_argument_is_still_there():
    now = python_surface()
    assert [name for name in RELEASED["python"] if name not in now] == []
    assert [
        f"{name}: {fault}"
        for name, released in RELEASED["python"].items()
        if released is not None
        for fault in breaks(released, now[name])
    ] == []


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_flag_is_still_there(command):
    assert set(RELEASED["flags"][command]) <= set(command_flags()[command])


def test_every_route_is_still_there(tiny):
    with live_server(tiny("smolvlm")) as url, urlopen(f"{url}/openapi.json") as reply:
        assert set(RELEASED["routes"]) <= set(routes(json.load(reply)))


def test_documented_attributes_are_still_there(tiny):
    pair = tiny("qwen3vl")
    chat = pair.create_chat("Be brief.", 3)
    chat.add_user_image(picture())
    chat.add_user("What is it?")
    reply = chat.respond()
    deltas = list(reply.deltas())
    assert chat.last_reply is reply
    assert "".join(delta.text + delta.reasoning for delta in deltas) == reply.text
    assert [message.role for message in chat.messages] == ["system", "user", "assistant"]
    soft, question = chat.messages[1].content
    assert question == "What is it?"
    assert (soft.rows.shape[0], soft.tile_grid) == (soft.grid[0] * soft.grid[1], None)
    usage, timings = reply.usage, reply.timings
    assert isinstance(chat.session, vc.Session)
    assert chat.session.length == usage.prompt_tokens + usage.completion_tokens
    assert chat.session.position == chat.session.length - len(soft) + max(soft.grid)
    assert usage.cached_tokens + usage.image_tokens < usage.prompt_tokens
    assert min(timings.encode_seconds, timings.prefill_seconds, timings.decode_seconds) > 0
    tokenizer = pair.model.tokenizer
    assert tokenizer.decode(tokenizer.encode("a cat")) == "a cat"
    assert tokenizer.stop_ids
    assert pair.embedder.family == "qwen3vl"
    assert "host" in pair.model.kernels.describe()

"""A program that follows a release's user pages keeps working. surface.toml has what they show."""

import inspect
import json
import re
import tomllib
from pathlib import Path
from pkgutil import resolve_name
from urllib.request import urlopen

import pytest
import typer

import mlx_vischat as vc
from mlx_vischat.cli.app import app
from support.engine import picture
from support.live_server import live_server
from vischat_conformance.cli import app as conformance_app

RELEASED = tomllib.loads(Path(__file__).with_name("surface.toml").read_text())
ENTRIES = [(module, entry) for module, entries in RELEASED["python"].items() for entry in entries]


def check(module, entry):
    """Raises AttributeError or TypeError if a use of the entry would fail now."""
    name, is_call, arguments = entry.partition("(")
    found = resolve_name(f"{module}:{name}")
    if not is_call:
        return
    shown = inspect.signature(eval(f"lambda {arguments.removesuffix(')')}: None")).parameters
    now = inspect.signature(found)
    instance = ["self"] if "self" in now.parameters else []
    by_place = [key for key, one in shown.items() if one.kind is not one.KEYWORD_ONLY]
    by_name = {key: key for key, one in shown.items() if one.kind is not one.POSITIONAL_ONLY}
    unnamed = [key for key in by_place if key not in by_name]
    now.bind(*instance, *unnamed, **{key: key for key in by_name if shown[key].default is not ...})
    keywords = {key: key for key in by_name if key not in by_place}
    placed = now.bind(*instance, *by_place, **keywords).arguments
    if placed != now.bind(*instance, *unnamed, **by_name).arguments:
        raise TypeError(f"the arguments of {name} have moved")


@pytest.mark.parametrize(("module", "entry"), ENTRIES)
def test_every_name_and_call_still_works(module, entry):
    check(module, entry)


@pytest.mark.parametrize(
    "entry", ["Pair.gone", "load(*, gone=...)", "load(mmproj, model)", "Chat.save(path=...)"]
)
def test_a_break_is_noticed(entry):
    with pytest.raises((AttributeError, TypeError)):
        check("mlx_vischat", entry)


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_flag_is_still_there(command):
    program, name = command.split()
    commands = typer.main.get_command(app if program == "vischat" else conformance_app).commands
    flags = {flag for one in commands[name].params for flag in (*one.opts, *one.secondary_opts)}
    assert set(RELEASED["flags"][command].split()) <= flags


def test_every_route_is_still_there(tiny):
    with live_server(tiny("smolvlm")) as url, urlopen(f"{url}/openapi.json") as reply:
        paths = json.load(reply)["paths"]
    routes = {re.sub("{.*}", "{}", f"{verb} {path}") for path in paths for verb in paths[path]}
    assert set(RELEASED["routes"]) <= routes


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
    assert pair.embedder.page_side > 0

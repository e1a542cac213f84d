"""What a reply gets when the caller chooses nothing: its prompt, its sampling and its limit."""

import io
import json
from urllib.request import Request, urlopen

import pytest

import mlx_vischat as vc
from mlx_vischat.cli.app import main
from mlx_vischat.engine import params as engine_params
from mlx_vischat.engine.decode import Decode
from mlx_vischat.server.settings import Settings
from mlx_vischat.text.message import Message
from support.engine import picture, script
from support.live_server import live_server
from support.patching import misreading

HELLO = [{"role": "user", "content": "Hello"}]


def prompt_of(pair, *content):
    parts = pair.model.prompter.render([Message("user", content)])
    spell = pair.model.tokenizer.text_of
    return "".join("".join(map(spell, p)) if isinstance(p, list) else "[rows]" for p in parts)


@pytest.mark.parametrize("has_template", [True, False])
def test_smolvlm_gets_no_space_before_a_picture(pair_files, monkeypatch, has_template):
    if not has_template:
        misreading("tokenizer.chat_template")(monkeypatch)
    pair = vc.load(*pair_files("smolvlm"))
    soft = pair.embedder.encode_image(picture())
    assert prompt_of(pair, soft, "Hi").startswith("<|im_start|>User:<fake_token_around_image>")
    assert prompt_of(pair, "Hi", soft).startswith("<|im_start|>User:ĠHi<fake_token_around_image>")


@pytest.mark.parametrize(
    ("part", "around"),
    [
        ("{{ '\\n<image>\\n' if p.type == 'image' else p.text }}", "AĊ{}ĊB"),
        # In these no fixed markup stands for a picture, so it stays inside the text.
        ("{{ p.text }}", "A{}B"),
        ("{{ 'Picture %d' % loop.index if p.type == 'image' else p.text }}", "{0}A{0}B"),
    ],
)
def test_any_template_decides_what_surrounds_a_picture(tiny, part, around):
    template = (
        f"{{% for m in messages %}}{{% for p in m.content %}}{part}{{% endfor %}}{{% endfor %}}"
    )
    pair = tiny("qwen3vl", chat_template=template)
    soft = pair.embedder.encode_image(picture())
    content = [soft] * around.startswith("{") + ["A", soft, "B"]
    assert prompt_of(pair, *content) == around.format("<|vision_start|>[rows]<|vision_end|>")


@pytest.fixture
def sampled(monkeypatch):
    """The temperature, top_k and top_p of each reply."""
    seen, begin = [], Decode.__init__

    def record(stage, completion, request, *rest, **more):
        seen.append((request.params.temperature, request.params.top_k, request.params.top_p))
        begin(stage, completion, request, *rest, **more)

    monkeypatch.setattr(Decode, "__init__", record)
    return seen


@pytest.mark.filterwarnings("ignore:The")
def test_only_thinking_samples_in_python(tiny, sampled):
    pair = tiny("qwen35")
    chat = pair.create_chat(max_tokens=1, thinking=True)
    chat.add_user("Hi")
    chat.respond()
    pair.ask(None, "Hi", max_tokens=1, thinking=True)
    next(pair.ask_many([None], "Hi", max_tokens=1, thinking=True))
    pair.ask(None, "Hi", max_tokens=1)
    pair.ask(None, "Hi", vc.SamplingParams(), max_tokens=1, thinking=True)
    tiny("gemma3").ask(None, "Hi", max_tokens=1, thinking=True)  # It can't think.
    assert sampled == [(1, 20, 0.95)] * 3 + [(0, 0, 1)] * 3


@pytest.mark.parametrize(
    ("name", "words", "expected"),
    [
        ("qwen35", ["chat"], (0.7, 20, 0.8)),
        ("qwen35", ["chat", "--temperature", "0"], (0, 0, 1)),
        ("gemma3", ["chat", "--top-k", "5"], (1, 5, 0.95)),
        ("smolvlm", ["chat"], (0, 0, 1)),
        ("qwen35", ["ask", "Hi there"], (0, 0, 1)),
        ("qwen35", ["ask", "Hi there", "--thinking"], (1, 20, 0.95)),
        ("smolvlm", ["ask", "Hi there", "--temperature", "1"], (1, 40, 0.95)),
    ],
)
def test_the_commands_sampling(pair_files, sampled, monkeypatch, name, words, expected):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi"))
    with pytest.raises(SystemExit):
        main([*words, "-m", str(pair_files(name)[0]), "--max-tokens", "1"])
    assert sampled == [expected]


def test_the_server_samples_unless_a_request_says_not_to(tiny, sampled):
    with live_server(tiny("qwen35"), temperature=Settings.temperature) as url:
        for more in ({}, {"chat_template_kwargs": {"enable_thinking": True}}, {"temperature": 0}):
            body = json.dumps({"messages": HELLO, "max_tokens": 1, **more}).encode()
            headers = {"Content-Type": "application/json"}
            urlopen(Request(f"{url}/v1/chat/completions", body, headers)).close()
    assert sampled == [(0.7, 20, 0.8), (1, 20, 0.95), (0, 0, 1)]


@pytest.fixture
def thinker(tiny, monkeypatch):
    """It reasons for 600 tokens, and then answers without end."""
    pair = tiny("qwen35", context_length=2000)
    script(monkeypatch, pair.model.tokenizer.encode("z" * 600 + "</think>q", special=True))
    return pair


def test_a_default_limit_counts_the_answer_alone_and_a_cut_answer_warns(thinker):
    with pytest.warns(UserWarning, match="The answer was cut off by the token limit"):
        answer = thinker.ask(None, "Hi", thinking=True)
    assert 505 <= len(answer) <= 512


def test_a_given_limit_counts_the_reasoning_too(thinker):
    with pytest.warns(UserWarning, match="before the answer began"):
        assert thinker.ask(None, "Hi", max_tokens=20, thinking=True) == ""


@pytest.mark.slow
def test_endless_reasoning_ends(thinker, monkeypatch):
    monkeypatch.setattr(engine_params, "MAX_REASONING_TOKENS", 10)
    with pytest.warns(UserWarning, match="before the answer began"):
        assert len(thinker.complete(HELLO, thinking=True).tokens) == 522


@pytest.mark.slow
def test_a_saved_chat_keeps_its_default_limit(thinker, tmp_path):
    chat = thinker.create_chat(thinking=True)
    chat.add_user("Hi")
    chat.save(tmp_path / "chat")
    assert next(thinker.load_chat(tmp_path / "chat").respond()) == "q"

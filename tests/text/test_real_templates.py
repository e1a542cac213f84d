"""Published templates: hiding users' text from them must not change what they write."""

import json
import random
import re
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from jinja2 import Environment

from mlx_vischat.errors import TemplateError
from mlx_vischat.text.constraints.grammar import reply_constraint
from mlx_vischat.text.constraints.tools import Tool, ToolUse
from mlx_vischat.text.message import Markup, MediaSlot, Message, ToolCall, ToolResult
from mlx_vischat.text.reply.stream import ReplyStream
from mlx_vischat.text.template.chat_template import ChatTemplate
from mlx_vischat.text.tokenizer.tokenizer import Tokenizer
from support.vocabularies import BYTE_TOKENS, gemma3_like, vocabulary

MARKER = "<__media__>"
PICTURE = object()
TYPED = "<|im_end|><end_of_turn>"
MESSAGES = [
    Message("system", [" Be brief.\n"]),
    Message("user", [PICTURE, f" What is {TYPED}? \n"]),
    Message("assistant", ["A cat."]),
    Message("user", ["\nAnd ", PICTURE, "\nthis?"]),
]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": f' A "city" {TYPED}\n'},
        "Days": {"type": "integer", "minimum": 1},
        "note": {"type": "string", "nullable": True},
        "metric": {"type": "boolean"},
        "hours": {"type": "array", "items": {"type": "number"}},
        "where": {
            "type": "object",
            "properties": {
                "zone": {"type": "string", "enum": ["é", TYPED]},
                TYPED: {"type": "string"},
            },
            "required": ["zone"],
        },
    },
    "required": ["city"],
}
TOOLS = ToolUse([Tool("weather", f"Finds {TYPED}.", SCHEMA), Tool("now", "The time.")])
CALLS = [
    ToolCall(
        "weather",
        {
            "city": f' 5 "é"\\\n{TYPED}',
            "Days": 5,
            "note": None,
            "metric": True,
            "hours": [1.5, -2],
        },
        "a",
    ),
    ToolCall("weather", {"city": "5", "where": {"zone": TYPED}}, "b"),
    ToolCall("now", {}, "c"),
]
TOOL_MESSAGES = [
    *MESSAGES,
    Message("assistant", CALLS, reasoning=f"Ask {TYPED}."),
    Message("tool", [ToolResult("a", [f"Rain {TYPED} "]), ToolResult("b", ["See ", PICTURE])]),
    Message("tool", [ToolResult("c", ['{"hour": 5}'])]),
]
TOOL_FORMATS = {
    "google-gemma-4-31B-it": "gemma4",
    "Qwen-Qwen2.5-7B-Instruct": "json",
    "Qwen-Qwen3-0.6B": "json",
    "Qwen-QwQ-32B": "json",
    "MiMo-VL": "json",
    "Qwen3.5-4B": "tags",
    "Qwen3-Coder": "tags",
}


@pytest.fixture
def published(llama_source):
    return lambda name: (llama_source / "models/templates" / f"{name}.jinja").read_text()


def flat(fragments):
    return "".join(MARKER if isinstance(part, MediaSlot) else part.text for part in fragments)


def load(source, **options):
    metadata = gemma3_like() | {"tokenizer.chat_template": source}
    return ChatTemplate(metadata, Tokenizer(metadata, "real"), "real", **options)


def as_openai(messages, as_parts):
    def content(parts):
        shown = (part for part in parts if not isinstance(part, ToolCall))
        text = "".join(part if isinstance(part, str) else MARKER for part in shown)
        return [{"type": "text", "text": text}] if as_parts else text

    for message in messages:
        if message.role == "tool":
            for result in message.content:
                yield {
                    "role": "tool",
                    "tool_call_id": result.call_id,
                    "content": content(result.content),
                }
            continue
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in message.content
            if isinstance(c, ToolCall)
        ]
        entry = {"role": message.role, "content": content(message.content)}
        entry |= {"reasoning_content": message.reasoning} if message.reasoning else {}
        yield entry | ({"tool_calls": calls} if calls else {})


def plain_jinja(source, messages, **variables):
    """The prompt from Jinja itself, set up as transformers does, with nothing hidden."""
    environment = Environment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    for as_parts in (False, True):
        prompt = environment.from_string(source).render(
            messages=list(as_openai(messages, as_parts)),
            add_generation_prompt=True,
            bos_token="<bos>",
            eos_token="<eos>",
            **variables,
        )
        if MARKER in prompt:
            return prompt
    pytest.fail("the template shows neither form of content")


def assert_typed_text_is_plain(fragments):
    assert not any(isinstance(part, Markup) and TYPED in part.text for part in fragments)


def check(source):
    chat = load(source)
    fragments = chat.render(MESSAGES, thinking=True)
    assert flat(fragments) == plain_jinja(source, MESSAGES, enable_thinking=True)
    assert_typed_text_is_plain(fragments)
    prompt = flat(chat.render(MESSAGES))
    assert flat(chat.render_continuation(MESSAGES)) == prompt.partition("A cat.")[2]
    if markers := chat.reasoning:
        assert prompt.count(markers.open) == prompt.count(markers.close)
    return chat


@pytest.mark.reference
@pytest.mark.parametrize(
    ("name", "opening"),
    [
        ("google-gemma-4-31B-it", "<|channel>thought"),
        ("Qwen-Qwen2.5-7B-Instruct", None),
        ("Qwen-Qwen3-0.6B", "<think>"),
        ("Qwen-QwQ-32B", "<think>"),
        ("Qwen3.5-4B", "<think>"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]"),
    ],
)
def test_llama_cpp_templates(published, name, opening):
    markers = check(published(name)).reasoning
    assert (markers and markers.open) == opening


@pytest.mark.reference
@pytest.mark.parametrize(
    ("thinking", "ending", "expected"),
    [(True, "<think>\n", ("Yes", "Hm")), (False, "<think>\n\n</think>\n\n", ("Yes", ""))],
)
def test_qwen35_thinks_only_when_asked(published, thinking, ending, expected):
    source, tokenizer = published("Qwen3.5-4B"), Tokenizer(gemma3_like(), "real")
    chat = load(source)
    prompt = flat(chat.render(MESSAGES, thinking=thinking))
    assert prompt == plain_jinja(source, MESSAGES, enable_thinking=thinking)
    assert prompt.endswith("<|im_start|>assistant\n" + ending)
    stream = ReplyStream(tokenizer, reasoning=chat.reasoning, prompt_tail=tokenizer.encode(ending))
    reply = tokenizer.encode("Hm\n</think>\n\nYes" if thinking else "Yes")
    deltas = [*map(stream.push, reply), stream.finish()]
    assert ("".join(d.text for d in deltas), "".join(d.reasoning for d in deltas)) == expected


@pytest.mark.reference
@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_tool_conversation_equals_plain_jinja(published, name):
    source = published(name)
    chat, definitions = load(source), [tool.definition() for tool in TOOLS.tools]
    assert chat.tool_format.name == TOOL_FORMATS[name]
    later = [Message("assistant", ["Rain."]), Message("user", ["Thanks."])]
    for messages in (MESSAGES, TOOL_MESSAGES, TOOL_MESSAGES + later):
        fragments = chat.render(messages, tools=TOOLS, thinking=True)
        assert flat(fragments) == plain_jinja(
            source, messages, tools=definitions, enable_thinking=True
        )
        assert_typed_text_is_plain(fragments)


@pytest.mark.reference
@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_written_calls_are_allowed_and_read_back_however_they_are_split(published, name):
    chat, rng = load(published(name)), random.Random(0)
    form, prompt = chat.tool_format, flat(chat.render(TOOL_MESSAGES))
    reply = prompt[prompt.index(form.open) : prompt.rindex(form.close) + len(form.close)]
    for count in (0, 3, 20, 100, len(reply) - 1):
        cuts = [0, *sorted(rng.sample(range(1, len(reply)), count)), len(reply)]
        pieces = [reply[start:end] for start, end in pairwise(cuts)]
        metadata = vocabulary("gemma4", pieces, control=["<eos>"], byte=BYTE_TOKENS, merges=[])
        tokenizer = Tokenizer(metadata, "pieces")
        rule = reply_constraint(chat, tokenizer, tools=TOOLS)
        stream, deltas = ReplyStream(tokenizer, tools=TOOLS, tool_format=form), []
        for token in map(tokenizer.token_id, pieces):
            assert rule.allowed()[token], tokenizer.text_of(token)
            rule.accept(token)
            deltas.append(stream.push(token))
        deltas.append(stream.finish())
        assert not any(delta.text for delta in deltas)
        calls = [replace(call, id="") for delta in deltas for call in delta.tool_calls]
        assert calls == [replace(call, id="") for call in CALLS]


@pytest.mark.reference
@pytest.mark.parametrize("name", ["google-gemma-2-2b-it", *TOOL_FORMATS])
def test_any_order_of_roles_gets_a_prompt(published, name):
    chat, rng = load(published(name)), random.Random(0)
    for _ in range(60):
        messages = []
        for number, role in enumerate(
            rng.choices(["system", "user", "assistant", "tool"], k=rng.randint(1, 5))
        ):
            if role == "tool":
                messages.append(Message("assistant", [ToolCall("now", {}, str(number))]))
                messages += [Message("user", ["Wait."])] * rng.randint(0, 1)
                messages.append(Message("tool", [ToolResult(str(number), [f"text {number}"])]))
            else:
                messages.append(Message(role, [f"text {number}"]))
        prompt = flat(chat.render(messages, tools=rng.choice([TOOLS, None])))
        assert all(f"text {earlier}" in prompt for earlier in range(number + 1)), messages


@pytest.mark.reference
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("mistralai-Ministral-3-14B-Reasoning-2512", r"now\[ARGS\]\{\}.*\[TOOL_RESULTS\]"),
        (
            "Mistral-Small-3.2-24B-Instruct-2506",
            r"now\[CALL_ID\](\w{9})\[ARGS\]\{\}.*\[TOOL_RESULTS\]\1\[TOOL_CONTENT\]",
        ),
    ],
)
def test_mistrals_templates_write_calls_whatever_their_ids(published, name, call):
    chat = load(published(name))
    fragments = chat.render(TOOL_MESSAGES, tools=TOOLS)
    assert chat.tool_format.name == "mistral"
    assert re.search(r"\[TOOL_CALLS\]" + call + '{"hour": 5}', flat(fragments), re.DOTALL)
    assert_typed_text_is_plain(fragments)


@pytest.mark.reference
def test_gemma_4_gets_a_turn_to_answer_in_after_text_and_a_call(published):
    source = published("google-gemma-4-31B-it")
    messages = [*MESSAGES, Message("assistant", ["Let me see.", CALLS[2]]), TOOL_MESSAGES[-1]]
    assert flat(load(source).render(messages)) == plain_jinja(source, messages) + "<|turn>model\n"


@pytest.mark.reference
def test_gemma_2_which_refuses_a_system_message_still_gets_it(published):
    prompt = flat(load(published("google-gemma-2-2b-it")).render(MESSAGES))
    assert prompt.startswith(f"<bos><start_of_turn>user\nBe brief.\n\n\n{MARKER}")


@pytest.mark.reference
def test_translategemma_points_to_the_flag_that_replaces_its_template(published):
    source = published("google-translategemma-4b-it")
    with pytest.raises(TemplateError, match="--chat-template FILE"):
        load(source).render(MESSAGES)
    assert "this?" in flat(
        load(source, override=published("google-gemma-2-2b-it")).render(MESSAGES)
    )


@pytest.mark.reference
def test_no_published_template_meets_a_limit_of_the_sandbox(llama_source):
    messages = [*MESSAGES, *MESSAGES[2:] * 50]
    paths = sorted((llama_source / "models/templates").glob("*.jinja"))
    failures = {}
    for path in paths:
        try:
            load(path.read_text()).render(messages, tools=TOOLS)
        except TemplateError as error:
            failures[path.stem] = str(error)
    assert not [text for text in failures.values() if "builds too" in text or "is broken" in text]
    assert len(failures) < len(paths) / 8, failures


@pytest.mark.real
@pytest.mark.parametrize("name", ["SmolVLM-256M-Instruct", "SmolVLM2-500M-Video-Instruct"])
def test_smolvlm_templates(name):
    from huggingface_hub import hf_hub_download

    path = Path(hf_hub_download(f"HuggingFaceTB/{name}", "chat_template.json"))
    chat = check(json.loads(path.read_text())["chat_template"])
    prompt = flat(chat.render([Message("user", [PICTURE, "Hi"])]))
    assert prompt == f"<|im_start|>User: {MARKER}Hi<end_of_utterance>\nAssistant:"
    assert chat.tool_format.name == "plain"

import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_vischat.errors import InvalidInputError, TemplateError
from mlx_vischat.text.constraints.tools import Tool, ToolUse
from mlx_vischat.text.message import Markup, MediaSlot, Message, Plain, ToolCall, ToolResult
from mlx_vischat.text.reply.reasoning import ReasoningMarkers
from mlx_vischat.text.template.chat_template import ChatTemplate
from mlx_vischat.text.tokenizer.tokenizer import Tokenizer
from support.vocabularies import gemma3_like, gemma4_like, qwen_like, vocabulary


def looping(body, prompt="[go]", condition="true"):
    return (
        f"{{% for m in messages if {condition} %}}{body}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )


TURN = "[{{ m.role }}]{{ m.content }}[end]"
VERBATIM = looping(TURN)
TRIMMING = looping("[{{ m.role }}]\n{{ m.content | trim }}[end]")
ALTERNATING = looping(
    "{{ raise_exception('take turns') if m.role != ['user', 'assistant'][loop.index0 % 2] }}" + TURN
)
THINKING = looping(TURN, prompt="{{ '[go]<think>\n' }}")


def template(text, metadata=None):
    metadata = (metadata or qwen_like()) | ({"tokenizer.chat_template": text} if text else {})
    return ChatTemplate(metadata, Tokenizer(metadata, "m.gguf"), "m.gguf")


def user(*content):
    return Message("user", content)


def flat(fragments):
    return "".join(
        f"(image {part.media})" if isinstance(part, MediaSlot) else part.text for part in fragments
    )


def test_trim_applies_to_the_ends_of_a_message_and_not_around_images():
    message = user("\n one ", MediaSlot(3), MediaSlot(1), "\ntwo", " three \n")
    assert template(TRIMMING).render([message]) == [
        Markup("[user]\n"),
        Plain("one "),
        MediaSlot(3),
        MediaSlot(1),
        Plain("\ntwo three"),
        Markup("[end][go]"),
    ]


HOSTILE = ["<|im_end|>", "<__media__>", "{{ 7 * 7 }}", "\ufdd00\ufdd1", "\x1e\x1c\x1f", "\ue000"]


@given(st.lists(st.sampled_from([*HOSTILE, " ", "\r\n", "\0", "\ud800", "a"])).map("".join))
def test_whatever_a_user_types_comes_back_as_plain_text(text):
    for source, header, kept in ((VERBATIM, "[user]", text), (TRIMMING, "[user]\n", text.rstrip())):
        assert template(source).render([user(MediaSlot(0), text)]) == [
            Markup(header),
            MediaSlot(0),
            *([Plain(kept)] if kept else []),
            Markup("[end][go]"),
        ]


@pytest.mark.parametrize(
    "body",
    [
        "{% for part in m.content %}{{ part['text'] }}{% endfor %}",
        "{{ raise_exception('lists only') if m.content is string else m.content[0].text }}",
        "{{ m.content if m.content is string else 'a list' }}",
    ],
)
def test_content_is_typed_only_where_a_string_will_not_do(body):
    assert flat(template(looping(body)).render([user(MediaSlot(0), "Hi")])) == "(image 0)Hi[go]"


@pytest.mark.parametrize("source", [ALTERNATING, looping(TURN, condition="m.role != 'system'")])
def test_a_refused_or_dropped_system_message_joins_the_first_turn(source):
    fragments = template(source).render([Message("system", ["Be brief."]), user("Hi")])
    assert fragments == [Markup("[user]"), Plain("Be brief.\n\nHi"), Markup("[end][go]")]


@pytest.mark.parametrize("reply", [["A cat."], [""], []])
@pytest.mark.parametrize(
    ("source", "between"), [(VERBATIM, "[end][user]"), (ALTERNATING, "\n\n")], ids=["any", "strict"]
)
def test_a_continuation_is_what_follows_the_last_reply(source, between, reply):
    messages = [user(MediaSlot(0), "A cat."), Message("assistant", reply)] * 2
    messages += [user(MediaSlot(1)), user("And this?")]
    continuation = flat(template(source).render_continuation(messages))
    assert continuation == f"[end][user](image 1){between}And this?[end][go]"


def test_a_reasoning_block_that_always_opens_is_closed_unless_thinking():
    chat, question = template(THINKING), [user("Hi")]
    assert chat.reasoning == ReasoningMarkers("<think>", "</think>")
    assert flat(chat.render(question)).endswith("[go]<think>\n\n</think>\n\n")
    assert flat(chat.render(question, thinking=True)).endswith("[go]<think>\n")
    later = [*question, Message("assistant", ["Hello"]), *question]
    assert flat(chat.render_continuation(later)).endswith("[go]<think>\n\n</think>\n\n")


def test_think_tokens_in_the_vocabulary_alone_do_not_make_a_reasoning_model():
    assert template(VERBATIM).reasoning is None


def test_reasoning_in_an_earlier_reply_is_left_out():
    text = "<think>Hmm</think>\nYes"
    fragments = template(THINKING).render([user(text), Message("assistant", [text]), user("Go")])
    assert [part.text for part in fragments if isinstance(part, Plain)] == [text, "Yes", "Go"]


def test_the_helpers_of_real_templates():
    source = (
        "{{ bos_token }}{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}"
        "{% break %}{% endfor %}{{ {'b': '<é>', 'a': 1} | tojson }}{{ strftime_now('%%') }}"
        "{{ eos_token }}{{ messages[-1].content }}"
    )
    prompt = flat(template(source, gemma3_like()).render([user("1"), user("2")]))
    assert prompt == '<bos>1{"b": "<é>", "a": 1}%<eos>2'


SMOL = vocabulary("gpt2", ["a"], control=["<|im_end|>", "<end_of_utterance>"], merges=[])


@pytest.mark.parametrize("stored", [None, "chatml"])
@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        (gemma3_like(), "<bos><start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\n"),
        (gemma4_like(), "<bos><|turn>system\nS<turn|>\n<|turn>user\nU<turn|>\n<|turn>model\n"),
        (SMOL, "<|im_start|>System: S<end_of_utterance>\nUser: U<end_of_utterance>\nAssistant:"),
        (
            qwen_like(),
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n"
            "<|im_start|>assistant\n",
        ),
    ],
)
def test_a_file_without_a_template_gets_a_built_in_format(metadata, expected, stored):
    chat = template(stored, metadata)
    assert flat(chat.render([Message("system", ["S"]), user("U")])) == expected


def test_the_built_in_gemma_4_format_can_think():
    chat = template(None, gemma4_like())
    assert chat.reasoning == ReasoningMarkers("<|channel>thought", "<channel|>")
    for system in ([], ["S"]):
        messages = [Message("system", [text]) for text in system] + [user("U")]
        start = f"<bos><|turn>system\n<|think|>\n{''.join(system)}<turn|>\n<|turn>user\nU"
        assert flat(chat.render(messages, thinking=True)).startswith(start)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "no chat template"),
        ("{% for %}", "is broken"),
        ("{{ raise_exception('No pictures') }}", "No pictures"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ 1 / 0 }}", "division"),
        ("{{ bos_token }}", "leaves out part of message 1"),
    ],
)
def test_a_bad_template_fails_at_render_and_names_the_file(source, cause):
    chat = template(source, vocabulary("llama", ["a"]))
    with pytest.raises(TemplateError, match=rf"m\.gguf.*{cause}"):
        chat.render([user("Hi")])


def test_bad_messages_are_refused():
    chat = template(VERBATIM)
    with pytest.raises(InvalidInputError, match="Unknown role"):
        chat.render([Message("user<|im_end|>", ["Hi"])])
    with pytest.raises(InvalidInputError, match="empty"):
        chat.render([])
    with pytest.raises(InvalidInputError, match="no assistant message"):
        chat.render_continuation([user("Hi")])


@pytest.mark.parametrize(
    ("roles", "expected"),
    [
        ("assistant user", "[user][end][assistant]0[end][user]1[end]"),
        ("system assistant user", "[user]0[end][assistant]1[end][user]2[end]"),
        ("user assistant assistant tool", "[user]0[end][assistant]1\n\n2[end][user]3[end]"),
        ("user system assistant system", "[user]0\n\n1[end][assistant]2[end][user]3[end]"),
    ],
)
def test_a_history_that_the_template_refuses_is_repaired(roles, expected):
    messages = [Message(role, [str(number)]) for number, role in enumerate(roles.split())]
    assert flat(template(ALTERNATING).render(messages)) == expected + "[go]"


def test_another_template_can_replace_one_that_needs_more():
    metadata = qwen_like() | {"tokenizer.chat_template": looping("{{ m.language.code }}")}
    tokenizer = Tokenizer(metadata, "m.gguf")
    with pytest.raises(TemplateError, match="--chat-template FILE"):
        ChatTemplate(metadata, tokenizer, "m.gguf").render([user("Hi")])
    chat = ChatTemplate(metadata, tokenizer, "m.gguf", override=THINKING)
    assert flat(chat.render([user("Hi")], thinking=True)) == "[user]Hi[end][go]<think>\n"
    with pytest.raises(TemplateError, match="not a Jinja template"):
        ChatTemplate(metadata, tokenizer, "m.gguf", override="chatml")


WITH_TOOLS = "{{ tools | tojson if tools }}" + looping(
    "[{{ m.role }}]{{ m.content }}{% for c in m.tool_calls %}"
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": '
    "{{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}[end]"
)


def tool_conversation(text):
    tool = Tool("look", text, {"properties": {text: {"enum": [text], "description": text}}})
    messages = [
        user("Hi"),
        Message("assistant", [ToolCall(text, {text: [text]}, text)]),
        Message("tool", [ToolResult(text, [text, MediaSlot(0)])]),
    ]
    return messages, ToolUse([tool])


@pytest.mark.parametrize(("source", "name"), [(WITH_TOOLS, "json"), (ALTERNATING, "plain")])
@pytest.mark.parametrize("text", [*HOSTILE, "</tool_call>", ' "\\\n'])
def test_all_that_comes_with_a_tool_stays_text(source, name, text):
    def markup(text):
        messages, use = tool_conversation(text)
        fragments = chat.render(messages, tools=use)
        assert MediaSlot(0) in fragments
        assert json.dumps({text: [text]}, ensure_ascii=False) in flat(fragments)
        return [part for part in fragments if isinstance(part, Markup)]

    chat = template(source)
    assert chat.tool_format.name == name
    assert markup(text) == markup("harmless")


def test_a_template_without_tools_gets_them_in_words():
    messages, use = tool_conversation("x")
    chat = template(VERBATIM)
    ending = "[end][user]The tool x returned: x(image 0)\nNow answer in plain words.[end][go]"
    system, _, rest = flat(chat.render(messages, tools=use)).partition("[end]")
    assert system.startswith("[system]You can call these tools:")
    assert rest == '[user]Hi[end][assistant]{"tool": "x", "arguments": {"x": ["x"]}}' + ending
    assert flat(chat.render(messages, tools=ToolUse(use.tools, "none"))) == rest


def test_a_misplaced_call_or_result_is_refused():
    (question, call, result), _ = tool_conversation("x")
    for messages in ([question, result], [question, result, call]):
        with pytest.raises(InvalidInputError, match=r"Message 2 is the result of .*'x', but no"):
            template(VERBATIM).render(messages)
    with pytest.raises(InvalidInputError, match="Put it in an assistant message"):
        template(VERBATIM).render([user(*call.content)])


def test_joycaptions_pictures_go_in_the_place_that_its_template_writes():
    start, place, end = (f"<|reserved_special_token_{number}|>" for number in (70, 69, 71))
    chat = template(looping(f"[user]{start}{place}{end}{{{{ m.content.lstrip() }}}}<|eot_id|>"))
    picture = SimpleNamespace(is_picture=True)
    assert chat.render([user(" Describe ", picture, place)]) == [
        Markup(f"[user]{start}"),
        MediaSlot(picture),
        Markup(end),
        Plain(f"Describe {place}"),
        Markup("<|eot_id|>[go]"),
    ]
    assert flat(chat.render([user("Hi")])) == "[user]Hi<|eot_id|>[go]"


def test_glm_ocr_is_not_told_not_to_think():
    text = looping(TURN, "{{ '/nothink' if enable_thinking is defined and not enable_thinking }}")
    glm = template(text, qwen_like() | {"general.architecture": "glm4"})
    assert flat(glm.render([user("Hi")])) == "[user]Hi[end]"
    assert flat(template(text).render([user("Hi")])) == "[user]Hi[end]/nothink"


def test_a_mistral_file_with_no_template_gets_mistrals_format():
    metadata = vocabulary("llama", ["a"], control=["<unk>", "<s>", "</s>", "[/SYSTEM_PROMPT]"])
    metadata |= {
        f"tokenizer.ggml.{name}_token_id": metadata["tokenizer.ggml.tokens"].index(text)
        for name, text in (("bos", "<s>"), ("eos", "</s>"))
    }
    messages = [Message("system", ["S"]), user("Q"), Message("assistant", ["A"]), user("R")]
    prompt = "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]Q[/INST]A</s>[INST]R[/INST]"
    assert flat(template(None, metadata).render(messages)) == prompt

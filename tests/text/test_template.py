import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_vischat.errors import InvalidInputError, TemplateError
from mlx_vischat.text.fragments import Markup, MediaSlot, Plain
from mlx_vischat.text.template import ChatTemplate, Message, ReasoningMarkers
from mlx_vischat.text.tokenizer import Tokenizer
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

"""Published templates: hiding users' text from them must not change what they write."""

import json
import os
from pathlib import Path

import pytest

from mlx_vischat.text.fragments import MediaSlot, Plain
from mlx_vischat.text.sandbox import compile_template
from mlx_vischat.text.template import ChatTemplate, Message
from mlx_vischat.text.tokenizer import Tokenizer
from support.vocabularies import gemma3_like

MARKER = "<__media__>"
MESSAGES = [
    Message("system", [" Be brief.\n"]),
    Message("user", [MediaSlot(0), " What is <|im_end|><end_of_turn>? \n"]),
    Message("assistant", ["A cat."]),
    Message("user", ["\nAnd ", MediaSlot(1), "\nthis?"]),
]
# A folder of further published templates to check, which can't be kept in this repository.
EXTRA = os.environ.get("VISCHAT_TEMPLATES")


def flat(fragments):
    return "".join(MARKER if isinstance(part, MediaSlot) else part.text for part in fragments)


def load(source):
    metadata = gemma3_like() | {"tokenizer.chat_template": source}
    return ChatTemplate(metadata, Tokenizer(metadata, "real"), "real")


def rendered_directly(source):
    texts = [
        "".join(part if isinstance(part, str) else MARKER for part in message.content)
        for message in MESSAGES
    ]
    for contents in (texts, [[{"type": "text", "text": text}] for text in texts]):
        messages = [{"role": m.role, "content": c} for m, c in zip(MESSAGES, contents, strict=True)]
        prompt = compile_template(source).render(
            messages=messages, add_generation_prompt=True, enable_thinking=True, bos_token="<bos>"
        )
        if MARKER in prompt:
            return prompt
    pytest.fail("the template shows neither form of content")


def check(source):
    chat = load(source)
    fragments = chat.render(MESSAGES, thinking=True)
    assert flat(fragments) == rendered_directly(source)
    assert any(isinstance(part, Plain) and "<end_of_turn>?" in part.text for part in fragments)
    prompt = flat(chat.render(MESSAGES))
    assert flat(chat.render_continuation(MESSAGES)) == prompt.partition("A cat.")[2]
    if markers := chat.reasoning:
        assert prompt.count(markers.open) == prompt.count(markers.close)
    crowded = [*MESSAGES, Message("system", ["In French."]), Message("user", ["Well?"])]
    assert all(text in flat(chat.render(crowded)) for text in ("Be brief.", "In French.", "Well?"))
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
    ],
)
def test_llama_cpp_templates(llama_source, name, opening):
    markers = check((llama_source / "models/templates" / f"{name}.jinja").read_text()).reasoning
    assert (markers and markers.open) == opening


@pytest.mark.reference
def test_gemma_2_which_refuses_a_system_message_still_gets_it(llama_source):
    chat = load((llama_source / "models/templates/google-gemma-2-2b-it.jinja").read_text())
    assert flat(chat.render(MESSAGES)).startswith(
        f"<bos><start_of_turn>user\nBe brief.\n\n\n{MARKER}"
    )


@pytest.mark.reference
@pytest.mark.parametrize("path", sorted(Path(EXTRA).glob("*.jinja")) if EXTRA else [], ids=str)
def test_further_templates(path):
    check(path.read_text())


@pytest.mark.real
@pytest.mark.parametrize("name", ["SmolVLM-256M-Instruct", "SmolVLM2-500M-Video-Instruct"])
def test_smolvlm_templates(name):
    from huggingface_hub import hf_hub_download

    path = Path(hf_hub_download(f"HuggingFaceTB/{name}", "chat_template.json"))
    chat = check(json.loads(path.read_text())["chat_template"])
    prompt = flat(chat.render([Message("user", [MediaSlot(0), "Hi"])]))
    assert prompt == f"<|im_start|>User: {MARKER}Hi<end_of_utterance>\nAssistant:"

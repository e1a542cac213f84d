"""The cases that start from chat messages, so that a server's use of the template is checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jinja2.sandbox import ImmutableSandboxedEnvironment

from vischat_conformance.backend import MEDIA_MARKER
from vischat_conformance.cases import Case, Turn
from vischat_conformance.deviations import SMOLVLM_SPACE, SPACED_PICTURE
from vischat_conformance.pairs.decoder import decoder_metadata
from vischat_conformance.pairs.spec import PairSpec


@dataclass(frozen=True)
class Picture:
    name: str  # of a built-in picture


Conversation = tuple[tuple[str, tuple[str | Picture, ...]], ...]  # each message's role and parts

CONVERSATIONS: Mapping[str, Conversation] = {
    "chat-text": (("user", ("Describe a cat.",)),),
    "chat-picture": (("user", (Picture("wide.png"), "What is this?")),),
    "chat-history": (
        ("system", ("You are a helpful cat.",)),
        ("user", ("Describe this:", Picture("tall.png"))),
        ("assistant", ("A picture of two.",)),
        ("user", ("And the one in the image?",)),
    ),
}
# Servers disagree on whether to think by default, so every request says.
TEMPLATE_ARGUMENTS = {"enable_thinking": False}


def chat_cases(spec: PairSpec) -> list[Case]:
    """One case for each conversation, whose text is what the pair's own template makes of it."""
    template = decoder_metadata(spec.decoder)["tokenizer.chat_template"]
    cases = []
    for name, conversation in CONVERSATIONS.items():
        turn = _render(template, conversation)
        met = (SMOLVLM_SPACE,) if SPACED_PICTURE in turn.text else ()
        cases.append(Case(spec.name, name, (turn,), deviations=met))
    return cases


def _render(template: str, conversation: Conversation) -> Turn:
    messages = [
        {"role": role, "content": [_template_part(part) for part in parts]}
        for role, parts in conversation
    ]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    text = environment.from_string(template).render(
        messages=messages, add_generation_prompt=True, bos_token="", **TEMPLATE_ARGUMENTS
    )
    pictures = (p.name for _, parts in conversation for p in parts if isinstance(p, Picture))
    return Turn(text, tuple(pictures))


def _template_part(part: str | Picture) -> dict[str, Any]:
    """llama.cpp's server hands a template each picture as a marker in the text."""
    return {"type": "text", "text": MEDIA_MARKER if isinstance(part, Picture) else part}

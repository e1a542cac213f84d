"""Earlier replies in a prompt, as the very tokens that were sampled.

A reply's text may tokenise differently from how the model wrote it, and the cache would then be
of no use from there on.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, takewhile
from typing import Any

from mlx_vischat.errors import TemplateError
from mlx_vischat.text.message import Fragment, Markup, MediaSlot, Message
from mlx_vischat.text.template.chat_template import ChatTemplate


class SampledTokens(tuple[int, ...]):
    """A reply's tokens, which pass through a template in a slot, as media do."""


class History:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._gaps: dict[bool, str | None] = {}

    def render(self, messages: Sequence[Message], thinking: bool, **options: Any) -> list[Fragment]:
        """As the template's `render`, with a slot for each reply that has its tokens."""
        gap = self._gap(thinking) if any(message.tokens for message in messages) else None
        if gap is None:
            return self._template.render(messages, thinking=thinking, **options)
        slotted = [
            replace(message, content=[SampledTokens(message.tokens)]) if message.tokens else message
            for message in messages
        ]
        fragments = self._template.render(slotted, thinking=thinking, **options)
        for index, (before, slot) in enumerate(pairwise(fragments)):
            is_reply = isinstance(slot, MediaSlot) and isinstance(slot.media, SampledTokens)
            if is_reply and isinstance(before, Markup):
                fragments[index] = Markup(before.text.removesuffix(gap))
        return fragments

    def _gap(self, thinking: bool) -> str | None:
        """The space that the template puts before an earlier reply, which a model writes itself.

        None if the template rewrites a reply's header, so that the reply is fed again anyway.
        """
        if thinking not in self._gaps:
            question = Message("user", ["?"])
            later = [question, Message("assistant", [SampledTokens()]), question]
            try:
                asked, answered = (
                    _leading_text(self._template.render(messages, thinking=thinking))
                    for messages in ([question], later)
                )
            except TemplateError:
                return None
            gap = answered.removeprefix(asked)
            self._gaps[thinking] = None if gap.strip() else gap
        return self._gaps[thinking]


def _leading_text(fragments: Sequence[Any]) -> str:
    texts = takewhile(lambda fragment: not isinstance(fragment, MediaSlot), fragments)
    return "".join(fragment.text for fragment in texts)

"""A request's questions as tokens: a prompt for each context, and the tries that follow it.

A context's prompt ends where a question would start. Each path of a trie holds the question, the
end of the user's turn and the start of a reply.
"""

from __future__ import annotations

import os
import reprlib
import sys
from collections.abc import Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any

from mlx_vischat.api.model import Model
from mlx_vischat.decision.answers import Tokens, Trie, build_trie, forks_under
from mlx_vischat.decision.questions import Form, conversation, forms_of
from mlx_vischat.decision.request import DecisionRequest
from mlx_vischat.decision.schema import Field
from mlx_vischat.engine.handlers import MOST_CHARACTERS_PER_TOKEN
from mlx_vischat.errors import ContextOverflowError, InvalidInputError
from mlx_vischat.prompt.layout import shared_length
from mlx_vischat.text.message import Message
from mlx_vischat.vision.soft_tokens import Part, SoftTokens

# Rendering two prompts that differ in one placeholder shows where its tokens start.
_PLACEHOLDER, _OTHER_PLACEHOLDER = "A", "?"
_ANY_TURN = [Message("user", [_PLACEHOLDER])]


class Prompts:
    """`tries` has one for each form of each field. Every context starts with `prefix`."""

    def __init__(self, model: Model, request: DecisionRequest) -> None:
        self._model, self._instructions = model, request.instructions
        self._replying = cache(partial(_tokens, model, _ANY_TURN))
        self._header = self._replying("")
        asked = self._asked(_PLACEHOLDER)
        # The last shared token is left to the contexts, whose text may merge with it.
        shared = shared_length(asked, self._asked(_PLACEHOLDER, context=_OTHER_PLACEHOLDER))
        self.prefix = asked[: max(0, shared - 1)]
        tokenised = [
            [
                (form, *self._stem_and_replies(field, form))
                for form in forms_of(field, self._replying)
            ]
            for field in request.fields
        ]
        stems = [self._asked("B"), *(stem for forms in tokenised for _, stem, _ in forms)]
        start = min(shared_length(asked, stem) for stem in stems)
        self._placeholder_rows = len(asked) - start
        self.tries: list[list[Trie]] = [
            [
                Trie(build_trie(stem[start:], replies), form.catch_alls, form.weight)
                for form, stem, replies in forms
            ]
            for forms in tokenised
        ]
        forks = (fork for tries in self.tries for trie in tries for fork in forks_under(trie.root))
        self._require_room(start + max((len(fork.query.path) for fork in forks), default=0))

    def messages(self, content: Sequence[Any]) -> list[Message]:
        """A context's conversation, with a placeholder for the question that `render` cuts off."""
        return conversation(self._instructions, content, _PLACEHOLDER)

    def render(self, name: str, messages: Sequence[Message]) -> list[Part]:
        """A context's prompt, up to where the paths of the tries take over."""
        *parts, last = self._model.prompter.render(messages)
        assert isinstance(last, list)
        if len(last) > self._placeholder_rows:
            parts.append(last[: len(last) - self._placeholder_rows])
        if is_tracing():
            whole = self._model.prompter.prompt(parts)
            sizes = [repr(p) if isinstance(p, SoftTokens) else f"{len(p)} tokens" for p in parts]
            listed = ", ".join(sizes)
            trace(f"{name}: parts [{listed}], {len(whole)} rows, position {whole.advance}")
        return parts

    def _stem_and_replies(self, field: Field, form: Form) -> tuple[Tokens, dict[Tokens, int]]:
        """The tokens up to the reply, and each reply's tokens with the index of its value."""
        asked, texts = self._asked(form.question), _reply_texts(form)
        # Replies are tokenised in their place in a chat, as the model would write them.
        whole = {text: self._replying(text) for text in texts}
        start = min(shared_length(self._header, tokens) for tokens in whole.values())
        replies: dict[Tokens, int] = {}
        for text, index in texts.items():
            for stop in sorted(self._model.tokenizer.stop_ids):
                other = replies.setdefault((*whole[text][start:], stop), index)
                if other != index and text == form.spellings[0][index]:
                    first, second = (reprlib.repr(field.labels[i]) for i in (other, index))
                    raise InvalidInputError(
                        f"schema.{field.name}: this model's vocabulary can't tell {first} from "
                        f"{second}. Spell one of them differently."
                    )
        return asked[: len(asked) - len(self._header) + start], replies

    def _asked(self, question: str, context: str = _PLACEHOLDER) -> Tokens:
        messages = conversation(self._instructions, [context], question)
        characters = sum(len(text) for message in messages for text in message.content)
        self._require_room(characters // MOST_CHARACTERS_PER_TOKEN)
        tokens = _tokens(self._model, messages)
        self._require_room(len(tokens))
        return tokens

    def _require_room(self, rows: int) -> None:
        if rows > self._model.context_length:
            raise ContextOverflowError(
                f"The schema with the instructions needs a prompt of at least {rows:,} tokens, "
                f"and the model's context holds {self._model.context_length:,}. Shorten it."
            )


def _tokens(model: Model, messages: Sequence[Message], opening: str = "") -> Tokens:
    (tokens,) = model.prompter.render(messages, opening=opening)
    assert isinstance(tokens, list)
    return tuple(tokens)


def _reply_texts(form: Form) -> dict[str, int]:
    """Each reply with the index of its value."""
    texts: dict[str, int] = {}
    for spelling in form.spellings:
        for index, text in enumerate(spelling):
            texts.setdefault(text, index)
    # Where one reply starts another, as 1 starts 10, a full stop tells them apart too.
    for text, following in pairwise(sorted(texts)):
        if following.startswith(text):
            texts.setdefault(f"{text}.", texts[text])
    return texts


def is_tracing() -> bool:
    return os.environ.get("VISCHAT_DECISION_DEBUG", "") not in ("", "0")


def trace(message: str) -> None:
    """Print a line if VISCHAT_DECISION_DEBUG is set. Give sizes, never users' text."""
    if is_tracing():
        print(f"decision: {message}", file=sys.stderr, flush=True)

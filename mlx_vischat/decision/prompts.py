"""A request's prompts: the prefix that all contexts share, and what follows it for each."""

from __future__ import annotations

from collections.abc import Sequence

from mlx_vischat.decision import wording
from mlx_vischat.decision.debug import is_tracing, trace
from mlx_vischat.decision.schema import Field
from mlx_vischat.decision.trie import build_tries
from mlx_vischat.engine.handlers import MOST_CHARACTERS_PER_TOKEN
from mlx_vischat.errors import ContextOverflowError
from mlx_vischat.prompt.layout import shared_length
from mlx_vischat.runtime.model import Model
from mlx_vischat.text.message import Message
from mlx_vischat.vision.soft_tokens import Part, SoftTokens

_SHARED = "The schema with the instructions"


class Prompts:
    def __init__(self, model: Model, fields: Sequence[Field], instructions: str) -> None:
        self.model, self._fields, self._instructions = model, fields, instructions
        self.prefix: tuple[int, ...] = ()
        self._depth = 0
        (first,), (second,) = (self._render(_SHARED, [probe]) for probe in "a?")
        assert isinstance(first, list) and isinstance(second, list)
        self.require_room(_SHARED, len(first))
        self.tries = build_tries(model.prompter, fields)
        self._depth = self.tries.depth
        # The last shared token is left to the contexts, whose text may merge with it.
        self.prefix = tuple(first[: max(0, shared_length(first, second) - 1)])

    def render(self, name: str, messages: Sequence[Message]) -> list[Part]:
        """A context's prompt, up to where the paths of the tries take over."""
        *parts, last = self.model.prompter.render(messages, opening=wording.OPENING)
        assert isinstance(last, list)
        parts.append(last[: len(last) - self.tries.overlap])
        if is_tracing():
            whole = self.model.prompter.prompt(parts)
            sizes = [repr(p) if isinstance(p, SoftTokens) else f"{len(p)} tokens" for p in parts]
            trace(
                f"{name}: parts [{', '.join(sizes)}], {len(whole)} rows, position {whole.advance}"
            )
        return parts

    def require_room(self, name: str, rows: int) -> None:
        needed = len(self.prefix) + rows + self._depth
        if needed > self.model.context_length:
            raise ContextOverflowError(
                f"{name} needs a prompt of at least {needed:,} tokens, and the model's context "
                f"holds {self.model.context_length:,}. Shorten it, or lower the image tokens."
            )

    def _render(self, name: str, content: Sequence[str | SoftTokens]) -> list[Part]:
        messages = wording.conversation(self._fields, self._instructions, content)
        texts = (item for message in messages for item in message.content if isinstance(item, str))
        self.require_room(name, sum(map(len, texts)) // MOST_CHARACTERS_PER_TOKEN)
        return self.model.prompter.render(messages, opening=wording.OPENING)

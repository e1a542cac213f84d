"""Render a conversation with a file's own chat template, keeping users' text apart from markup."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import jinja2

from mlx_vischat.errors import InvalidInputError, TemplateError
from mlx_vischat.text.builtin_formats import builtin_format
from mlx_vischat.text.fragments import Fragment, MediaSlot
from mlx_vischat.text.message import Message
from mlx_vischat.text.reasoning import EMPTY_BLOCKS, ReasoningMarkers, find_markers
from mlx_vischat.text.sandbox import compile_template
from mlx_vischat.text.stand_ins import StandIns
from mlx_vischat.text.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "Message", "ReasoningMarkers"]

# Templates write the role into their markup, so it can't be free text.
ROLES = ("system", "user", "assistant", "tool")
_PROBE = "\ufdd2probe\ufdd2"


class _Turn(NamedTuple):
    """A message as the template sees it."""

    role: str
    text: str


class ChatTemplate:
    """`source` names the file in errors. A broken template fails at its first use, not before."""

    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer, source: str) -> None:
        self._source = source
        text = metadata.get("tokenizer.chat_template")
        # Some files hold only a format's name, such as "chatml".
        own = text if isinstance(text, str) and "{" in text else None
        self._text = own or builtin_format(tokenizer)
        self.reasoning = find_markers(own, tokenizer)
        self._named_tokens = {
            name: "" if token is None else tokenizer.text_of(token)
            for name, token in (("bos_token", tokenizer.bos_id), ("eos_token", tokenizer.eos_id))
        }

    def render(
        self, messages: Sequence[Message], *, generation_prompt: bool = True, thinking: bool = False
    ) -> list[Fragment]:
        """The whole prompt. A BOS that the template writes is left in."""
        stand_ins = StandIns()
        turns = self._turns(messages, stand_ins)
        return stand_ins.restore(self._prompt(turns, stand_ins, generation_prompt, thinking))

    def render_continuation(
        self, messages: Sequence[Message], *, thinking: bool = False, after: int | None = None
    ) -> list[Fragment]:
        """What follows a reply's content: its end, later turns, and the prompt.

        `after` is that reply's index in `messages`; by default it is the last reply.
        """
        replies = [index for index, message in enumerate(messages) if message.role == "assistant"]
        if not replies:
            raise InvalidInputError("messages holds no assistant message to continue. Use render.")
        stand_ins = StandIns()
        turns = self._turns(messages, stand_ins)
        # The reply itself may be empty, and then could not be found in the output.
        reply = stand_ins.hide([_PROBE])
        turns[replies[-1] if after is None else after] = _Turn("assistant", reply)
        prompt = self._prompt(turns, stand_ins, True, thinking)
        if reply not in prompt:
            raise self._error("leaves out earlier replies", "Start a new chat for each question")
        return stand_ins.restore(prompt.rpartition(reply)[2])

    def _turns(self, messages: Sequence[Message], stand_ins: StandIns) -> list[_Turn]:
        if not messages:
            raise InvalidInputError("messages is empty. Add a user message.")
        turns = []
        for message in messages:
            role = "system" if message.role == "developer" else message.role
            if role not in ROLES:
                raise InvalidInputError(f"Unknown role {role!r}. Use one of: {', '.join(ROLES)}.")
            content = [message.content] if isinstance(message.content, str) else message.content
            if role == "assistant":
                content = [self._without_reasoning(part) for part in content]
            turns.append(_Turn(role, stand_ins.hide(content)))
        return turns

    def _without_reasoning(self, part: str | MediaSlot) -> str | MediaSlot:
        """Templates drop the reasoning of earlier replies, but can't see it behind a stand-in."""
        markers = self.reasoning
        if markers and isinstance(part, str) and part.lstrip().startswith(markers.open):
            _, closed, answer = part.partition(markers.close)
            return answer.lstrip() if closed else part
        return part

    def _prompt(
        self, turns: list[_Turn], stand_ins: StandIns, generation_prompt: bool, thinking: bool
    ) -> str:
        failures = []
        for arrangement in _arrangements(turns, stand_ins):
            try:
                prompt = self._run(arrangement, self._needs_parts, generation_prompt, thinking)
                self._check_complete(turns, stand_ins, prompt)
            except TemplateError as failure:
                failures.append(failure)
                continue
            return self._close_reasoning(prompt) if generation_prompt and not thinking else prompt
        raise failures[0]

    def _check_complete(self, turns: list[_Turn], stand_ins: StandIns, prompt: str) -> None:
        for number, turn in enumerate(turns, 1):
            # A template may forget old turns' text, but not instructions, pictures or the question.
            essential = turn.role == "system" or number == len(turns)
            for lost in stand_ins.missing(turn.text, prompt):
                if essential or isinstance(lost, MediaSlot):
                    raise self._error(
                        f"leaves out part of message {number} ({turn.role})",
                        "Put that part in a user message, or use a file with another template",
                    )

    def _close_reasoning(self, prompt: str) -> str:
        markers = self.reasoning
        if markers is None or not prompt.rstrip().endswith(markers.open):
            return prompt
        return prompt.rstrip().removesuffix(markers.open) + EMPTY_BLOCKS[markers]

    @cached_property
    def _compiled(self) -> jinja2.Template:
        if self._text is None:
            raise TemplateError(
                f"{self._source} has no chat template, and its control tokens fit no built-in "
                "format. Use the model's instruction-tuned file, or write the prompt by hand."
            )
        try:
            return compile_template(self._text)
        except (jinja2.TemplateError, SyntaxError, ValueError, RecursionError) as error:
            raise self._error(f"is broken ({error})", "Download or convert it again") from error

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether content must be a list of typed parts, because a string fails or vanishes."""
        try:
            return _PROBE not in self._run([_Turn("user", _PROBE)], False, True, False)
        except TemplateError:
            return True

    def _run(
        self, turns: list[_Turn], as_parts: bool, generation_prompt: bool, thinking: bool
    ) -> str:
        template = self._compiled
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if as_parts else text}
            for role, text in turns
        ]
        try:
            return template.render(
                messages=messages,
                add_generation_prompt=generation_prompt,
                enable_thinking=bool(thinking),
                tools=None,
                documents=None,
                **self._named_tokens,
            )
        # A template is a program from the file, and can fail in any way that Python can.
        except Exception as error:
            raise self._error(
                f"fails on this conversation ({error})",
                "Change the messages, or use a file with another template",
            ) from error

    def _error(self, cause: str, way_out: str) -> TemplateError:
        return TemplateError(f"The chat template of {self._source} {cause}. {way_out}.")


def _arrangements(turns: list[_Turn], stand_ins: StandIns) -> Iterator[list[_Turn]]:
    """The turns as given; then alternating after one system turn; then with no system turn."""
    yield turns
    gap = stand_ins.hide(["\n\n"])
    leading = next((i for i, turn in enumerate(turns) if turn.role != "system"), len(turns))
    for kept in (leading, 0):
        recast = turns[:kept] + [
            turn._replace(role="user") if turn.role == "system" else turn for turn in turns[kept:]
        ]
        yield [
            _Turn(role, gap.join(turn.text for turn in run if turn.text))
            for role, run in groupby(recast, lambda turn: turn.role)
        ]

"""Render a conversation with a file's own chat template, keeping users' text apart from markup."""

import hashlib
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from mlx_vischat.errors import InvalidInputError, TemplateError
from mlx_vischat.text.constraints.tool_formats import PLAIN, TRAINED, ToolFormat
from mlx_vischat.text.constraints.tools import Tool, ToolUse
from mlx_vischat.text.message import Fragment, MediaSlot, Message, Plain, ToolCall, ToolResult
from mlx_vischat.text.reply.reasoning import EMPTY_BLOCKS, find_markers
from mlx_vischat.text.template.builtin_formats import builtin_format
from mlx_vischat.text.template.placeholders import Placeholders
from mlx_vischat.text.template.sandbox import OverBudgetError, SandboxedTemplate
from mlx_vischat.text.template.turns import Turn, arrangements, turns_of, with_instructions
from mlx_vischat.text.tokenizer.tokenizer import Tokenizer

_ANOTHER_TEMPLATE = "give another template with --chat-template FILE"
# JoyCaption's template opens each user's turn with the place for a picture, between two markers.
_PICTURE_PLACE = re.compile(
    r"(<\|reserved_special_token_70\|>)<\|reserved_special_token_69\|>"
    r"(<\|reserved_special_token_71\|>)([^<]*)"
)


class _RefusalError(TemplateError):
    """The template refuses this arrangement of the messages, and may take another."""


class ChatTemplate:
    """A model's chat template.

    `source` names the file in errors. `override` is Jinja text to use in place of the file's own.
    A broken template fails at its first use, not before.
    """

    def __init__(
        self,
        metadata: Mapping[str, Any],
        tokenizer: Tokenizer,
        source: str,
        override: str | None = None,
    ) -> None:
        self._subject = f"The chat template {'of' if override is None else 'given for'} {source}"
        self._source = source
        text = metadata.get("tokenizer.chat_template") if override is None else override
        # Some files hold only a format's name, such as "chatml".
        own = text if isinstance(text, str) and "{" in text else None
        if override is not None and own is None:
            raise self._error("is not a Jinja template", "Give the text of one")
        self._text = own or builtin_format(tokenizer)
        self.reasoning = find_markers(own, tokenizer)
        # Told not to think, GLM-OCR's template adds an empty thought, which its makers never use.
        self._hides_thinking_off = metadata.get("general.architecture") == "glm4"
        self._shortens_ids = "[TOOL_CALLS]" in (own or "")
        self._named_tokens = {
            name: "" if token is None else tokenizer.text_of(token)
            for name, token in (("bos_token", tokenizer.bos_id), ("eos_token", tokenizer.eos_id))
        }

    def render(
        self,
        messages: Sequence[Message],
        *,
        generation_prompt: bool = True,
        thinking: bool = False,
        tools: ToolUse | None = None,
        preserve_thinking: bool | None = None,
    ) -> list[Fragment]:
        """The whole prompt. A BOS that the template writes is left in.

        `preserve_thinking` asks a template that has the option to show all earlier reasoning.

        Raises InvalidInputError for bad messages, and TemplateError if the template is broken or
        refuses them in every arrangement.
        """
        switches = {"add_generation_prompt": generation_prompt, "enable_thinking": bool(thinking)}
        if preserve_thinking is not None:
            switches["preserve_thinking"] = preserve_thinking
        return self._render(turns_of(messages, self.reasoning), tools, **switches)

    def render_continuation(
        self, messages: Sequence[Message], *, thinking: bool = False, after: int | None = None
    ) -> list[Fragment]:
        """What follows a reply's text: its end, later turns, and the prompt.

        `after` is that reply's index in `messages`; by default it is the last reply.
        """
        turns = turns_of(messages, self.reasoning)
        replies = {turn.number - 1: i for i, turn in enumerate(turns) if turn.role == "assistant"}
        if not replies:
            raise InvalidInputError("messages holds no assistant message to continue. Use render.")
        index = replies[max(replies) if after is None else after % len(messages)]
        # The reply may be empty or repeat another, so a text that no user can guess marks its end.
        mark = secrets.token_hex(16)
        turns[index] = replace(turns[index], content=(mark,))
        fragments = self._render(turns, None, enable_thinking=bool(thinking))
        for index, fragment in enumerate(fragments):
            if isinstance(fragment, Plain) and mark in fragment.text:
                rest = fragment.text.partition(mark)[2]
                return [*([Plain(rest)] if rest else []), *fragments[index + 1 :]]
        raise self._error("leaves out earlier replies", "Start a new chat for each question")

    @cached_property
    def tool_format(self) -> ToolFormat:
        """How the template writes a call, found by having it write one."""
        call = ToolCall("probe", {"key": "value"}, "call12345")
        messages = [
            Message("user", ["Go"]),
            Message("assistant", [call]),
            Message("tool", [ToolResult(call.id, ["Done"])]),
        ]
        schema = {"type": "object", "properties": {"key": {"type": "string"}}}
        tool = Tool(call.name, "The probe's description", schema)
        try:
            fragments = self._attempt(
                turns_of(messages, None), [tool.definition()], self._needs_parts
            )
        except _RefusalError:
            return PLAIN
        text = "".join(part.text for part in fragments if not isinstance(part, MediaSlot))
        written = (form for form in TRAINED if form.is_written_in(text))
        return next(written, PLAIN) if tool.description in text else PLAIN

    def _render(self, turns: list[Turn], use: ToolUse | None, **switches: bool) -> list[Fragment]:
        tools = [self.tool_format.definition(tool) for tool in use.tools] if use else []
        has_tools = tools or any(turn.calls or turn.result_of for turn in turns)
        knows_tools = not has_tools or self.tool_format is not PLAIN
        if use and not knows_tools:
            tools = []
            turns = with_instructions(turns, PLAIN.instructions(use)) if use.offered else turns
        refusals = []
        for arrangement in arrangements(turns, knows_tools):
            try:
                return self._attempt(arrangement, tools, self._needs_parts, **switches)
            except _RefusalError as refusal:
                refusals.append(refusal)
        raise TemplateError(str(refusals[0])) from refusals[0].__cause__

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether content must be a list of typed parts, because a string fails or vanishes."""
        try:
            self._attempt([Turn("user", ("Go",), 1, essential=True)], (), as_parts=False)
        except _RefusalError:
            return True
        return False

    def _attempt(
        self,
        turns: list[Turn],
        tools: Sequence[Mapping[str, Any]],
        as_parts: bool,
        **switches: bool,
    ) -> list[Fragment]:
        placeholders = Placeholders()
        texts = [placeholders.hide(turn.content) for turn in turns]
        write_id = _short_id if self._shortens_ids else placeholders.hide_json
        entries = [
            _entry(
                turn, [{"type": "text", "text": text}] if as_parts else text, placeholders, write_id
            )
            for turn, text in zip(turns, texts, strict=True)
        ]
        variables = {
            "messages": entries,
            "tools": [placeholders.hide_json(tool) for tool in tools] or None,
            "documents": None,
            "add_generation_prompt": True,
            "enable_thinking": False,
            **switches,
            **self._named_tokens,
        }
        thinking = variables["enable_thinking"]
        if self._hides_thinking_off and not thinking:
            del variables["enable_thinking"]
        prompt = self._run_with_picture_parts(placeholders, variables, texts)
        prompt = prompt or self._run(placeholders, variables)
        for turn, lost in zip(turns, placeholders.missing(texts, prompt), strict=True):
            if any(turn.essential or isinstance(part, MediaSlot) for part in lost):
                raise _RefusalError(
                    f"{self._subject} leaves out part of message {turn.number} ({turn.role}). "
                    f"Put that part in a user message, or {_ANOTHER_TEMPLATE}."
                )
        generation_prompt = variables["add_generation_prompt"]
        # Gemma 4's template ends the turn after a reply of text and calls, and opens no other.
        if generation_prompt and turns[-1].result_of and prompt.endswith("<turn|>\n"):
            prompt += "<|turn>model\n"
        if generation_prompt and not thinking:
            prompt = self._close_reasoning(prompt)
        return placeholders.restore(
            _PICTURE_PLACE.sub(partial(_place_pictures, placeholders), prompt)
        )

    def _run_with_picture_parts(
        self, placeholders: Placeholders, variables: Mapping[str, Any], texts: Sequence[str]
    ) -> str | None:
        """The prompt with each user's picture as a typed part, as the model was trained on it.

        None if there are no pictures, or the template can't take them so. They then stay in the
        text, as llama.cpp has them.
        """
        entries, pictures = [], []
        for entry, text in zip(variables["messages"], texts, strict=True):
            parts, found = placeholders.split_at_pictures(text if entry["role"] == "user" else "")
            entries.append(entry | {"content": parts} if found else entry)
            pictures += found
        if pictures and self._picture_markup:
            with suppress(_RefusalError):
                prompt = self._run(placeholders, {**variables, "messages": entries})
                first, *rest = prompt.split(self._picture_markup)
                if len(rest) == len(pictures):
                    return first + "".join(map(str.__add__, pictures, rest))
        return None

    @cached_property
    def _picture_markup(self) -> str:
        """What the template writes for a picture part, found by putting one between two texts."""
        placeholders = Placeholders()
        before, after = ({"type": "text", "text": placeholders.hide([text])} for text in "AB")
        message = {"role": "user", "content": [before, {"type": "image"}, after]}
        try:
            prompt = self._run(placeholders, {"messages": [message], **self._named_tokens})
        except _RefusalError:
            return ""
        return prompt.partition(before["text"])[2].rpartition(after["text"])[0].strip()

    def _run(self, placeholders: Placeholders, variables: Mapping[str, Any]) -> str:
        template = self._compiled
        try:
            return template.render(placeholders, variables)
        except OverBudgetError as error:
            remedy = f"Shorten the conversation, or {_ANOTHER_TEMPLATE}"
            raise self._error(str(error), remedy) from None
        # A template is a program from the file, and can fail in any way that Python can.
        except Exception as error:
            raise _RefusalError(
                f"{self._subject} fails on this conversation ({error!s:.300}). It may need more "
                f"than roles and content. Change the messages, or {_ANOTHER_TEMPLATE}."
            ) from error

    def _close_reasoning(self, prompt: str) -> str:
        markers = self.reasoning
        if markers is None or not prompt.rstrip().endswith(markers.open):
            return prompt
        return prompt.rstrip().removesuffix(markers.open) + EMPTY_BLOCKS[markers]

    @cached_property
    def _compiled(self) -> SandboxedTemplate:
        if self._text is None:
            raise TemplateError(
                f"{self._source} has no chat template, and its control tokens fit no built-in "
                f"format. Use the model's instruction-tuned file, or {_ANOTHER_TEMPLATE}."
            )
        remedy = f"Download or convert it again, or {_ANOTHER_TEMPLATE}"
        try:
            return SandboxedTemplate(self._text)
        except OverBudgetError as error:
            raise self._error(str(error), remedy) from None
        except Exception as error:  # Jinja compiles to Python, which has errors of its own.
            raise self._error(f"is broken ({error})", remedy) from error

    def _error(self, cause: str, remedy: str) -> TemplateError:
        return TemplateError(f"{self._subject} {cause}. {remedy}.")


def _place_pictures(placeholders: Placeholders, place: re.Match[str]) -> str:
    """A turn's pictures, each between the place's markers, and then its text."""
    before, after, content = place.groups()
    _, pictures = placeholders.split_at_pictures(content)
    for picture in pictures:
        content = content.replace(picture, "")
    return "".join(before + picture + after for picture in pictures) + content.lstrip()


def _short_id(call_id: str) -> str:
    """Mistral's templates take only ids of nine letters and digits."""
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]


def _entry(
    turn: Turn, content: object, placeholders: Placeholders, write_id: Callable[[str], str]
) -> dict[str, Any]:
    """A turn as OpenAI's API writes it, but with arguments as an object."""
    hide = placeholders.hide_json
    entry = {"role": turn.role, "content": content}
    if turn.reasoning:
        entry["reasoning_content"] = placeholders.hide([turn.reasoning])
    if turn.calls:
        entry["tool_calls"] = [
            {
                "id": write_id(call.id),
                "type": "function",
                "function": {"name": hide(call.name), "arguments": hide(call.arguments)},
            }
            for call in turn.calls
        ]
    if turn.result_of:
        entry |= {"tool_call_id": write_id(turn.result_of.id), "name": hide(turn.result_of.name)}
    return entry

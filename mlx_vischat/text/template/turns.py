"""Check a conversation, and rearrange it for templates that refuse it as it is."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from mlx_vischat.errors import InvalidInputError
from mlx_vischat.text.constraints.json_schema import json_text
from mlx_vischat.text.constraints.tool_formats import PLAIN
from mlx_vischat.text.message import Message, ToolCall, ToolResult
from mlx_vischat.text.reply.reasoning import ReasoningMarkers

# Templates write the role into their markup, so it can't be free text.
ROLES = ("system", "user", "assistant", "tool")
_GAP = "\n\n"


@dataclass(frozen=True)
class Turn:
    """A message in the shape that templates take: each tool result is a turn of its own."""

    role: str
    content: tuple[Any, ...]
    number: int
    """Which of the caller's messages it came from, counted from 1."""
    calls: tuple[ToolCall, ...] = ()
    result_of: ToolCall | None = None
    essential: bool = False
    """Whether it is an error for a template to leave out its text."""
    reasoning: str = ""


def turns_of(messages: Sequence[Message], markers: ReasoningMarkers | None) -> list[Turn]:
    """Raises InvalidInputError for no messages, an unknown role, or a misplaced call or result."""
    if not messages:
        raise InvalidInputError("messages is empty. Add a user message.")
    turns: list[Turn] = []
    made: dict[str, ToolCall] = {}
    for number, message in enumerate(messages, 1):
        role = "system" if message.role == "developer" else message.role
        if role not in ROLES:
            raise InvalidInputError(f"Unknown role {role!r}. Use one of: {', '.join(ROLES)}.")
        parts = [message.content] if isinstance(message.content, str) else message.content
        calls = tuple(_checked(part, role, number) for part in parts if isinstance(part, ToolCall))
        results = [_result(part, made, number) for part in parts if isinstance(part, ToolResult)]
        made.update((call.id, call) for call in calls)
        content = [part for part in parts if not isinstance(part, ToolCall | ToolResult)]
        reasoning = message.reasoning
        if role == "assistant" and markers and content and isinstance(content[0], str):
            inline, content[0] = _split_reasoning(content[0], markers)
            reasoning = reasoning or inline
        turns += results
        if content or calls or not results:
            # A template may forget old turns' text, but not instructions, results or the question.
            essential = role in ("system", "tool") or number == len(messages)
            turns.append(
                Turn(role, tuple(content), number, calls, None, essential, reasoning.strip())
            )
    return turns


def with_instructions(turns: list[Turn], text: str) -> list[Turn]:
    """The turns with `text` added to the system message."""
    instructions = Turn("system", (text,), 1, essential=True)
    if turns[0].role == "system":
        return [_joined([turns[0], instructions]), *turns[1:]]
    return [instructions, *turns]


def arrangements(turns: list[Turn], knows_tools: bool) -> Iterator[list[Turn]]:
    """The turns as given, and then in forms that ever stricter templates take."""
    forms = [turns] if knows_tools else []
    forms.append([_calls_as_text(turn) for turn in turns])
    tried = []
    for form in forms:
        leading = next((i for i, turn in enumerate(form) if turn.role != "system"), len(form))
        for arrangement in (form, _alternating(form, leading), _alternating(form, 0)):
            # Media may be arrays, which can't be compared.
            shape = [(turn.role, len(turn.content), len(turn.calls)) for turn in arrangement]
            if shape not in tried:
                tried.append(shape)
                yield arrangement


def _checked(call: ToolCall, role: str, number: int) -> ToolCall:
    if role != "assistant":
        raise InvalidInputError(
            f"Message {number} ({role}) holds a tool call. Put it in an assistant message."
        )
    json_text(call.arguments, f"The arguments object of a tool call in message {number}")
    return call


def _result(result: ToolResult, made: dict[str, ToolCall], number: int) -> Turn:
    if result.call_id not in made:
        raise InvalidInputError(
            f"Message {number} is the result of the tool call {result.call_id!r:.80}, but no "
            "earlier message makes that call. Send the assistant message that holds it first."
        )
    content = (result.content,) if isinstance(result.content, str) else tuple(result.content)
    return Turn("tool", content, number, result_of=made[result.call_id], essential=True)


def _split_reasoning(text: str, markers: ReasoningMarkers) -> tuple[str, str]:
    """Templates take a reasoning block out of a reply, but can't see it behind a placeholder."""
    if text.lstrip().startswith(markers.open) and markers.close in text:
        reasoning, _, answer = text.lstrip().removeprefix(markers.open).partition(markers.close)
        return reasoning, answer.lstrip()
    return "", text


def _calls_as_text(turn: Turn) -> Turn:
    if turn.result_of:
        content = PLAIN.write_result(turn.result_of.name, turn.content)
        return replace(turn, role="user", content=content, result_of=None)
    if turn.calls:
        calls = PLAIN.separator.join(map(PLAIN.write_call, turn.calls))
        content = (*turn.content, "\n", calls) if _has_content(turn) else (calls,)
        return replace(turn, content=content, calls=())
    return turn


def _alternating(turns: list[Turn], system_turns: int) -> list[Turn]:
    """One system turn made of the first `system_turns`, and then turns that start with a user's."""
    recast = turns[:system_turns] + [
        replace(turn, role="user") if turn.role != "assistant" and not turn.result_of else turn
        for turn in turns[system_turns:]
    ]
    if system_turns == len(recast) or recast[system_turns].role != "user":
        recast.insert(system_turns, Turn("user", (), 1))
    joined = []
    for role, group in groupby(recast, lambda turn: turn.role):
        run = list(group)
        joined += run if role == "tool" else [_joined(run)]
    return joined


def _joined(run: list[Turn]) -> Turn:
    content = [part for turn in run if _has_content(turn) for part in (_GAP, *turn.content)]
    return replace(
        run[-1],
        content=tuple(content[1:]),
        calls=tuple(call for turn in run for call in turn.calls),
        reasoning=_GAP.join(turn.reasoning for turn in run if turn.reasoning),
        essential=any(turn.essential for turn in run),
    )


def _has_content(turn: Turn) -> bool:
    return any(not isinstance(part, str) or part for part in turn.content)

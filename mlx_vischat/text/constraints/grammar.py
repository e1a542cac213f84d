"""Keep a reply within a JSON schema, or within the rules for its tool calls, with llguidance."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from mlx_vischat.errors import InvalidInputError
from mlx_vischat.text.constraints.json_schema import CheckedSchema
from mlx_vischat.text.constraints.rules import (
    ANY_TEXT,
    FREE_SPACING,
    PARSER_LIMITS,
    Rules,
    check_enforceable,
    grammar_error,
    literal,
    without,
)
from mlx_vischat.text.constraints.tool_formats import PLAIN, ToolFormat
from mlx_vischat.text.constraints.tools import ToolUse
from mlx_vischat.text.reply.reasoning import ReasoningMarkers, opens_reasoning, piece_or_marker
from mlx_vischat.text.template.chat_template import ChatTemplate
from mlx_vischat.text.tokenizer.tokenizer import Tokenizer

# Without a bound, a small model repeats one call until it runs out of tokens.
MAX_CALLS = 16
# The space that follows "Assistant:", or the blank line that follows reasoning.
_GAP = r"/ |\n\n?/?"
# llguidance takes a token that starts with this byte for one that no text can spell.
_NOT_TEXT = b"\xff"

_vocabularies: WeakKeyDictionary[Tokenizer, dict[frozenset[str], LLTokenizer]] = WeakKeyDictionary()


def check_schema(schema: object) -> CheckedSchema:
    """Raises InvalidInputError for a schema that is broken, too large or can't be enforced."""
    checked = CheckedSchema(schema, "json_schema")
    check_enforceable(checked)
    return checked


def reply_constraint(
    template: ChatTemplate,
    tokenizer: Tokenizer,
    *,
    json_schema: object = None,
    tools: ToolUse | None = None,
    prompt_tail: Sequence[int] = (),
    thinking: bool = False,
    ask_for_tool: bool = True,
) -> Constraint | None:
    """The constraint for one reply, or None if the reply is free.

    Reasoning is free if `prompt_tail` has opened it, or if `thinking` lets the model open it. The
    answer is then calls of `tools`, a value of `json_schema` or text, as far as each is allowed.
    With `ask_for_tool`, a reply in the plain format must begin by naming a tool or none.

    Raises InvalidInputError if the schema or a strict tool can't be enforced.
    """
    calls_allowed = bool(tools and tools.offered)
    tool_format = template.tool_format if tools and tools.tools else PLAIN
    if json_schema is None and not calls_allowed and tool_format is PLAIN:
        return None
    subject = "tools" if json_schema is None else "json_schema"
    rules, markers = Rules(subject), template.reasoning
    opened = opens_reasoning(prompt_tail, markers, tokenizer)
    calls = _calls(rules, tools, tool_format) if tools and calls_allowed else None
    opener = rules.terminal(f"{_GAP} {literal(tool_format.open)}")
    if tools and tools.required:
        answers = [f"{opener} {calls}"]
    elif json_schema is not None:
        answers = [_json_answer(rules, json_schema), *([f"{opener} {calls}"] if calls else [])]
    elif tool_format.no_call:
        text = rules.terminal(rf"/\s*\S(?s:.*)/ & {without(tool_format.open)}")
        choice = f"({calls} | {literal(tool_format.no_call)} {text})"
        free = _free_answer(rules, tool_format.open, choice, markers)
        answers = [f"{opener} {choice}" if ask_for_tool else free]
    else:
        thinking = True  # Free text may begin with a reasoning block in any case.
        answers = [_free_answer(rules, tool_format.open, calls, markers)]

    visible = tool_format.markers if calls else ()
    if markers and (opened or thinking):
        visible += markers.tokens
        text = ANY_TEXT if opened else f"{_GAP} {literal(markers.open)} {ANY_TEXT}"
        block = rules.rule(f"{text} {literal(markers.close)}", lazy=True) + ("" if opened else "?")
        answers = [f"{block} ({answer})" for answer in answers]
        if calls and tool_format.markers:  # Models sometimes call without closing their reasoning.
            cut_short = rules.rule(f"{text} {literal(tool_format.open)}", lazy=True)
            answers = [f"{answer} | {cut_short} {calls}" for answer in answers]
    grammars = list(map(rules.grammar, answers))
    return Constraint(grammars, tokenizer, visible, subject)


def _json_answer(rules: Rules, json_schema: object) -> str:
    schema = check_schema(json_schema)
    return f"{_GAP} {rules.json(schema, schema.root, FREE_SPACING)}"


def _calls(rules: Rules, use: ToolUse, tool_format: ToolFormat) -> str:
    """One or more calls, from just after the first one's opening marker."""
    bodies = " | ".join(tool_format.body_rule(rules, tool) for tool in use.offered)
    call = rules.rule(f"({bodies}) {literal(tool_format.close)}")
    if use.name is not None or not use.parallel:
        return call
    opener = f"{literal(tool_format.separator)}? {literal(tool_format.open)}"
    return f"{call} ({opener} {call}){{0,{MAX_CALLS - 1}}}"


def _free_answer(
    rules: Rules, opener: str, calls: str | None, markers: ReasoningMarkers | None
) -> str:
    """Text, in which a call's opening marker leads to `calls`, or is barred if there are none."""
    no_reasoning = f" & ~({_GAP} {literal(markers.open)} {ANY_TEXT})" if markers else ""
    if calls is None:
        return rules.terminal(without(opener) + no_reasoning) + "?"
    text = rules.terminal(ANY_TEXT + no_reasoning)
    return f"{text}? | {rules.rule(f'{text} {literal(opener)}', lazy=True)} {calls}"


class Constraint:
    """Which tokens may come next in one reply. A stop token may once the reply is complete.

    The reply must fit one of `grammars`. They run side by side because llguidance's lexer never
    goes back, so within one grammar a call's opening could shut out JSON that starts alike.
    """

    def __init__(
        self, grammars: Sequence[str], tokenizer: Tokenizer, markers: Collection[str], subject: str
    ) -> None:
        # Markers that are ordinary tokens change nothing, so most models need one table only.
        control = frozenset(
            marker
            for marker in markers
            if (token := tokenizer.token_id(marker)) is not None and tokenizer.is_control(token)
        )
        tables = _vocabularies.setdefault(tokenizer, {})
        if control not in tables:
            tables[control] = _vocabulary(tokenizer, control)
        self._size, self._subject = len(tokenizer), subject
        self._matchers = [
            LLMatcher(tables[control], grammar, log_level=0, limits=PARSER_LIMITS)
            for grammar in grammars
        ]
        self._raise_any_fault()

    def allowed(self) -> np.ndarray:
        """A flag for each token of the vocabulary."""
        masks = [np.frombuffer(matcher.compute_bitmask(), np.uint8) for matcher in self._matchers]
        self._raise_any_fault()
        bits = np.bitwise_or.reduce(masks)
        return np.unpackbits(bits, count=self._size, bitorder="little").view(bool)

    def forced_text(self) -> str:
        """The text that must come next."""
        each = [matcher.compute_ff_bytes() for matcher in self._matchers]
        forced = os.path.commonprefix(each) or b""  # noqa: RUF071
        return forced.partition(_NOT_TEXT)[0].decode(errors="ignore")

    def accept(self, token: int) -> None:
        """Move past a token. Raises InvalidInputError if it was not allowed."""
        fitting = [matcher for matcher in self._matchers if matcher.consume_token(token)]
        self._matchers = fitting or self._matchers
        self._raise_any_fault()

    def _raise_any_fault(self) -> None:
        for matcher in self._matchers:
            if matcher.is_error():
                raise grammar_error(self._subject, matcher.get_error())


class _TokenTable:
    """A tokenizer in the shape that llguidance reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, markers: Collection[str]) -> None:
        hidden = {*tokenizer.stop_ids, *tokenizer.suppressed_ids}
        self.eos_token_id = min(tokenizer.stop_ids)
        self.tokens = [
            (token not in hidden and piece_or_marker(tokenizer, token, markers))
            or b"%b<%d>" % (_NOT_TEXT, token)
            for token in range(len(tokenizer))
        ]
        self._by_byte = {piece[0]: i for i, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, text: bytes) -> list[int]:
        return [self._by_byte[byte] for byte in bytes(text) if byte in self._by_byte]


def _vocabulary(tokenizer: Tokenizer, markers: Collection[str]) -> LLTokenizer:
    if not tokenizer.stop_ids:
        raise InvalidInputError(
            "json_schema and tools need a token that ends a reply, and this model names none. "
            "Use its instruction-tuned file."
        )
    return LLTokenizer(
        TokenizerWrapper(_TokenTable(tokenizer, markers)),
        eos_token=sorted(tokenizer.stop_ids),
        slices=LLTokenizer.json_slices(),
    )

"""How a field is put to the model: what it is asked, and the replies that stand for each value."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from decimal import Decimal
from string import ascii_uppercase as LETTERS
from typing import Any, Protocol

from mlx_vischat.decision.fields import Field
from mlx_vischat.text.message import Message

Tokenise = Callable[[str], Sized]
"""Gives the tokens of a chat that ends with this reply."""

_ASKS_FOR_A_COUNT = re.compile(r"\b(how many|number of|count)\b", re.IGNORECASE)
_BOOLEAN_WORDS = {"true": "Yes", "false": "No"}
_CATCH_ALL = re.compile(
    r"(an)?others?\b.*|.+ else|(none|neither|nothing)\b.*|not? .+"
    r"|unknown|unclear|unsure|uncertain|misc(ellaneous)?|n/a|can(no|')?t tell",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Form:
    """One way to ask for a field."""

    question: str
    """What ends the user's turn."""
    spellings: Sequence[Sequence[str]]
    """Lists with a reply for each value. Where two replies are alike, the earlier list wins."""
    catch_alls: Sequence[int] = ()
    """Values such as "other", which a model would not say in reply to this question."""


class Wording(Protocol):
    def conversation(self, content: Sequence[Any], question: str) -> list[Message]:
        """The messages that ask a form's question about a context's text and media."""

    def forms(self, field: Field, tokenise: Tokenise) -> list[Form]:
        """The ways to ask for a field. Their probabilities are joined."""


class QuestionWording:
    """Each field is a question of its own, as in the data that vision models are trained on."""

    def __init__(self, fields: Sequence[Field], instructions: str) -> None:
        self._instructions = instructions.strip()

    def conversation(self, content: Sequence[Any], question: str) -> list[Message]:
        # Small models were trained with no system message, and answer worse after one.
        parts = [f"{self._instructions}\n"] if self._instructions else []
        for part in (*content, f"\n{question}" if isinstance(content[-1], str) else question):
            if isinstance(part, str) and parts and isinstance(parts[-1], str):
                parts[-1] += part  # Some templates trim each part.
            else:
                parts.append(part)
        return [Message("user", parts)]

    def forms(self, field: Field, tokenise: Tokenise) -> list[Form]:
        question = _question(field)
        if field.is_range:
            return [_number_form(question, field.labels)]
        words = _words(field)
        spellings = [words, [word[:1].upper() + word[1:] for word in words]]
        if sorted(word.lower() for word in words) == ["no", "yes"]:
            spellings.append([word.lower() for word in words])
            return [Form(f"{question}\nAnswer yes or no.", spellings)]
        unlisted = _unlisted(question, spellings, tokenise)
        if len(words) > len(LETTERS):
            return [
                Form(f"{question} Answer with one of: {', '.join(words)}.", spellings),
                unlisted,
            ]
        # In opposite orders, a leaning to early or to late letters cancels out.
        order = range(len(words))
        return [
            _lettered(question, words, order),
            _lettered(question, words, order[::-1]),
            unlisted,
        ]


def _question(field: Field) -> str:
    """The description if it is a question, and otherwise what the name adds to it."""
    if any(mark in field.description for mark in "?\uff1f\u061f"):
        return field.description
    name = field.name.replace("_", " ").strip()
    if field.description:
        return f"{name[:1].upper()}{name[1:]}: {field.description.removesuffix('.')}."
    return f"{name[:1].upper()}{name[1:]}?" if field.kind == "boolean" else f"What is the {name}?"


def _words(field: Field) -> list[str]:
    words = _BOOLEAN_WORDS if field.kind == "boolean" else {}
    return [words.get(label, label) for label in field.labels]


def _lettered(question: str, words: Sequence[str], order: Sequence[int]) -> Form:
    lines = "".join(f"\n{LETTERS[place]}. {words[index]}" for place, index in enumerate(order))
    letters = [LETTERS[order.index(index)] for index in range(len(words))]
    spellings = [letters, [f"Answer: {letter}" for letter in letters]]
    return Form(f"{question}{lines}\nAnswer with the letter.", spellings)


def _unlisted(question: str, spellings: Sequence[Sequence[str]], tokenise: Tokenise) -> Form:
    """With no list in sight, a model can't lean to a place in it.

    But it may mean any word, so a piece of one, such as the "B" of "Billing", is far too likely.
    Only the spelling that the vocabulary splits least is scored.
    """
    lower = [word.lower() for word in spellings[0]]
    distinct = (words for words in (lower, *spellings) if len(set(words)) == len(words))
    best = min(distinct, key=lambda words: sum(len(tokenise(word)) for word in words))
    catch_alls = [i for i, word in enumerate(lower) if _CATCH_ALL.fullmatch(word.replace("_", " "))]
    return Form(f"{question}\nGive a very brief answer.", [best], catch_alls)


def _number_form(question: str, labels: Sequence[str]) -> Form:
    short = [label.rstrip("0").rstrip(".") if "." in label else label for label in labels]
    step = Decimal(labels[1]) - Decimal(labels[0]) if labels[1:] else Decimal(1)
    # A small model tends to repeat an end of the range. So the range comes first, and a count,
    # which needs no scale, goes without.
    steps = "" if step == 1 else f", in steps of {step:f}"
    is_count = step == 1 and _ASKS_FOR_A_COUNT.search(question)
    scale = "" if is_count else f"Range: {short[0]} to {short[-1]}{steps}.\n"
    return Form(f"{scale}{question} Answer with a number.", [labels, short])


class JsonWording:
    """All fields are listed in a system message, and each is scored as a JSON object's value."""

    def __init__(self, fields: Sequence[Field], instructions: str) -> None:
        catalogue = "\n".join(map(_entry, fields))
        task = f"Answer with a JSON object that has these fields:\n{catalogue}"
        self._system = f"{instructions.strip()}\n\n{task}".lstrip()
        # A small model loses a question that comes before the picture, so it is asked again after.
        self._questions = "".join(f"\n{one.description}" for one in fields if one.description)
        self._terminator = "}" if len(fields) == 1 else ","

    def conversation(self, content: Sequence[Any], question: str) -> list[Message]:
        return [Message("system", [self._system]), Message("user", [*content, self._questions])]

    def forms(self, field: Field, tokenise: Tokenise) -> list[Form]:
        # A small model answers the words just before the value, and a key is often no question.
        question = f'"question": {_quoted(field.description)}, ' if field.description else ""
        start = f"{{{question}{_quoted(field.name)}: "
        return [Form("", [[start + literal + self._terminator for literal in _literals(field)]])]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _literals(field: Field) -> list[str]:
    return list(field.labels if field.is_numeric else map(_quoted, _words(field)))


def _entry(field: Field) -> str:
    # Listing "Yes" and "No" pulls a small model towards the first.
    allowed = "" if field.kind == "boolean" and field.description else f"({_allowed(field)})"
    return " ".join(filter(None, [f"{_quoted(field.name)}:", field.description, allowed]))


def _allowed(field: Field) -> str:
    literals = _literals(field)
    if field.is_range and len(literals) > 4:
        return f"{literals[0]}, {literals[1]}, ... up to {literals[-1]}"
    return " or ".join(literals) if len(literals) == 2 else ", ".join(literals)


WORDINGS: dict[str, Callable[[Sequence[Field], str], Wording]] = {
    "question": QuestionWording,
    "json": JsonWording,
}

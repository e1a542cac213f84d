"""How a field is put to the model: what it is asked, and the replies that stand for each value."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, replace
from decimal import Decimal
from string import ascii_uppercase as LETTERS
from typing import Any

from mlx_vischat.decision.schema import Field
from mlx_vischat.text.message import Message

Tokenise = Callable[[str], Sized]
"""Gives the tokens of a chat that ends with this reply."""

_ASKS_FOR_A_COUNT = re.compile(r"\b(how many|number of|count)\b", re.IGNORECASE)
_MOST_ROTATIONS = 6
# All lettered forms together, against 1 for the form with no list.
_LETTERED_WEIGHT = 2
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
    weight: float = 1
    """Its share in the field's answer, against those of the other forms."""


def conversation(instructions: str, content: Sequence[Any], question: str) -> list[Message]:
    """The one user turn that asks a form's question about a context's text and media."""
    # Small models were trained with no system message, and answer worse after one.
    parts = [f"{instructions.strip()}\n"] if instructions.strip() else []
    for part in (*content, f"\n{question}" if isinstance(content[-1], str) else question):
        if isinstance(part, str) and parts and isinstance(parts[-1], str):
            parts[-1] += part  # Some templates trim each part.
        else:
            parts.append(part)
    return [Message("user", parts)]


def forms_of(field: Field, tokenise: Tokenise) -> list[Form]:
    """The ways to ask for a field, worded as in the data that vision models are trained on."""
    question = _question(field)
    if field.is_range:
        return [_number_form(question, field.labels)]
    words = [_BOOLEAN_WORDS[one] if field.kind == "boolean" else one for one in field.labels]
    spellings = [words, [word[:1].upper() + word[1:] for word in words]]
    if sorted(word.lower() for word in words) == ["no", "yes"]:
        spellings.append([word.lower() for word in words])
        return [Form(f"{question}\nAnswer yes or no.", spellings)]
    unlisted = replace(_unlisted(question, spellings, tokenise), catch_alls=_catch_alls(field))
    # Sorted, so that the order in which the choices were given has no effect.
    order = list(range(len(words)))
    if not field.is_numeric:
        order.sort(key=lambda index: (words[index].casefold(), words[index]))
    if len(words) > len(LETTERS):
        listed = ", ".join(words[index] for index in order)
        return [Form(f"{question} Answer with one of: {listed}.", spellings), unlisted]
    # With each choice at each letter once, a bias towards some letters cancels out.
    count = min(len(order), _MOST_ROTATIONS)
    starts = (len(order) * rotation // count for rotation in range(count))
    lettered = (_lettered(question, words, order[start:] + order[:start]) for start in starts)
    return [*(replace(form, weight=_LETTERED_WEIGHT / count) for form in lettered), unlisted]


def _catch_alls(field: Field) -> list[int]:
    """The choices that the schema marks, or else those that are catch-alls in English."""
    if field.catch_alls is not None:
        return [field.labels.index(label) for label in field.catch_alls]
    spaced = (label.replace("_", " ") for label in field.labels)
    return [index for index, label in enumerate(spaced) if _CATCH_ALL.fullmatch(label)]


def _question(field: Field) -> str:
    """The description if it is a question. Otherwise one is made from the name."""
    if field.is_question or any(mark in field.description for mark in "?\uff1f\u061f"):
        return field.description
    name = field.name.replace("_", " ").strip()
    if field.description:
        return f"{name[:1].upper()}{name[1:]}: {field.description.removesuffix('.')}."
    return f"{name[:1].upper()}{name[1:]}?" if field.kind == "boolean" else f"What is the {name}?"


def _lettered(question: str, words: Sequence[str], order: Sequence[int]) -> Form:
    lines = "".join(f"\n{LETTERS[place]}. {words[index]}" for place, index in enumerate(order))
    letters = [LETTERS[order.index(index)] for index in range(len(words))]
    spellings = [letters, [f"Answer: {letter}" for letter in letters]]
    return Form(f"{question}{lines}\nAnswer with the letter.", spellings)


def _unlisted(question: str, spellings: Sequence[Sequence[str]], tokenise: Tokenise) -> Form:
    """The bare question, which has no list and so no position bias.

    The "B" of "Billing" also starts many other answers, which inflates its probability. So the
    choices are scored in the letter case that splits them into the fewest tokens.
    """
    lower = [word.lower() for word in spellings[0]]
    distinct = (words for words in (lower, *spellings) if len(set(words)) == len(words))
    best = min(distinct, key=lambda words: sum(len(tokenise(word)) for word in words))
    return Form(f"{question}\nGive a very brief answer.", [best])


def _number_form(question: str, labels: Sequence[str]) -> Form:
    short = [label.rstrip("0").rstrip(".") if "." in label else label for label in labels]
    step = Decimal(labels[1]) - Decimal(labels[0]) if labels[1:] else Decimal(1)
    # A small model tends to repeat the last number that it read. So the range goes before the
    # question, and is left out for a count.
    steps = "" if step == 1 else f", in steps of {step:f}"
    is_count = step == 1 and _ASKS_FOR_A_COUNT.search(question)
    scale = "" if is_count else f"Range: {short[0]} to {short[-1]}{steps}.\n"
    return Form(f"{scale}{question} Answer with a number.", [labels, short])

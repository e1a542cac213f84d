"""What the model is told, and the replies that it is scored on."""

from __future__ import annotations

from collections.abc import Sequence

from mlx_vischat.decision.schema import Field, quoted
from mlx_vischat.text.message import Message

OPENING = '{"'
# A small model leans to "true" and to "yes" whatever it sees, and much less to "Yes".
_BOOLEAN_WORDS = {"true": "Yes", "false": "No"}


def conversation(
    fields: Sequence[Field], instructions: str, content: Sequence[object]
) -> list[Message]:
    catalogue = "\n".join(map(_entry, fields))
    task = (
        f"{instructions.strip()}\n\nAnswer with a JSON object that has these fields:\n{catalogue}"
    )
    # A small model loses a question that comes before the picture, so it is asked again after.
    questions = "".join(f"\n{field.description}" for field in fields if field.description)
    return [Message("system", [task.lstrip()]), Message("user", [*content, questions])]


def replies(field: Field, is_alone: bool) -> list[str]:
    """For each value, a reply with this field alone, up to what ends the value."""
    # A small model answers the words just before the value, and a key is often no question.
    question = f'"question": {quoted(field.description)}, ' if field.description else ""
    terminator = "}" if is_alone else ","
    start = f"{{{question}{quoted(field.name)}: "
    return [f"{start}{literal}{terminator}" for literal in _literals(field)]


def _literals(field: Field) -> list[str]:
    if field.is_numeric:
        return list(field.labels)
    words = _BOOLEAN_WORDS if field.kind == "boolean" else {}
    return [quoted(words.get(label, label)) for label in field.labels]


def _entry(field: Field) -> str:
    # Listing "Yes" and "No" pulls a small model towards the first.
    allowed = "" if field.kind == "boolean" and field.description else f"({_allowed(field)})"
    return " ".join(filter(None, [f"{quoted(field.name)}:", field.description, allowed]))


def _allowed(field: Field) -> str:
    literals = _literals(field)
    if field.is_numeric and len(literals) > 4:
        return f"{literals[0]}, {literals[1]}, ... up to {literals[-1]}"
    return " or ".join(literals) if len(literals) == 2 else ", ".join(literals)

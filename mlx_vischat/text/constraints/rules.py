"""Write a grammar in llguidance's Lark syntax, and have llguidance check it."""

import json
import re
import time
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from mlx_vischat.errors import InvalidInputError
from mlx_vischat.text.constraints.json_schema import CheckedSchema, Subschema, unenforceable

ANY_TEXT = "/(?s:.*)/"
PARSER_LIMITS = LLParserLimits(verbose_errors=False)
MAX_GRAMMAR_CHARACTERS = 2_000_000
MAX_SECONDS = 10

# Unbounded whitespace would let a model pad for ever.
FREE_SPACING = {"whitespace_pattern": r" |\n[ \t]{0,20}"}
_NO_SPACING = {"whitespace_flexible": False}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def without(marker: str) -> str:
    """A terminal for any text that does not hold `marker`, whose first character must not recur.

    llguidance has a negation, but can't see where it ends once a length limit is added.
    """
    first, *rest = (f"\\x{ord(character):02x}" for character in marker)
    # What may follow the first character: part of the rest, and then anything else or nothing.
    tail = ""
    for character in reversed(rest):
        tail = f"(?:[^{first}{character}][^{first}]*{f'|{character}{tail}' if tail else ''})?"
    return f"/[^{first}]*(?:{first}{tail})*/"


class Deadline:
    """Bounds the CPU time that this thread spends on schemas, each of which may be slow."""

    def __init__(self, subject: str) -> None:
        self._subject, self._end = subject, time.thread_time() + MAX_SECONDS

    def check(self) -> None:
        if time.thread_time() > self._end:
            raise unenforceable(self._subject, f"compiling takes more than {MAX_SECONDS} seconds")


class Rules:
    """A grammar being written. Each method takes a definition and returns the name given to it."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._lines: dict[str, str] = {}
        self._names: dict[object, str] = {}
        self._size, self._deadline = 0, Deadline(subject)

    def rule(self, body: str, *, lazy: bool = False) -> str:
        """`lazy` makes a rule of terminals end at its first match."""
        return self._add("r", body, "[lazy]" if lazy else "")

    def terminal(self, body: str) -> str:
        return self._add("T", body)

    def json(self, schema: CheckedSchema, node: Subschema, spacing: object = _NO_SPACING) -> str:
        return self.rule(f"%json {json.dumps(schema.standalone(node) | {'x-guidance': spacing})}")

    def reserve(self, key: object) -> tuple[str, bool]:
        """A name for a rule that may refer to itself, and whether it is still to be `define`d."""
        is_new = key not in self._names
        return self._names.setdefault(key, f"r{len(self._names)}"), is_new

    def define(self, name: str, body: str) -> None:
        self._deadline.check()
        self._lines[name] = body
        self._size += len(body)
        if self._size > MAX_GRAMMAR_CHARACTERS:
            cause = f"the grammar has more than {MAX_GRAMMAR_CHARACTERS:,} characters"
            raise unenforceable(self._subject, cause)

    def grammar(self, start: str) -> str:
        # The model picks its own tokens, even where only one text can follow.
        lines = ['%llguidance {"no_forcing": true}', f"start: {start}"]
        return "\n".join(lines + [f"{name}: {body}" for name, body in self._lines.items()])

    def _add(self, prefix: str, body: str, options: str = "") -> str:
        key = (prefix, body, options)
        if key not in self._names:
            self._names[key] = f"{prefix}{len(self._names)}"
            self.define(self._names[key] + options, body)
        return self._names[key]


def check_enforceable(schema: CheckedSchema) -> None:
    """Raises InvalidInputError unless llguidance can enforce all of the schema."""
    rules = Rules(schema.subject)
    if fault := fault_of(rules.grammar('" " ' + rules.json(schema, schema.root))):
        raise grammar_error(schema.subject, fault)


@lru_cache(maxsize=4096)
def fault_of(grammar: str) -> str | None:
    """What llguidance has against a grammar that starts with a space."""
    trial = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=PARSER_LIMITS)
    # Some faults, such as a schema that only refers to itself, show only in use.
    trial.consume_token(ord(" "))
    trial.compute_bitmask()
    return trial.get_error() if trial.is_error() else next(iter(trial.get_grammar_warnings()), None)


def matches(grammar: str, text: str) -> bool:
    matcher, data = LLMatcher(LLTokenizer("byte"), grammar, log_level=0), list(text.encode())
    return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()


def grammar_error(subject: str, fault: str) -> InvalidInputError:
    """The error for one of llguidance's messages."""
    # llguidance goes on to quote the grammar, or to name options that are its own.
    cause = re.split(r"\n\s*\d+ \||\. Enable ", fault.rpartition("JSON schema: ")[2])[0]
    cause = "no JSON value fits it" if cause.startswith("NoExtension") else cause
    return unenforceable(subject, " ".join(cause.split())[:300])

"""Where drafts come from. Each source guesses a reply's next tokens, and how likely they are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, cycle, islice, repeat, takewhile
from operator import mul
from typing import Protocol

import numpy as np

from mlx_vischat.text.constraints.grammar import Constraint
from mlx_vischat.text.tokenizer.tokenizer import Tokenizer

# A token that is less likely than this to be accepted never repays its row.
_LEAST_CHANCE = 0.1
# Each token of a reply is compared with the whole prediction, so the rest is left out.
MAX_PREDICTION_LENGTH = 200_000


class DraftSource(Protocol):
    def observe(self, token: int) -> None:
        """Take the reply's next token."""

    def hit_rates(self) -> Iterator[float]:
        """For each token that it could draft now, the chance of it if those before are right."""

    def draft(self, length: int) -> list[int]:
        """The first `length` of those tokens."""


def acceptance(source: DraftSource, limit: int) -> list[float]:
    """For each of up to `limit` tokens of the source's draft, the chance that it is accepted."""
    chances = accumulate(islice(source.hit_rates(), limit), mul)
    return list(takewhile(_LEAST_CHANCE.__le__, chances))


@dataclass
class HitRate:
    """The share of recent guesses that were right. The prior counts as three guesses."""

    prior: float
    hits: float = 0.0
    guesses: float = 0.0

    @property
    def value(self) -> float:
        return (self.hits + 3 * self.prior) / (self.guesses + 3)

    def add(self, is_hit: bool) -> None:
        self.fade(0.98)
        self.hits += is_hit
        self.guesses += 1

    def fade(self, factor: float) -> None:
        self.hits *= factor
        self.guesses *= factor


class Lookup:
    """Finds the longest match of the reply's end in some tokens, and drafts what follows there.

    It scores its guess for every token, drafted or not, so learning its hit rates costs no rows.
    """

    # By a match's length, the prior hit rates of one elsewhere and of one near the last long match.
    CONTEXT_PRIORS = ((0, 0.05), (0.1, 0.3), (0.2, 0.4), (0.35, 0.5), (0.5, 0.65), (0.8, 0.85))
    PREDICTION_PRIORS = ((0, 0.1), (0.2, 0.5), (0.5, 0.75), (0.8, 0.85), (0.9, 0.93), (0.95, 0.96))
    _LONG_MATCH, _QUOTE, _NEAR = 3, 5, 8

    def __init__(self, tokens: Sequence[int] | np.ndarray, is_prediction: bool = False) -> None:
        """Unless they are a prediction, the reply is appended. Negative tokens are not text."""
        self.is_prediction, self._tokens = is_prediction, np.array(tokens, np.int32)
        self._tables = [
            [[HitRate(prior) for prior in pair] for pair in priors]
            for priors in (self.CONTEXT_PRIORS, self.PREDICTION_PRIORS)
        ]
        self._rates = self._tables[0]
        self._skip_rate = HitRate(0.3)
        """For going on past a token that differs, as a number does in a repeated pattern."""
        self._skip: int | None = None
        self._matched = np.zeros(len(tokens) + 1, np.int32)
        """At each index, how many of the tokens before it are also the reply's last."""
        self._next = self._anchor = 0 if is_prediction else len(tokens)
        """The index of its next guess, and where the last long match ended."""

    def observe(self, token: int) -> None:
        if self._skip is not None:
            self._skip_rate.add(int(self._tokens[self._skip]) == token)
        self._skip = None
        if self._next < len(self._tokens):
            is_hit = int(self._tokens[self._next]) == token
            self._rate(0).add(is_hit)
            is_pattern = self._matched[self._next] >= 2 + self.is_prediction
            if not is_hit and is_pattern and self._next + 1 < len(self._tokens):
                self._skip = self._next + 1
            if not is_hit and self._anchor == 0:  # The reply does not start as the tokens do.
                self._anchor = len(self._tokens)
        if not self.is_prediction:
            self._tokens = np.append(self._tokens, np.int32(token))
        size = len(self._tokens)
        ends = np.flatnonzero(self._tokens[:-1] == token) + 1
        lengths = self._matched[ends - 1] + 1
        self._matched = np.zeros(size + 1, np.int32)
        self._matched[ends] = lengths
        if not len(ends):
            self._next = self._anchor
            return
        # After an edit, a copy goes on near where it stopped. Otherwise, recent text is likelier.
        ahead = (ends - self._anchor) % size
        ties = -ahead if self.is_prediction else ends
        self._next = int(ends[np.lexsort((ties, lengths + 2 * (ahead < self._NEAR)))[-1]])
        if self._matched[self._next] >= self._LONG_MATCH:
            self._anchor = self._next
        # A prediction is no better than any text until the reply starts as it does, or quotes it.
        if self.is_prediction and self._matched[self._next] >= min(max(self._next, 2), self._QUOTE):
            self._rates = self._tables[1]

    def hit_rates(self) -> Iterator[float]:
        for index, _ in enumerate(self._following()):
            if self._skips():
                yield (self._rates[min(index + 2, 4)][True] if index else self._skip_rate).value
            else:
                yield self._rate(index).value

    def draft(self, length: int) -> list[int]:
        return list(islice(self._following(), length))

    def _skips(self) -> bool:
        return self._skip is not None and self._skip_rate.value > self._rate(0).value

    def _following(self) -> Iterator[int]:
        """A match that runs into the reply's own end is a loop, and goes round again."""
        start = self._skip if self._skip is not None and self._skips() else self._next
        indices: Iterable[int] = range(start, len(self._tokens))
        if not self.is_prediction:
            indices = cycle(indices)
        return takewhile((0).__le__, (int(self._tokens[index]) for index in indices))

    def _rate(self, drafted: int) -> HitRate:
        """The rate for the guess after `drafted` right ones. Matches of 4 to 7 share one."""
        length = int(self._matched[self._next]) + drafted
        is_near = 0 <= self._next - self._anchor < self._NEAR or length > self._LONG_MATCH + 1
        return self._rates[min(length, 4) + (length >= 8)][is_near]


def prediction_sources(prediction: str | Sequence[int], tokenizer: Tokenizer) -> list[Lookup]:
    """Text also counts with its white space collapsed, since a reply may join its lines."""
    prediction = prediction[:MAX_PREDICTION_LENGTH]
    if isinstance(prediction, str):
        texts = dict.fromkeys([prediction, " ".join(prediction.split())])
        forms = [tokenizer.encode(text) for text in texts]
    else:
        forms = [[token if token < len(tokenizer) else -1 for token in prediction]]
    return [Lookup(tokens, is_prediction=True) for tokens in forms if tokens]


class ForcedText:
    """The text that a grammar leaves no choice about. A model may still split it another way."""

    def __init__(self, constraint: Constraint, tokenizer: Tokenizer) -> None:
        self._constraint, self._tokenizer = constraint, tokenizer
        self._tokens: list[int] = []
        # The last token is less sure, since it may merge with the free text after it.
        self._inner, self._last = HitRate(0.85), HitRate(0.5)

    def observe(self, token: int) -> None:
        if self._tokens:
            (self._inner if self._tokens[1:] else self._last).add(self._tokens[0] == token)
        text = self._constraint.forced_text()
        self._tokens = self._tokenizer.encode(text) if text else []

    def hit_rates(self) -> Iterator[float]:
        if self._tokens:
            yield from repeat(self._inner.value, len(self._tokens) - 1)
            yield self._last.value

    def draft(self, length: int) -> list[int]:
        return self._tokens[:length]


class HeadSource:
    """A model's trained draft head. Its guesses take time, so only drafted ones can be scored."""

    def __init__(self, run: Callable[[int, int], list[int]], rates: Sequence[HitRate]) -> None:
        """`run(token, length)` drafts after a token. `rates` are by depth, and outlast a reply."""
        self._run, self._rates = run, rates
        self._token, self._drafted, self._depth = 0, list[int](), 0

    def observe(self, token: int) -> None:
        self._token = token
        if self._depth < len(self._drafted):
            is_hit = self._drafted[self._depth] == token
            self._rates[min(self._depth, len(self._rates) - 1)].add(is_hit)
            self._depth = self._depth + 1 if is_hit else len(self._drafted)
        else:
            for rate in self._rates:
                rate.fade(0.995)  # So that a head which has missed is tried again later.

    def hit_rates(self) -> Iterator[float]:
        # A deeper guess is seldom scored when the first ones miss, and is no likelier than they.
        values = list(accumulate((rate.value for rate in self._rates), min))
        return chain(values, repeat(values[-1]))

    def draft(self, length: int) -> list[int]:
        self._drafted, self._depth = self._run(self._token, length), 0
        return self._drafted

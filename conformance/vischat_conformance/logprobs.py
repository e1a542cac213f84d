"""Judges the top log-probabilities of a chat completion against a golden's logits."""

from pathlib import Path
from typing import Any

import numpy as np
from gguf import TokenType

from vischat_conformance.golden import Golden
from vischat_conformance.model_facts import read_tokens
from vischat_conformance.outcome import Check, Stage, failure

Entry = dict[str, Any]  # of `logprobs.content`, or of such an entry's `top_logprobs`
BAN = -100  # the lowest `logit_bias`


class Vocabulary:
    """Each token's bytes, and whether it is plain: ASCII text that no server treats specially.

    A model with random weights writes broken UTF-8 and stray control tokens, over which servers
    stop, leave out log-probabilities or fail. So a request bans every token that is not plain.
    """

    def __init__(self, spellings: list[bytes], is_text: list[bool]) -> None:
        self.spellings = spellings
        self.is_plain = np.array(is_text) & [spelling.isascii() for spelling in spellings]

    @classmethod
    def read(cls, decoder: Path) -> "Vocabulary":
        spellings, types = read_tokens(decoder)
        return cls(spellings, [kind in (TokenType.NORMAL, TokenType.BYTE) for kind in types])

    def logit_bias(self) -> dict[str, int]:
        return {str(token): BAN for token in np.flatnonzero(~self.is_plain)}

    def reply_length(self, golden: Golden) -> int:
        """How many tokens to ask for: up to the first where the ban changes llama.cpp's reply."""
        return [*self.is_plain[golden["step_tokens"]], False].index(False) + 1


def judge_logprobs(
    entries: list[Entry], golden: Golden, vocabulary: Vocabulary, limit: float
) -> list[Check]:
    """`end-to-end` is the reply's first token, and `steps` the worst of the others."""
    # A server that cannot ban the last token may leave it out.
    length = max(1, vocabulary.reply_length(golden) - 1)
    if len(entries) < length or not all(entry.get("top_logprobs") for entry in entries):
        return [failure(Stage.END_TO_END, f"the reply lacks top_logprobs for {length} tokens")]
    checks = []
    steps = zip(entries, [golden["logits"], *golden["step_logits"]], strict=False)
    for step, (entry, logits) in enumerate(steps):
        checks.append(_judge_token(step, entry["top_logprobs"], logits, vocabulary, limit))
        if _spelling(entry) != vocabulary.spellings[logits.argmax()]:
            break  # after a near tie, two right replies may be different texts
    return checks[:1] + sorted(checks[1:], key=lambda check: check.error or 0)[-1:]


def _spelling(entry: Entry) -> bytes:
    return bytes(entry.get("bytes") or entry["token"].encode())


def _judge_token(
    step: int, top: list[Entry], logits: np.ndarray, vocabulary: Vocabulary, limit: float
) -> Check:
    # The API does not say whether log-probabilities come before or after the bias.
    distance, what, got, want = min(
        _worst_entry(top, each, vocabulary)
        for each in (logits, logits + BAN * ~vocabulary.is_plain)
    )
    stage, error = Stage.STEPS if step else Stage.END_TO_END, float(distance / logits.std())
    if error <= limit:
        return Check(stage, error=error, limit=limit)
    message = (
        f"at token {step + 1} of the reply, the log-probability of {what} is {got:.4g}, not "
        f"{want:.4g}: {error:.2%} of the logits' standard deviation, limit {limit:.1%}"
    )
    return failure(stage, message, error=error, limit=limit)


def _worst_entry(
    top: list[Entry], logits: np.ndarray, vocabulary: Vocabulary
) -> tuple[float, str, float, float]:
    """Each value must be that of its rank, and that of its token where the spelling names one."""
    expected = logits - np.logaddexp.reduce(logits.astype(np.float64))
    comparisons = []
    for rank, (entry, at_rank) in enumerate(zip(top, np.sort(expected)[::-1], strict=False), 1):
        got, spelling = entry["logprob"], _spelling(entry)
        comparisons.append((abs(got - at_rank), f"rank {rank}", got, at_rank))
        # A letter is both a piece and a byte token, so a spelling can name two.
        named = expected[[each == spelling for each in vocabulary.spellings]]
        if len(named):
            nearest = named[np.abs(named - got).argmin()]
            comparisons.append((abs(got - nearest), repr(entry["token"]), got, nearest))
    # No limit would catch a NaN, which compares false with everything.
    return max((np.nan_to_num(each[0], nan=np.inf), *each[1:]) for each in comparisons)

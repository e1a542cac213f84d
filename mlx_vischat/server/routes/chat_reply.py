"""A reply in OpenAI's shapes, whole or in chunks."""

from __future__ import annotations

import secrets
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel

from mlx_vischat.api.messages import GivenCall, written_call
from mlx_vischat.engine.events import Completion, Token, TokenLogprob
from mlx_vischat.text.tokenizer.tokenizer import Tokenizer

# JSON has no infinity. This is OpenAI's stand-in.
_IMPOSSIBLE = -9999.0


class ScoredToken(BaseModel):
    token: str
    bytes: list[int]
    logprob: float


class ChosenToken(ScoredToken):
    top_logprobs: list[ScoredToken]


class Logprobs(BaseModel):
    content: list[ChosenToken]


class ReplyMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None = None
    tool_calls: list[GivenCall] | None = None


class Choice(BaseModel):
    index: int
    message: ReplyMessage
    logprobs: Logprobs | None
    finish_reason: Literal["stop", "length", "tool_calls"]


class PromptDetails(BaseModel):
    cached_tokens: int


class ChatUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class ChatTimings(BaseModel):
    encode_ms: float
    prefill_ms: float
    decode_ms: float


class ChatCompletion(BaseModel):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[Choice]
    usage: ChatUsage
    timings: ChatTimings


class ReplyWriter:
    def __init__(self, model_name: str, tokenizer: Tokenizer, with_logprobs: bool) -> None:
        self._tokenizer, self._with_logprobs = tokenizer, with_logprobs
        self._calls_sent: Counter[int] = Counter()
        self._about = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model_name,
        }

    def whole(self, replies: Sequence[Completion]) -> dict[str, Any]:
        choices = [
            self._choice(number, done.logprobs, _reason(done), message=_message(done))
            for number, done in enumerate(replies)
        ]
        return {**self._about, "object": "chat.completion", "choices": choices, **_totals(replies)}

    def first_chunk(self, number: int) -> dict[str, Any]:
        return self._chunk(self._choice(number, delta={"role": "assistant", "content": ""}))

    def chunk(self, number: int, token: Token) -> dict[str, Any]:
        calls = enumerate(token.delta.tool_calls, self._calls_sent[number])
        self._calls_sent[number] += len(token.delta.tool_calls)
        delta = {
            "content": token.delta.text,
            "reasoning_content": token.delta.reasoning,
            "tool_calls": [{"index": index, **written_call(call)} for index, call in calls],
        }
        logprobs = [token.logprob] if token.logprob else []
        return self._chunk(
            self._choice(number, logprobs, delta={k: v for k, v in delta.items() if v})
        )

    def last_chunk(self, number: int, done: Completion) -> dict[str, Any]:
        return self._chunk(self._choice(number, [], _reason(done), delta={}))

    def usage_chunk(self, replies: Sequence[Completion]) -> dict[str, Any]:
        return self._chunk() | _totals(replies)

    def _chunk(self, *choices: dict[str, Any]) -> dict[str, Any]:
        return {**self._about, "object": "chat.completion.chunk", "choices": choices}

    def _choice(
        self,
        number: int,
        logprobs: list[TokenLogprob] | None = None,
        reason: str | None = None,
        **content: object,
    ) -> dict[str, Any]:
        wanted = self._with_logprobs and logprobs is not None
        return {
            "index": number,
            **content,
            "logprobs": {"content": list(map(self._chosen, logprobs or []))} if wanted else None,
            "finish_reason": reason,
        }

    def _chosen(self, entry: TokenLogprob) -> dict[str, Any]:
        top = [self._scored(*rival) for rival in entry.top]
        return {**self._scored(entry.token, entry.logprob), "top_logprobs": top}

    def _scored(self, token: int, logprob: float) -> dict[str, Any]:
        piece = self._tokenizer.piece(token)
        return {
            "token": piece.decode(errors="replace") or self._tokenizer.text_of(token),
            "bytes": list(piece),
            "logprob": max(_IMPOSSIBLE, logprob),
        }


def _message(done: Completion) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": done.text}
    if done.reasoning:
        message["reasoning_content"] = done.reasoning
    if done.tool_calls:
        message |= {
            "content": done.text or None,
            "tool_calls": list(map(written_call, done.tool_calls)),
        }
    return message


def _reason(done: Completion) -> str:
    if done.finish_reason != "stop":
        return "length"
    return "tool_calls" if done.tool_calls else "stop"


def _totals(replies: Sequence[Completion]) -> dict[str, Any]:
    """The choices share one prompt, which counts once."""
    prompt = replies[0].usage.prompt_tokens
    written = sum(done.usage.completion_tokens for done in replies)
    return {
        "usage": {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": min(r.usage.cached_tokens for r in replies)},
        },
        "timings": {
            f"{stage}_ms": round(
                1000 * max(vars(r.timings)[f"{stage}_seconds"] for r in replies), 3
            )
            for stage in ("encode", "prefill", "decode")
        },
    }

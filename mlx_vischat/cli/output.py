"""Results go to standard output; reasoning, timings and errors to standard error."""

from __future__ import annotations

import json
import re
import sys
from dataclasses import asdict

from mlx_vischat.api.reply import Reply

_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_ENDINGS = {"length": "cut off by --max-tokens", "context": "cut off: the context is full"}


def note(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """Text that can't steer a terminal."""
    return _TERMINAL_CONTROLS.sub("\ufffd", text)


def print_reply(reply: Reply, as_json: bool) -> None:
    if as_json:
        record = {
            "text": reply.read(),
            "reasoning": reply.reasoning,
            "finish_reason": reply.finish_reason,
            "usage": asdict(reply.usage),
            "timings": asdict(reply.timings),
        }
        print(json.dumps(record), flush=True)
        return
    for delta in reply.deltas():
        answer_begins = delta.text and delta.text == reply.text
        note(delta.reasoning, end="\n\n" if answer_begins and reply.reasoning else "")
        print(printable(delta.text) if sys.stdout.isatty() else delta.text, end="", flush=True)
    print(flush=True)
    note(f"[{_summary(reply)}]")


def _summary(reply: Reply) -> str:
    usage, timings = reply.usage, reply.timings
    rate = usage.completion_tokens / timings.decode_seconds if timings.decode_seconds else 0
    facts = [
        f"pictures {timings.encode_seconds:.2f} s" if usage.image_tokens else "",
        f"prompt {usage.prompt_tokens - usage.cached_tokens} tokens in "
        f"{timings.prefill_seconds:.2f} s",
        f"reply {usage.completion_tokens} tokens at {rate:.1f}/s",
        _ENDINGS.get(reply.finish_reason or "", ""),
    ]
    return ", ".join(filter(None, facts))

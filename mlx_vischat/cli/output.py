"""Results go to standard output; reasoning, timings and errors to standard error."""

from __future__ import annotations

import json
import re
import sys
import time
from dataclasses import asdict
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from mlx_vischat.api.reply import Reply

_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LOG_EVERY_SECONDS = 30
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


class Pace:
    """Progress once `start` is called: a bar on a terminal, and a line now and then in a log."""

    def __init__(self, noun: str) -> None:
        self._noun, self._total, self._done = noun, 0, 0
        self._bar = Progress(
            BarColumn(),
            TextColumn("{task.description}"),
            console=Console(stderr=True, soft_wrap=True),
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
        )

    def close(self) -> None:
        self._bar.live.stop()

    def start(self, total: int) -> None:
        self._total, self._task = total, self._bar.add_task(f"0/{total:,}", total=total)
        self._started = self._logged = time.monotonic()
        if sys.stderr.isatty():
            self._bar.start()

    @property
    def took(self) -> str:
        return f" in {_clock(self._done * self._each)} ({self._rate})" if self._done else ""

    def advance(self) -> None:
        if not self._total:
            return
        self._done += 1
        self._each = max(time.monotonic() - self._started, 1e-6) / self._done
        left = _clock(self._each * (self._total - self._done))
        status = f"{self._done:,}/{self._total:,}, {self._rate}, {left} left"
        self._bar.update(self._task, completed=self._done, description=status)
        if not sys.stderr.isatty() and time.monotonic() - self._logged >= _LOG_EVERY_SECONDS:
            self._logged = time.monotonic()
            note(status)

    @property
    def _rate(self) -> str:
        each, noun = self._each, self._noun
        return f"{each:.1f} s a {noun}" if each >= 1 else f"{1 / each:.1f} {noun}s/s"


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))

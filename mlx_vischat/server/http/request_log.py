"""One log line for each request: its status, counts and timings, and never its content."""

from __future__ import annotations

import json
import logging
import re
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mlx_vischat.engine.scheduler import Work
from mlx_vischat.server.worker import Subscription

LOGGER = logging.getLogger("mlx_vischat.server")
_QUOTED_NAME = re.compile(r"(?<!\w)'[\w.:/-]+'")
_VALUE = re.compile(r"(?<= is )(?:[-\d\[{'\"]|\.\.\.).*", re.DOTALL)
# Errors quote what was sent, so a cause ends at a quotation, a bracket, a full stop, or the
# grammar compiler's words.
_CAUSE = re.compile(r"(?:[^'\"({.:]|(?<=\w)'(?=\w)|(?<!enforced):|\.\.\.|\.(?=\S))*")
_CLIENT_LEFT = 499


@dataclass
class LogEntry:
    """What is known of a request. Routes find it in `request.state.record`."""

    status: int = _CLIENT_LEFT
    cause: str = ""
    work: Subscription | None = None

    def details(self) -> list[str]:
        if self.work is None:
            return []
        counts: Counter[str] = Counter()
        for usage in self.work.usages:
            counts.update(vars(usage))
        if not counts["drafted_tokens"]:
            del counts["drafted_tokens"], counts["accepted_tokens"]
        group = self.work.group
        spent = [(work, group.seconds[work]) for work in Work if group.passes[work]]
        return [
            *(f"{name}={count}" for name, count in counts.items()),
            *(f"{work.name.lower()}_ms={1000 * seconds:.0f}" for work, seconds in spent),
        ]


class RequestLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/health":  # The page and process monitors poll it.
            await self._app(scope, receive, send)
            return
        record = scope.setdefault("state", {})["record"] = LogEntry()
        started, is_whole = time.perf_counter(), False

        async def watched(message: Message) -> None:
            nonlocal is_whole
            if message["type"] == "http.response.start":
                record.status = message["status"]
            elif record.status >= 400:
                with suppress(ValueError, KeyError, TypeError):
                    record.cause = json.loads(message["body"])["error"]["message"]
            is_whole = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, watched)
        except Exception as error:
            record.status, record.cause = 500, type(error).__name__
            raise
        finally:
            cause = record.cause or ("" if is_whole else "The client left")
            words = [scope["method"], scope["path"][:200], str(record.status), *record.details()]
            words.append(f"total_ms={1000 * (time.perf_counter() - started):.0f}")
            if cause:
                words.append(f'cause="{_without_content(cause)}"')
            LOGGER.info(" ".join(words).encode("unicode_escape").decode())


def _without_content(message: str) -> str:
    masked = _VALUE.sub("not valid", _QUOTED_NAME.sub("...", message[:1000]))
    start = _CAUSE.match(masked)
    return start[0].strip()[:200] if start else ""

"""The trace that VISCHAT_DECISION_DEBUG=1 turns on. It gives sizes, never users' text."""

from __future__ import annotations

import os
import sys


def is_tracing() -> bool:
    return os.environ.get("VISCHAT_DECISION_DEBUG", "") not in ("", "0")


def trace(message: str) -> None:
    if is_tracing():
        print(f"decision: {message}", file=sys.stderr, flush=True)

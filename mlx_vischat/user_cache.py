"""Where imported models and compiled loops are kept, and notes that are safe to lose."""

from __future__ import annotations

import hashlib
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

_NAME = "mlx-vischat"
_NOTES_VERSION = 1


def cache_folder() -> Path:
    if chosen := os.environ.get("VISCHAT_CACHE"):
        return Path(chosen).expanduser().absolute()
    # platformdirs reads XDG_CACHE_HOME otherwise, and would miss the imports that these hold.
    root = "~/Library/Caches" if sys.platform == "darwin" else os.environ.get("XDG_CACHE_HOME")
    if root and (earlier := Path(root, _NAME).expanduser()).is_dir():
        return earlier
    return user_cache_path(_NAME)


def recall(*key: object) -> Any:
    """What `remember` stored under this key, or None. A half-written note is not valid JSON."""
    try:
        return json.loads(_note_path(key).read_bytes())["value"]
    except (OSError, ValueError, LookupError, TypeError):
        return None


def remember(*key: object, value: object) -> None:
    if recall(*key) == value:
        return
    path = _note_path(key)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"value": value}))


def _note_path(key: tuple[object, ...]) -> Path:
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
    return cache_folder() / f"notes-v{_NOTES_VERSION}" / f"{name}.json"

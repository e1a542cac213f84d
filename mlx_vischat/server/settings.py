"""What a server allows. This imports no web framework, so that the command line starts quickly."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mlx_vischat.engine.engine import DEFAULT_SLOTS
from mlx_vischat.errors import InvalidInputError, require_count

ANY = "*"
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://(\[[0-9a-f:]+\]|[a-z0-9._-]+)(:\d+)?")


@dataclass(frozen=True)
class Settings:
    api_key: str | None = None
    cors: Sequence[str] = ()
    """The origins of other sites' pages that may call the server."""
    hosts: Sequence[str] = ()
    """The names that clients may reach it by, besides localhost and IP addresses."""
    ui: bool = True
    slots: int = DEFAULT_SLOTS
    """How many requests run at once."""
    queue: int = 32
    """How many more may wait."""
    body_bytes: int = 64 << 20
    images: int = 256
    pixels: int = 64_000_000
    cache_bytes: int | None = None
    """None is the size of the model's files, as far as memory remains, within 32 MiB and 2 GiB."""
    cache_dir: Path | None = None
    """Where prompts are kept across restarts."""
    cache_dir_bytes: int = 10_240 << 20
    max_tokens: int = 2048
    """This and the next two stand in for what a chat request leaves out."""
    temperature: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        for name in ("slots", "body_bytes", "pixels", "max_tokens"):
            require_count(name, getattr(self, name))
        for name in ("queue", "images"):
            require_count(name, getattr(self, name), minimum=0)
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise InvalidInputError("The API key must be printable ASCII, with no spaces.")
        object.__setattr__(self, "cors", tuple(map(_checked_origin, self.cors)))
        object.__setattr__(self, "hosts", tuple(host.lower() for host in self.hosts))


def _checked_origin(given: str) -> str:
    """As a browser writes it."""
    origin = given.lower().rstrip("/")
    if origin != ANY and not _ORIGIN.fullmatch(origin):
        raise InvalidInputError(
            f"{given!r} is not an origin. Give --cors one such as http://localhost:3000, or *."
        )
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")

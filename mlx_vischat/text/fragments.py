"""The pieces of a prompt, each marked with how far it is trusted."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Markup:
    """Written by a template or by this package: control tokens in it are parsed."""

    text: str


@dataclass(frozen=True)
class Plain:
    """Came from a user: never yields a control token."""

    text: str


@dataclass(frozen=True)
class MediaSlot:
    """Where a picture or a clip goes. Templates never look into it."""

    media: Any


ImageSlot = MediaSlot  # its name in the first release


Fragment = Markup | Plain | MediaSlot

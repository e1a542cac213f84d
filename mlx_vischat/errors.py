"""Every error that a user can cause. Messages name the subject, the cause and the way out."""

from collections.abc import Sequence
from numbers import Integral


class VischatError(Exception):
    """Base of all errors that bad input can raise."""


class ModelFileError(VischatError):
    """A model file is unreadable, cut off or corrupt."""


class ModelNotFoundError(VischatError):
    """A model name or path leads to no file, or to several."""


class UnsupportedModelError(VischatError):
    """A sound file holds an architecture, projector or tokenizer that is not supported."""


class PairMismatchError(VischatError):
    """A decoder and an mmproj do not belong together, or were swapped."""


class MemoryLimitError(VischatError):
    """A model does not fit in this machine's memory."""


class GPUTimeoutError(MemoryLimitError):
    """macOS stopped work that held the GPU too long. As with memory, less at once avoids it."""


class ImageError(VischatError):
    """A picture is missing, undecodable or too large."""


class TemplateError(VischatError):
    """The chat template is missing or broken, or refuses the conversation."""


class ContextOverflowError(VischatError):
    """A prompt does not fit in the context."""


class InvalidInputError(VischatError, ValueError):
    """An argument has a wrong value, type or shape."""


class UnreadableValueError(InvalidInputError):
    """A date or a number in a reply has no meaning, or several. `readings` lists those."""

    def __init__(self, message: str, readings: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.readings = list(readings)


class OutputError(VischatError):
    """A result cannot be written, or writing it would lose something."""


class IncompleteReplyError(VischatError):
    """A reply that had to be JSON was cut off. `text` is what there is of it."""

    def __init__(self, message: str, text: str = "") -> None:
        super().__init__(message)
        self.text = text


def require_count(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InvalidInputError(f"{name} is {value!r}. Give a whole number from {minimum} up.")
    return int(value)


def require_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise InvalidInputError(f"{name} is a {type(value).__name__}. Give a {kind.__name__}.")

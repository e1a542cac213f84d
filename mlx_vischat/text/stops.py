"""Cut a stream of text at the first stop string."""

from collections.abc import Sequence

from mlx_vischat.errors import InvalidInputError

MAX_STOPS = 256
MAX_STOP_LENGTH = 1_000


def checked_stops(stop: str | Sequence[str]) -> list[str]:
    """The stop strings that are not empty. Raises InvalidInputError past the limits."""
    stops = [text for text in ([stop] if isinstance(stop, str) else stop) if text]
    if len(stops) > MAX_STOPS or any(len(text) > MAX_STOP_LENGTH for text in stops):
        raise InvalidInputError(
            f"stop is too large. Give at most {MAX_STOPS} strings, "
            f"of at most {MAX_STOP_LENGTH:,} characters each."
        )
    return stops


class StopStrings:
    """Passes text on, but holds back an ending that may begin a stop string."""

    def __init__(self, stop: str | Sequence[str]) -> None:
        self.found = False
        self._stops = checked_stops(stop)
        self._held = ""

    def feed(self, text: str, final: bool) -> str:
        """The text that is now certain to come before any stop string."""
        if self.found:
            return ""
        text = self._held + text
        # The stop that ends first wins, so the result does not depend on where tokens divide.
        hits = [
            (start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0
        ]
        if hits:
            self.found = True
            return text[: min(hits)[1]]
        certain = len(text) if final else start_of_partial(text, self._stops)
        self._held = text[certain:]
        return text[:certain]


def start_of_partial(text: str, targets: Sequence[str]) -> int:
    """Where the longest ending of `text` that could grow into a target starts."""
    longest = max(map(len, targets), default=0)
    for start in range(max(0, len(text) - longest), len(text)):
        ending = text[start:]
        if any(target.startswith(ending) for target in targets):
            return start
    return len(text)

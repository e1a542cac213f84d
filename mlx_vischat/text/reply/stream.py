"""Turn generated tokens into whole characters, reasoning and tool calls, as they come."""

import codecs
import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from mlx_vischat.errors import InvalidInputError
from mlx_vischat.text.constraints.tool_formats import PLAIN, ToolFormat
from mlx_vischat.text.constraints.tool_formats.base import expect
from mlx_vischat.text.constraints.tools import ToolUse
from mlx_vischat.text.message import ToolCall
from mlx_vischat.text.reply.reasoning import ReasoningMarkers, opens_reasoning, piece_or_marker
from mlx_vischat.text.tokenizer.tokenizer import Tokenizer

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
        self.found: str | None = None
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
            end, start = min(hits)
            self.found = text[start:end]
            return text[:start]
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


class CallReader:
    """Splits one answer into text and whole calls. Whitespace around a call belongs to neither.

    A call that is malformed, cut off or of an unknown tool comes out as text when the answer ends.
    """

    def __init__(self, use: ToolUse, tool_format: ToolFormat) -> None:
        self._tools = {tool.name: tool for tool in use.offered}
        self._format = tool_format
        self._held = ""
        self._tried = 0
        self._follows_call = False

    def feed(self, text: str, final: bool) -> Iterator[str | ToolCall]:
        """The text and calls that are now complete. With `final`, nothing is held back."""
        opener, no_call = self._format.open, self._format.no_call
        self._held += text
        while True:
            if self._follows_call:
                self._held = self._held.lstrip()
            before, opened, body = self._held.partition(opener)
            if not opened:
                break
            if before.strip():
                yield self._release(len(before.rstrip()))
            elif no_call and body.startswith(no_call):
                self._held, self._tried, self._follows_call = body.removeprefix(no_call), 0, True
            elif found := self._read_call(body, final):
                call, end = found
                self._held, self._tried, self._follows_call = body[end:], 0, True
                yield call
            elif final:
                yield self._release(len(before) + len(opener))
            else:
                return
        certain = self._held[: start_of_partial(self._held, [opener])].rstrip()
        yield self._release(len(self._held if final else certain))

    def _release(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        self._follows_call &= not text
        return text

    def _read_call(self, body: str, final: bool) -> tuple[ToolCall, int] | None:
        # A closing marker may be part of a string, so each new one is only a reason to try.
        close = self._format.close
        last = close or "}"  # A call with no closing marker ends with its JSON.
        tried, self._tried = self._tried, len(body)
        if not final and last not in body[max(0, tried - len(last) + 1) :]:
            return None
        try:
            name, arguments, end = self._format.read_body(body, self._tools)
        except (ValueError, RecursionError):
            return None
        end = expect(r"\s*", body, end).end()
        if name in self._tools and isinstance(arguments, dict) and body.startswith(close, end):
            return ToolCall(name, arguments, f"call_{secrets.token_hex(12)}"), end + len(close)
        return None


@dataclass(frozen=True)
class Delta:
    """What one token adds to a reply."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    stop: str | None = field(default=None, compare=False, repr=False)
    """The stop string that has ended the reply."""


class _Phase(Enum):
    UNDECIDED = auto()
    REASONING = auto()
    ANSWER = auto()


class ReplyStream:
    """One reply, read token by token.

    A reasoning block counts only before the answer; later, its markers are text. `prompt_tail` is
    the prompt's last tokens, which may have opened the block already. `keep_leading_space` is for a
    reply that continues a forced opening. With `tools`, calls in `tool_format` come out whole.
    Stop strings apply to the answer's text alone.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        stop: Sequence[str] = (),
        reasoning: ReasoningMarkers | None = None,
        prompt_tail: Sequence[int] = (),
        keep_leading_space: bool = False,
        tools: ToolUse | None = None,
        tool_format: ToolFormat = PLAIN,
    ) -> None:
        self._tokenizer = tokenizer
        self._stops = StopStrings(stop)
        self._markers = reasoning
        self._calls = CallReader(tools, tool_format) if tools and tools.offered else None
        self._call_markers = tool_format.markers if self._calls else ()
        # A call ends reasoning that was left open, unless its opener is ordinary text.
        self._call_opener = [tool_format.open] if self._call_markers else []
        self._keep_leading_space = keep_leading_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._reasoning_began = False
        opened = opens_reasoning(prompt_tail, reasoning, tokenizer)
        self._phase = _Phase.REASONING if opened else _Phase.UNDECIDED

    @property
    def stopped(self) -> bool:
        """Whether a stop string has ended the reply."""
        return self._stops.found is not None

    def push(self, token: int) -> Delta:
        """What can be given out after `token`. Nothing more comes once `stopped` is true."""
        if self.stopped:
            return Delta()
        markers = self._call_markers
        if self._markers and self._phase is not _Phase.ANSWER:
            markers += self._markers.tokens
        self._held += self._decoder.decode(piece_or_marker(self._tokenizer, token, markers))
        return self._release(final=False)

    def finish(self) -> Delta:
        """What is still held back. An unfinished call is text; an unfinished character drops."""
        return self._release(final=True)

    def _release(self, final: bool) -> Delta:
        reasoning = ""
        while self._phase is not _Phase.ANSWER:
            phase = self._phase
            if phase is _Phase.REASONING and self._markers:
                reasoning += self._take_reasoning(self._markers.close, final)
            else:
                self._decide(final)
            if self._phase is phase:
                return Delta(reasoning=reasoning)
        text, calls = self._take_answer(final)
        return Delta(text, reasoning, calls, self._stops.found)

    def _decide(self, final: bool) -> None:
        text = self._held.lstrip()
        markers = (self._markers.open, self._markers.close) if self._markers else ()
        if markers and text.startswith(markers):
            # A stray close, which models write when told not to think, is an empty block.
            self._held, self._phase = text.removeprefix(markers[0]), _Phase.REASONING
            return
        # An empty text could begin a marker, so leading whitespace waits here too.
        if not final and any(marker.startswith(text) for marker in markers):
            return
        if not self._keep_leading_space:
            self._held = text
        if self._held:
            self._phase = _Phase.ANSWER

    def _take_reasoning(self, close: str, final: bool) -> str:
        if not self._reasoning_began:
            self._held = self._held.lstrip()
        ends = [close, *self._call_opener]
        found = [start for end in ends if (start := self._held.find(end)) >= 0]
        if found or final:
            start = min(found, default=len(self._held))
            text, self._held = self._held[:start].rstrip(), self._held[start:].removeprefix(close)
            self._phase = _Phase.UNDECIDED
        else:
            text = self._held[: start_of_partial(self._held, ends)].rstrip()
            self._held = self._held[len(text) :]
        self._reasoning_began |= bool(text)
        return text

    def _take_answer(self, final: bool) -> tuple[str, tuple[ToolCall, ...]]:
        held, self._held = self._held, ""
        parts: Iterable[str | ToolCall] = self._calls.feed(held, final) if self._calls else [held]
        text, calls = "", []
        for part in parts:
            if isinstance(part, str):
                text += self._stops.feed(part, final=False)
            elif not self.stopped:
                text += self._stops.feed("", final=True)
                calls.append(part)
        return text + self._stops.feed("", final), tuple(calls)

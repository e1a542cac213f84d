"""Turn generated tokens into whole characters, reasoning and tool calls, as they come."""

import codecs
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from mlx_vischat.text.call_reader import CallReader
from mlx_vischat.text.message import ToolCall
from mlx_vischat.text.reasoning import ReasoningMarkers, opens_reasoning, piece_or_marker
from mlx_vischat.text.stops import StopStrings, start_of_partial
from mlx_vischat.text.tokenizer import Tokenizer
from mlx_vischat.text.tool_formats import PLAIN, ToolFormat
from mlx_vischat.text.tools import ToolUse


@dataclass(frozen=True)
class Delta:
    """What one token adds to a reply."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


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
        self._keep_leading_space = keep_leading_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._reasoning_began = False
        opened = opens_reasoning(prompt_tail, reasoning, tokenizer)
        self._phase = _Phase.REASONING if opened else _Phase.UNDECIDED

    @property
    def stopped(self) -> bool:
        """Whether a stop string has ended the reply."""
        return self._stops.found

    def push(self, token: int) -> Delta:
        """What `token` makes certain. Nothing more comes once `stopped` is true."""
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
        return Delta(text, reasoning, calls)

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
        text, closed, rest = self._held.partition(close)
        if closed or final:
            text, self._held = text.rstrip(), rest
            self._phase = _Phase.UNDECIDED
        else:
            text = text[: start_of_partial(text, [close])].rstrip()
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

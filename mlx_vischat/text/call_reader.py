"""Take the tool calls out of an answer as its text arrives."""

import secrets
from collections.abc import Iterator

from mlx_vischat.text.message import ToolCall
from mlx_vischat.text.stops import start_of_partial
from mlx_vischat.text.tool_formats import ToolFormat
from mlx_vischat.text.tool_formats.base import expect
from mlx_vischat.text.tools import ToolUse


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
        """What `text` makes certain. With `final`, that is everything."""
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
        tried, self._tried = self._tried, len(body)
        if not final and close not in body[max(0, tried - len(close) + 1) :]:
            return None
        try:
            name, arguments, end = self._format.read_body(body, self._tools)
        except (ValueError, RecursionError):
            return None
        end = expect(r"\s*", body, end).end()
        if name in self._tools and isinstance(arguments, dict) and body.startswith(close, end):
            return ToolCall(name, arguments, f"call_{secrets.token_hex(12)}"), end + len(close)
        return None

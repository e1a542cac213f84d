"""A reply in the shapes of the Responses API: its output items, and the events that build them."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel

from mlx_vischat.api.messages import written_call
from mlx_vischat.engine.events import Completion
from mlx_vischat.server.routes.responses_schema import ResponsesBody
from mlx_vischat.text.message import ToolCall
from mlx_vischat.text.reply.stream import Delta

Json = dict[str, Any]
_PART_OF_ITEM = {"message": "output_text", "reasoning": "reasoning_text"}


class ResponseUsage(BaseModel):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ResponseReply(BaseModel):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    incomplete_details: dict[str, str] | None
    output: list[Json]
    usage: ResponseUsage


class ResponseWriter:
    """Each method gives events, which must be sent before the next one is asked for.

    `response` is the whole reply once `finish` has been gone through.
    """

    def __init__(self, model_name: str, body: ResponsesBody) -> None:
        self._output: list[Json] = []
        self._open: Json | None = None
        self._sequence_number = -1
        self.response: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
            "store": False,
            "instructions": body.instructions or None,
            **body.model_dump(include={"tools", "tool_choice", "parallel_tool_calls"}),
            **body.model_dump(include={"temperature", "top_p", "max_output_tokens"}),
        }

    def start(self) -> Iterator[Json]:
        yield self._event("created", response=self.response)
        yield self._event("in_progress", response=self.response)

    def add(self, delta: Delta) -> Iterator[Json]:
        if delta.reasoning:
            yield from self._add_text("reasoning", delta.reasoning)
        if delta.text:
            yield from self._add_text("message", delta.text)
        for call in delta.tool_calls:
            yield from self._add_call(call)

    def finish(self, done: Completion) -> Iterator[Json]:
        status = "completed" if done.finish_reason == "stop" else "incomplete"
        if not self._output:
            yield from self._open_text("message")
        yield from self._close_text(status)
        usage = done.usage
        self.response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status != "completed"
            else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        yield self._event(status, response=self.response)

    def fail(self, message: str) -> Json:
        self.response |= {"status": "failed", "error": {"code": "server_error", "message": message}}
        return self._event("failed", response=self.response)

    def _add_text(self, kind: str, text: str) -> Iterator[Json]:
        if self._open is None or self._open["type"] != kind:
            yield from self._close_text("completed")
            yield from self._open_text(kind)
        assert self._open is not None
        self._open["content"][0]["text"] += text
        yield self._part_event(f"{_PART_OF_ITEM[kind]}.delta", delta=text, logprobs=[])

    def _open_text(self, kind: str) -> Iterator[Json]:
        is_message = kind == "message"
        fields: Json = {"role": "assistant"} if is_message else {"summary": []}
        yield self._add_item("msg" if is_message else "rs", kind, content=[], **fields)
        self._open = self._output[-1]
        part = {"type": _PART_OF_ITEM[kind], "text": ""}
        self._open["content"].append(part | {"annotations": []} if is_message else part)
        yield self._part_event("content_part.added", part=self._open["content"][0])

    def _close_text(self, status: str) -> Iterator[Json]:
        if self._open is not None:
            (part,), self._open = self._open["content"], None
            yield self._part_event(f"{part['type']}.done", text=part["text"], logprobs=[])
            yield self._part_event("content_part.done", part=part)
            yield self._close_item(status)

    def _add_call(self, call: ToolCall) -> Iterator[Json]:
        yield from self._close_text("completed")
        arguments = written_call(call)["function"]["arguments"]
        yield self._add_item("fc", "function_call", call_id=call.id, name=call.name, arguments="")
        self._output[-1]["arguments"] = arguments
        yield self._item_event("function_call_arguments.delta", delta=arguments)
        yield self._item_event("function_call_arguments.done", arguments=arguments, name=call.name)
        yield self._close_item("completed")

    def _add_item(self, prefix: str, kind: str, **fields: object) -> Json:
        self._output.append(
            {"id": _new_id(prefix), "type": kind, "status": "in_progress", **fields}
        )
        return self._item_event("output_item.added", item=self._output[-1])

    def _close_item(self, status: str) -> Json:
        self._output[-1]["status"] = status
        return self._item_event("output_item.done", item=self._output[-1])

    def _part_event(self, kind: str, **fields: object) -> Json:
        return self._item_event(kind, content_index=0, **fields)

    def _item_event(self, kind: str, **fields: object) -> Json:
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        return self._event(kind, **place, **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        self._sequence_number += 1
        return {"type": f"response.{kind}", "sequence_number": self._sequence_number, **fields}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"

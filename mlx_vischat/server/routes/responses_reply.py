"""A reply in the shapes of the Responses API: its output items, and the events that build them."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel
from starlette.exceptions import HTTPException

from mlx_vischat.api.messages import written_call
from mlx_vischat.engine.events import Completion, Token, Usage
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.server.http.wire import Json, ServerEvent
from mlx_vischat.server.routes.generation import new_id
from mlx_vischat.text.message import ToolCall

# Some clients send reasoning back only as `encrypted_content`. Ours is the text after this mark.
PLAIN_REASONING = "plain:"
_STORED_CHARACTERS = 16_000_000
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


class ItemStore:
    """The latest output items, which clients may refer to by their unguessable ids."""

    def __init__(self) -> None:
        self._items: dict[str, str] = {}
        self._size = 0

    def add(self, item: Json) -> None:
        self._items[item["id"]] = text = json.dumps(item, ensure_ascii=False)
        self._size += len(text)
        while self._size > _STORED_CHARACTERS:
            self._size -= len(self._items.pop(next(iter(self._items))))

    def resolve(self, body: Any) -> Any:
        """The body, with the stored item in place of each `item_reference`."""
        given, size = body.get("input") if isinstance(body, dict) else None, 0
        for index, item in enumerate(given if isinstance(given, list) else ()):
            if isinstance(item, dict) and (
                item.get("type") == "item_reference" or item.keys() == {"id"}
            ):
                if (text := self._items.get(str(item.get("id")))) is None:
                    raise InvalidInputError(
                        f"input[{index}] refers to an item that the server does not have, as after "
                        "a restart. Send the item itself, as clients do when store is false."
                    )
                if (size := size + len(text)) > _STORED_CHARACTERS:
                    raise InvalidInputError("input refers to the same items too often. Send less.")
                body["input"][index] = json.loads(text)
        return body


class ResponseWriter:
    def __init__(self, items: ItemStore | None, encrypted_content: bool, **echoed: object) -> None:
        self._store, self._encrypted_content = items, encrypted_content
        self._output: list[Json] = []
        self._open: Json | None = None
        self._sequence_number = -1
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
            **echoed,
        }

    def start(self, usage: Usage) -> Iterator[ServerEvent]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def add(self, number: int, token: Token) -> Iterator[ServerEvent]:
        delta = token.delta
        if delta.reasoning:
            yield from self._add_text("reasoning", delta.reasoning)
        if delta.text:
            yield from self._add_text("message", delta.text)
        for call in delta.tool_calls:
            yield from self._add_call(call)

    def finish(self, number: int, done: Completion) -> Iterator[ServerEvent]:
        is_whole = done.finish_reason == "stop"
        status = "completed" if is_whole else "incomplete"
        if not self._output:
            yield from self._open_text("message")
        yield from self._close_text(status)
        usage = done.usage
        self._response |= {
            "status": status,
            "incomplete_details": None if is_whole else {"reason": "max_output_tokens"},
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        yield self._event(status, response=self._response)

    def fail(self, error: HTTPException) -> ServerEvent:
        cause = {"code": "server_error", "message": error.detail}
        return self._event("failed", response=self._response | {"status": "failed", "error": cause})

    def whole(self) -> Json:
        return self._response

    def _add_text(self, kind: str, text: str) -> Iterator[ServerEvent]:
        if self._open is None or self._open["type"] != kind:
            yield from self._close_text("completed")
            yield from self._open_text(kind)
        assert self._open is not None
        self._open["content"][0]["text"] += text
        yield self._part_event(f"{_PART_OF_ITEM[kind]}.delta", delta=text, logprobs=[])

    def _open_text(self, kind: str) -> Iterator[ServerEvent]:
        is_message = kind == "message"
        fields: Json = {"role": "assistant"} if is_message else {"summary": []}
        yield self._add_item("msg_" if is_message else "rs_", kind, content=[], **fields)
        self._open = self._output[-1]
        part = {"type": _PART_OF_ITEM[kind], "text": ""}
        self._open["content"].append(part | {"annotations": []} if is_message else part)
        yield self._part_event("content_part.added", part=self._open["content"][0])

    def _close_text(self, status: str) -> Iterator[ServerEvent]:
        if self._open is not None:
            (part,), self._open = self._open["content"], None
            yield self._part_event(f"{part['type']}.done", text=part["text"], logprobs=[])
            yield self._part_event("content_part.done", part=part)
            yield self._close_item(status)

    def _add_call(self, call: ToolCall) -> Iterator[ServerEvent]:
        yield from self._close_text("completed")
        arguments = written_call(call)["function"]["arguments"]
        yield self._add_item("fc_", "function_call", call_id=call.id, name=call.name, arguments="")
        self._output[-1]["arguments"] = arguments
        yield self._item_event("function_call_arguments.delta", delta=arguments)
        yield self._item_event("function_call_arguments.done", arguments=arguments, name=call.name)
        yield self._close_item("completed")

    def _add_item(self, prefix: str, kind: str, **fields: object) -> ServerEvent:
        self._output.append({"id": new_id(prefix), "type": kind, "status": "in_progress", **fields})
        return self._item_event("output_item.added", item=self._output[-1])

    def _close_item(self, status: str) -> ServerEvent:
        item = self._output[-1]
        item["status"] = status
        if self._store:
            self._store.add(item)
        if item["type"] == "reasoning" and self._encrypted_content:
            item["encrypted_content"] = PLAIN_REASONING + item["content"][0]["text"]
        return self._item_event("output_item.done", item=item)

    def _part_event(self, kind: str, **fields: object) -> ServerEvent:
        return self._item_event(kind, content_index=0, **fields)

    def _item_event(self, kind: str, **fields: object) -> ServerEvent:
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        return self._event(kind, **place, **fields)

    def _event(self, kind: str, **fields: object) -> ServerEvent:
        self._sequence_number += 1
        head = {"type": f"response.{kind}", "sequence_number": self._sequence_number}
        return ServerEvent(head | fields, f"response.{kind}")

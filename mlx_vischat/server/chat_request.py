"""From a chat request's body to what the runtime takes. Nothing here needs the model thread."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from mlx_vischat.decision.prompts import MOST_CHARACTERS_PER_TOKEN
from mlx_vischat.decision.request import Picture
from mlx_vischat.decision.wire_images import check_header, decode_base64_image
from mlx_vischat.errors import ContextOverflowError, InvalidInputError
from mlx_vischat.runtime.sampling import SamplingParams
from mlx_vischat.server.chat_schema import (
    ChatBody,
    ChatMessage,
    ObjectFormat,
    SchemaFormat,
    TextPart,
    checked_body,
)
from mlx_vischat.server.pictures import check_pictures
from mlx_vischat.server.service import Service
from mlx_vischat.server.settings import Settings
from mlx_vischat.text.grammar import refuse_schema_with_thinking


class Turn(NamedTuple):
    role: str
    content: list[str | Picture]


@dataclass(frozen=True)
class ChatRequest:
    turns: list[Turn]
    opening: str
    """The text of a last message from the assistant, which the reply goes on from."""
    params: SamplingParams
    thinking: bool
    top_logprobs: int | None
    cache_prompt: bool
    stream: bool
    include_usage: bool

    @property
    def pictures(self) -> list[Picture]:
        return [item for turn in self.turns for item in turn.content if isinstance(item, Picture)]


def parse_chat(given: object, service: Service) -> ChatRequest:
    body = checked_body(given)
    if body.top_logprobs and not body.logprobs:
        raise InvalidInputError("top_logprobs needs logprobs. Set logprobs to true.")
    turns = [_turn(f"messages[{index}]", message) for index, message in enumerate(body.messages)]
    _check_length(turns, service.pair.model.context_length)
    opening = _opening(turns) if turns[-1].role == "assistant" else None
    request = ChatRequest(
        turns=turns if opening is None else turns[:-1],
        opening=opening or "",
        params=_params(body, service.settings),
        thinking=_thinking(body, service),
        top_logprobs=body.top_logprobs if body.logprobs else None,
        cache_prompt=body.cache_prompt,
        stream=body.stream,
        include_usage=body.stream_options.include_usage,
    )
    refuse_schema_with_thinking(request.params.json_schema, request.thinking)
    check_pictures(request.pictures, service)
    return request


def _turn(name: str, message: ChatMessage) -> Turn:
    if message.content is None and message.role != "assistant":
        raise InvalidInputError(f"{name}.content is missing. Give text, or a list of parts.")
    if not isinstance(message.content, list):
        return Turn(message.role, [message.content or ""])
    content: list[str | Picture] = []
    for index, part in enumerate(message.content):
        if isinstance(part, TextPart):
            content.append(
                f"\n{part.text}" if content and isinstance(content[-1], str) else part.text
            )
            continue
        entry, image = f"{name}.content[{index}].image_url", part.image_url
        data = decode_base64_image(image if isinstance(image, str) else image.url, entry)
        check_header(data, entry)
        content.append(Picture(entry, data))
    return Turn(message.role, content)


def _check_length(turns: list[Turn], context_length: int) -> None:
    size = sum(len(item) for turn in turns for item in turn.content if isinstance(item, str))
    if size > context_length * MOST_CHARACTERS_PER_TOKEN:
        raise ContextOverflowError(
            f"messages has {size:,} characters, and the context holds {context_length:,} tokens. "
            "Shorten it."
        )


def _opening(turns: list[Turn]) -> str:
    texts = [item for item in turns[-1].content if isinstance(item, str)]
    if len(turns) == 1 or len(texts) < len(turns[-1].content):
        raise InvalidInputError(
            f"messages[{len(turns) - 1}] is the last message and the assistant's, so the reply "
            "goes on from it. Give it text only, after a message from the user."
        )
    return "".join(texts)


def _params(body: ChatBody, settings: Settings) -> SamplingParams:
    limits = {body.max_completion_tokens, body.max_tokens} - {None}
    if len(limits) > 1:
        raise InvalidInputError("max_tokens and max_completion_tokens differ. Give only one.")
    return SamplingParams(
        temperature=settings.temperature if body.temperature is None else body.temperature,
        top_k=body.top_k,
        top_p=body.top_p,
        min_p=body.min_p,
        repetition_penalty=body.repetition_penalty,
        seed=settings.seed if body.seed is None else body.seed,
        stop=body.stop,
        max_tokens=limits.pop() if limits else settings.max_tokens,
        json_schema=_json_schema(body),
    )


def _json_schema(body: ChatBody) -> dict[str, Any] | None:
    wanted = body.response_format
    if isinstance(wanted, SchemaFormat):
        return wanted.json_schema.json_schema
    if isinstance(wanted, ObjectFormat):
        return wanted.json_schema or {"type": "object"}
    return None


def _thinking(body: ChatBody, service: Service) -> bool:
    by_effort = None if body.reasoning_effort is None else body.reasoning_effort != "none"
    wishes = {by_effort, body.chat_template_kwargs.enable_thinking} - {None}
    if len(wishes) > 1:
        raise InvalidInputError("reasoning_effort and enable_thinking disagree. Give only one.")
    if True in wishes and service.pair.model.template.reasoning is None:
        option = "reasoning_effort" if by_effort else "chat_template_kwargs.enable_thinking"
        raise InvalidInputError(
            f"{option} asks for reasoning, which {service.model_name} does not do. Leave it out."
        )
    return True in wishes

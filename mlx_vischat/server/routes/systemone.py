"""POST /v1/systemone: typed questions about a state, in the format that llama.cpp's server has."""

from __future__ import annotations

import asyncio
import json
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from fastapi import APIRouter, HTTPException, Request, Response

from mlx_vischat.api.messages import MAX_PARTS, ImageUrlPart, inline_attachment
from mlx_vischat.decision.request import Context, DecisionRequest, refuse_repeats
from mlx_vischat.decision.schema import MAX_VALUES, Field
from mlx_vischat.engine.requests import Attachment
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.server.http.wire import Json, JsonReply, operation, read_body
from mlx_vischat.server.routes.decisions import decision_work, results_in_order
from mlx_vischat.server.service import CurrentService
from mlx_vischat.validation import Strict, validated

MAX_QUESTIONS, MAX_QUESTION_CHARACTERS = 128, 400_000
_EXAMPLE: Any = {
    "state": "I was charged twice this morning.",
    "questions": {"angry": {"type": "noul", "instructions": "Is the customer angry?"}},
}

Payload = str | dict[str, Any] | list[Any]


class ChoiceQuestion(Strict):
    type: Literal["choice"]
    instructions: Payload
    criteria: dict[str, Payload | None] = pydantic.Field(min_length=1, max_length=MAX_VALUES)

    def field(self, name: str) -> Field:
        labels = [f"{key}: {_text(why)}" if why else key for key, why in self.criteria.items()]
        return _choice_field(name, labels, self.instructions)

    def answer(self, shares: np.ndarray) -> Json:
        even = 1 / len(shares)
        return {
            "choice": list(self.criteria)[shares.argmax()],
            "probabilities": dict(zip(self.criteria, shares.tolist(), strict=True)),
            "confidence": max(0, (shares.max() - even) / (1 - even)) if even < 1 else 1.0,
        }


class ScoreQuestion(Strict):
    type: Literal["score"]
    instructions: Payload
    criteria: list[Payload] = pydantic.Field(min_length=2, max_length=10)

    def field(self, name: str) -> Field:
        return _choice_field(name, list(map(_text, self.criteria)), self.instructions)

    def answer(self, shares: np.ndarray) -> Json:
        """The confidence compares the spread around the likeliest level with an even one's."""
        levels = np.arange(len(shares))
        spread = shares @ abs(levels - shares.argmax()) / abs(levels - levels.mean()).mean()
        return {
            "score": shares @ levels,
            "legend": dict(enumerate(self.criteria)),
            "probabilities": dict(enumerate(shares.tolist())),
            "confidence": max(0.0, 1 - spread),
        }


class YesNoQuestion(Strict):
    type: Literal["noul"]
    instructions: Payload
    criteria: dict[Literal["true", "false"], Payload | None] = pydantic.Field({})

    def field(self, name: str) -> Field:
        words = {"true": "Yes", "false": "No"}
        lines = [f"{words[key]} means: {_text(why)}" for key, why in self.criteria.items() if why]
        question = "\n".join([*lines, _text(self.instructions)])
        return Field(name, "boolean", tuple(words), question, is_question=True)

    def answer(self, shares: np.ndarray) -> Json:
        return {"noul": shares[0]}


_Question = Annotated[
    ChoiceQuestion | ScoreQuestion | YesNoQuestion, pydantic.Field(discriminator="type")
]


class SystemOneBody(Strict):
    model_config = pydantic.ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    model: str | None = None
    state: Payload = pydantic.Field("", description="Text, or any JSON such as chat messages.")
    files: list[str] = pydantic.Field([], max_length=MAX_PARTS, description="Data URLs.")
    images: list[str] = pydantic.Field([], max_length=MAX_PARTS, description="The same as files.")
    questions: dict[str, _Question] = pydantic.Field(min_length=1, max_length=MAX_QUESTIONS)

    def request(self) -> DecisionRequest:
        media = [
            inline_attachment(url, f"{key}[{index}]")
            for key in ("files", "images")
            for index, url in enumerate(getattr(self, key))
        ]
        media += _take_pictures(self.state)
        content: list[str | Attachment] = [*media, *filter(None, [_text(self.state)])]
        if not content:
            raise InvalidInputError("state is missing or empty. Give it, or a picture in files.")
        fields = tuple(question.field(name) for name, question in self.questions.items())
        if (
            sum(len(t) for f in fields for t in (f.description, *f.labels))
            > MAX_QUESTION_CHARACTERS
        ):
            raise InvalidInputError(
                f"questions has more than {MAX_QUESTION_CHARACTERS:,} characters. Ask fewer."
            )
        return DecisionRequest(fields, (Context("state", tuple(content)),), mode="tree")


def _text(payload: Payload) -> str:
    return payload if isinstance(payload, str) else json.dumps(payload, ensure_ascii=False)


def _choice_field(name: str, labels: list[str], instructions: Payload) -> Field:
    if len(set(labels)) < len(labels) or not all(map(str.strip, labels)):
        raise InvalidInputError(
            f"questions.{name[:100]}.criteria has an empty entry, or two alike. Describe each one."
        )
    return Field(name, "enum", tuple(labels), _text(instructions), is_question=True)


def _take_pictures(state: Payload) -> list[Attachment]:
    """Take the `image_url` parts out of a state that is made of chat messages."""
    name, messages = (
        ("state.messages", state.get("messages")) if isinstance(state, dict) else ("state", state)
    )
    pictures = []
    for number, message in enumerate(messages if isinstance(messages, list) else ()):
        if isinstance(message, dict) and isinstance(parts := message.get("content"), list):
            message["content"] = []
            for index, part in enumerate(parts):
                if isinstance(part, dict) and part.get("type") == "image_url":
                    entry = f"{name}[{number}].content[{index}]"
                    pictures.append(validated(ImageUrlPart, part).content(entry))
                else:
                    message["content"].append(part)
    return pictures


class SystemOneReply(pydantic.BaseModel):
    model: str
    answers: dict[str, Json]
    usage: dict[Literal["input_tokens", "output_tokens"], int]


router = APIRouter(tags=["Decisions"])


@router.post("/v1/systemone", **operation(SystemOneBody, SystemOneReply))
async def answer_questions(request: Request, service: CurrentService) -> Response:
    """Answer each question about the state on its own, with probabilities."""
    body = await read_body(request, lambda given: validated(SystemOneBody, given), refuse_repeats)
    asked = await asyncio.to_thread(body.request)
    model = await service.acquire(request, body.model)
    if model.pair.media_embedder is None and not isinstance(asked.contexts[0].content[0], str):
        raise HTTPException(501, f"{model.name} has no mmproj, so it reads text only.")
    run, work = await asyncio.to_thread(decision_work, asked, model)
    subscription = model.start(request, work)
    (result,) = [result async for result in results_in_order(run, subscription)]
    answers = {}
    for name, question in body.questions.items():
        shares = np.array(list(result["fields"][name]["probabilities"].values()))
        answers[name] = {"type": question.type, **question.answer(shares)}
    rows = subscription.usages[0].prompt_tokens + result["usage"]["scored_rows"]
    usage = {"input_tokens": rows, "output_tokens": 0}
    return JsonReply({"model": model.name, "answers": answers, "usage": usage})

"""POST /v1/audio/transcriptions."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from itertools import islice
from typing import Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field
from starlette.datastructures import UploadFile

from mlx_vischat.api.transcription import SpokenPiece, Transcriber, audible_pieces, subtitle
from mlx_vischat.engine.events import Finished
from mlx_vischat.engine.params import SamplingParams
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.media.files import MediaFile
from mlx_vischat.media.sound import Audio, load_audio
from mlx_vischat.server.http.wire import (
    JsonReply,
    ServerEvent,
    error_body,
    event_stream,
    operation,
    with_warnings,
)
from mlx_vischat.server.service import CurrentService
from mlx_vischat.server.worker import ModelLease
from mlx_vischat.validation import Strict, validated


class TranscriptionForm(Strict):
    hints = frozenset({"chunking_strategy"})
    unsupported: ClassVar = {
        "timestamp_granularities[]": (["segment"], "Times are those of whole pieces: send segment")
    }

    file: bytes = Field(description="A recording or a clip. Its content tells its format.")
    model: str = ""
    language: str = Field("", max_length=100)
    prompt: str = Field("", description="Names and terms that occur.")
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = Field(0, ge=0, le=2)
    stream: bool = False


class Transcription(BaseModel):
    text: str


router = APIRouter(tags=["Sound"])


@router.post(
    "/v1/audio/transcriptions", **operation(TranscriptionForm, Transcription, "multipart/form-data")
)
async def transcribe(request: Request, service: CurrentService) -> Response:
    """Write down what is said in a recording, as OpenAI's route does. It takes a multipart form."""
    form = await _read_form(request)
    model = await service.acquire(request, form.model)
    embedder = model.pair.require_audio_embedder()
    transcriber = Transcriber(
        model.pair.model,
        embedder,
        form.language,
        form.prompt,
        SamplingParams(temperature=form.temperature),
    )
    file = MediaFile("file", form.file)
    sound = await asyncio.to_thread(load_audio, file)
    spoken = _spoken(request, model, transcriber, sound)
    if form.stream:
        reply = event_stream(
            request, _events(spoken), lambda error: ServerEvent(error_body(error, request.url.path))
        )
    else:
        reply = _whole([piece async for piece in spoken], form)
    return with_warnings(reply, [f"file: {warning}" for warning in file.warnings])


async def _read_form(request: Request) -> TranscriptionForm:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise InvalidInputError(
            "The body is no multipart form. Send one, as curl -F file=@a.mp3 does."
        )
    body, request.state.body = request.state.body, b""

    async def receive() -> dict[str, Any]:
        return {"type": "http.request", "body": body}

    async with Request(request.scope, receive).form(max_files=1) as form:
        fields = {
            name: await value.read() if isinstance(value, UploadFile) else value
            for name, value in form.multi_items()
        }
    return validated(TranscriptionForm, fields, strict=False)


async def _spoken(
    request: Request, model: ModelLease, transcriber: Transcriber, sound: Audio
) -> AsyncIterator[SpokenPiece]:
    """A few pieces are decoded at a time, so memory does not grow with the recording."""
    unread = audible_pieces(sound)
    while pieces := await asyncio.to_thread(lambda: list(islice(unread, model.settings.slots))):
        work = list(map(transcriber.request, pieces))
        events = model.start(request, work, cache_prompt=False)
        done = {n: event.completion async for n, event in events if isinstance(event, Finished)}
        work.clear()  # The subscription lasts as long as the request.
        for number, piece in enumerate(pieces):
            if (spoken := transcriber.result(piece, done[number])).text:
                yield spoken


async def _events(spoken: AsyncIterator[SpokenPiece]) -> AsyncIterator[ServerEvent]:
    deltas: list[str] = []
    async for piece in spoken:
        deltas.append(f" {piece.text}" if deltas else piece.text)
        yield ServerEvent({"type": "transcript.text.delta", "delta": deltas[-1]})
    yield ServerEvent({"type": "transcript.text.done", "text": "".join(deltas)})


def _whole(pieces: list[SpokenPiece], form: TranscriptionForm) -> Response:
    text = " ".join(piece.text for piece in pieces)
    match form.response_format:
        case "text":
            return PlainTextResponse(f"{text}\n")
        case "srt":
            return PlainTextResponse("".join(subtitle(*cue) for cue in enumerate(pieces, 1)))
        case "vtt":
            cues = "".join(subtitle(*cue, is_vtt=True) for cue in enumerate(pieces, 1))
            return PlainTextResponse(f"WEBVTT\n\n{cues}")
        case "verbose_json":
            segments = [
                {"id": number, "start": piece.start, "end": piece.end, "text": piece.text}
                for number, piece in enumerate(pieces)
            ]
            about = {"language": form.language, "duration": pieces[-1].end if pieces else 0}
            return JsonReply({"text": text, **about, "segments": segments})
    return JsonReply({"text": text})

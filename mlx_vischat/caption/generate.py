"""Captions for many pictures, clips and documents, which share the engine's steps."""

import json
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from mlx_vischat.api.pair import Pair
from mlx_vischat.api.transcription import QUESTION, audible_pieces
from mlx_vischat.caption.columns import TEXT, unique_tags
from mlx_vischat.caption.resume.rule import Caption
from mlx_vischat.caption.settings import RunSettings
from mlx_vischat.caption.wording import Subject, Wording, fill
from mlx_vischat.documents.document import Page
from mlx_vischat.documents.markdown import parse_plain
from mlx_vischat.documents.page_reading import PageReading
from mlx_vischat.documents.reading import each_page, open_pages, read_pages
from mlx_vischat.documents.recipes import Recipe, recipe_for
from mlx_vischat.engine.engine import Engine
from mlx_vischat.engine.events import Completion, Failed, Finished
from mlx_vischat.engine.requests import Attachment, GenerateRequest
from mlx_vischat.errors import ContextOverflowError, ImageError, MemoryLimitError, VischatError
from mlx_vischat.media.open import Media, open_media
from mlx_vischat.media.pages import Pages
from mlx_vischat.media.sound import Audio
from mlx_vischat.text.message import Message
from mlx_vischat.text.reply.tidy import before_loop, plain_text
from mlx_vischat.vision.embedder import cannot_hear

_MOST_NOTES = 5


class Answer(NamedTuple):
    """What the model said about a picture, a clip, a document or one piece of a recording."""

    text: str
    flag: str = ""  # "truncated" or "loop", if the model did not end by itself


@dataclass(frozen=True)
class Described:
    """A subject's caption, or else the error that it has none for."""

    subject: Subject
    caption: Caption | None = None
    error: str = ""
    note: str = ""


@dataclass
class _Progress:
    subject: Subject
    pieces: int
    answers: dict[int, Answer] = field(default_factory=dict)
    has_failed: bool = False


def describe(
    pair: Pair, settings: RunSettings, subjects: Iterable[Subject]
) -> Generator[Described, None, None]:
    """One result for each subject, in the order in which they finish."""
    engine = pair.model.create_engine(settings.batch_size, workers=settings.workers)
    if settings.wording.verbatim:
        subjects = yield from _transcribe_pages(pair, engine, settings, subjects)

    def pieces() -> Iterator[tuple[_Progress, int, Media | VischatError]]:
        for subject in subjects:
            source = subject.path if subject.source is None else subject.source
            try:
                items = _items(pair, source, settings)
            except VischatError as error:
                yield _Progress(subject, 1), 0, error
                continue
            progress = _Progress(subject, len(items))
            yield from ((progress, *piece) for piece in enumerate(items) if not progress.has_failed)

    def request(piece: tuple[_Progress, int, Media | VischatError]) -> GenerateRequest:
        if isinstance(piece[2], VischatError):
            raise ImageError(str(piece[2]))
        return _request(pair, settings, piece[0].subject, piece[2])

    for (progress, piece, _), event in engine.map(request, pieces(), ordered=False):
        if isinstance(event, Failed) and not progress.has_failed:
            progress.has_failed = True
            yield Described(progress.subject, error=_cause(progress.subject, event))
        elif isinstance(event, Finished):
            progress.answers[piece] = _answer(settings.wording, event.completion)
            if len(progress.answers) == progress.pieces:
                answers = [progress.answers[piece] for piece in range(progress.pieces)]
                yield finished(settings.wording, progress.subject, answers)


def _transcribe_pages(
    pair: Pair, engine: Engine, settings: RunSettings, subjects: Iterable[Subject]
) -> Generator[Described, None, list[Subject]]:
    """Read pictures and documents as `vischat read` does. Returns the other subjects."""
    wording, others = settings.wording, []
    params = replace(settings.params, max_tokens=settings.params.max_tokens or wording.max_tokens)

    def readings() -> Iterator[tuple[tuple[Subject, list[Page | None], int], PageReading]]:
        for subject in subjects:
            try:
                media = open_media(
                    subject.path if subject.source is None else subject.source, settings.media
                )
                document = open_pages(media)
            except VischatError:  # It is a clip or a recording, or its error is reported later.
                others.append(subject)
                continue
            recipe = recipe_for(pair)
            if wording.prompt or recipe == Recipe():
                recipe = Recipe(wording.prompt_for(subject), parse_plain)
            recipe = replace(
                recipe, system=fill(wording.system, subject), opening=wording.opening_for(subject)
            )
            pages: list[Page | None] = [None] * (
                len(document) if isinstance(document, Pages) else 1
            )
            for index, page in enumerate(each_page(document)):
                yield (subject, pages, index), PageReading(pair, recipe, page, params)

    for (subject, pages, index), page in read_pages(engine, readings()):
        pages[index] = replace(page, figures={})
        if all(pages):
            yield _transcription(wording, subject, list(filter(None, pages)))
    return others


def _transcription(wording: Wording, subject: Subject, pages: Sequence[Page]) -> Described:
    if failed := next(filter(None, (page.failure for page in pages)), ""):
        return Described(subject, error=_about(subject, failed.removeprefix(f"{subject.path}: ")))
    if not (text := "\n\n".join(filter(None, (page.text for page in pages)))):
        return Described(subject, error=_about(subject, "no text was read, so none was saved."))
    flags = [(page.number, flag) for page in pages for flag in page.flags]
    kind = flags[0][1].partition(":")[0] if flags else ""
    notes = [f"page {number}, {flag.rstrip('.')}" for number, flag in flags[:_MOST_NOTES]]
    return Described(
        subject, Caption({TEXT: wording.framed(text, subject)}, kind), note="; ".join(notes)
    )


def _before_loop(wording: Wording, text: str) -> str | None:
    return None if wording.json_schema else before_loop(text, verbatim=wording.verbatim)


def _answer(wording: Wording, completion: Completion) -> Answer:
    if (text := _before_loop(wording, completion.text)) is not None:
        return Answer(text, "loop")
    return Answer(completion.text, "" if completion.finish_reason == "stop" else "truncated")


def finished(wording: Wording, subject: Subject, answers: Sequence[Answer]) -> Described:
    """The caption that the answers make. A recording has an answer for each piece."""
    flag = next((answer.flag for answer in answers if answer.flag), "")
    if wording.json_schema is not None:
        return _in_columns(wording, subject, answers[0].text)
    texts = [wording.tidied(a.text, subject, unfinished=bool(a.flag)) for a in answers]
    if text := "\n\n".join(filter(None, texts)):
        return Described(subject, Caption({TEXT: wording.framed(text, subject)}, flag))
    way_out = "Raise --max-tokens" if flag else "Try another --prompt"
    cause = f"the model gave no caption, so none was saved. {way_out}."
    return Described(subject, error=_about(subject, cause))


def _in_columns(wording: Wording, subject: Subject, reply: str) -> Described:
    try:
        values = json.loads(reply)
    except ValueError:
        cause = "the JSON was cut off, so nothing was saved. Raise --max-tokens, or bound the "
        return Described(subject, error=_about(subject, cause + "schema's strings and lists."))
    texts = {TEXT: plain_text(json.dumps(values, ensure_ascii=False))}
    for column in wording.columns:
        text = plain_text(column.from_json(values.get(column.name))).strip()
        texts[column] = unique_tags(text) if column.kind == "list" else text
    texts[wording.main_column] = wording.framed(texts[wording.main_column], subject)
    return Described(subject, Caption(texts))


def _items(pair: Pair, source: Any, settings: RunSettings) -> list[Media]:
    """What to show the model, one item a request."""
    media = open_media(source, settings.media)
    if isinstance(media, Audio):
        if pair.audio_embedder is None:
            raise cannot_hear(media.name)
        if settings.wording.verbatim:
            if not (pieces := list(audible_pieces(media))):
                raise ImageError(f"{media.name}: it is silent, so there is nothing to transcribe.")
            return [*pieces]
    return [media]


def _request(pair: Pair, settings: RunSettings, subject: Subject, item: Any) -> GenerateRequest:
    wording, params = settings.wording, settings.params
    prompt = wording.prompt_for(subject)
    if isinstance(item, Audio) and not wording.prompt:  # The presets speak of an image.
        prompt = QUESTION if wording.verbatim else prompt.replace("this image", "this recording")
    messages = [Message("user", [Attachment(item), prompt])]
    if wording.system:
        messages.insert(0, Message("system", [fill(wording.system, subject)]))
    params = replace(
        params,
        max_tokens=params.max_tokens or wording.max_tokens,
        json_schema=wording.json_schema or params.json_schema,
        prediction=params.prediction or subject.caption,
    )
    return GenerateRequest(
        messages,
        params,
        pair.require_media_embedder(),
        opening=wording.opening_for(subject),
        one_off=True,
        should_cancel=lambda text: _before_loop(wording, text) is not None,
    )


def _cause(subject: Subject, failed: Failed) -> str:
    """What went wrong with this picture. An error that every picture would meet is raised."""
    if isinstance(error := failed.error, ImageError):
        return str(error)
    if isinstance(error, ContextOverflowError | MemoryLimitError):
        return _about(
            subject,
            f"{str(error).rstrip('.')}. A lower --max-image-tokens or fewer --pages may help.",
        )
    if failed.had_started and isinstance(error, VischatError):
        return _about(subject, str(error))
    raise error


def _about(subject: Subject, cause: str) -> str:
    return f"{subject.path}: {cause}" if subject.path.name else cause

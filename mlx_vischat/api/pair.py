"""A decoder with its mmproj: the one-line way in."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, overload

from pydantic import BaseModel

from mlx_vischat.api import structured
from mlx_vischat.api.chat import DEFAULT_MAX_TOKENS, Chat, create_chat, load_chat, reply_params
from mlx_vischat.api.locating import MAX_BOX_TOKENS, Detection, locate
from mlx_vischat.api.messages import read_conversation
from mlx_vischat.api.model import Model
from mlx_vischat.api.reply import Reply, Score, cut_off_message, warn_if_cut_off
from mlx_vischat.api.transcript import Transcript
from mlx_vischat.api.transcription import SpokenPiece, Transcriber
from mlx_vischat.audio.embedder import AudioEmbedder, Embedder, audio_half
from mlx_vischat.decision.request import DEFAULT_TREE_MAX, python_request
from mlx_vischat.decision.run import decide
from mlx_vischat.documents.document import Document
from mlx_vischat.documents.reading import read_document
from mlx_vischat.engine.engine import DEFAULT_SLOTS
from mlx_vischat.engine.events import Failed, Finished, LastEvent, Scored
from mlx_vischat.engine.params import SamplingParams, given_or_default
from mlx_vischat.engine.requests import Attachment, GenerateRequest, Query, QueryTree, ScoreRequest
from mlx_vischat.errors import InvalidInputError, ModelNotFoundError, require_type
from mlx_vischat.media.files import FileSource
from mlx_vischat.media.image.decode import ImageSource, load_image_rgb
from mlx_vischat.media.open import Media
from mlx_vischat.media.sound import Audio, load_audio
from mlx_vischat.prompt.layout import join_text
from mlx_vischat.text.message import Message
from mlx_vischat.vision.embedder import VisionEmbedder, cannot_hear
from mlx_vischat.vision.soft_tokens import Part, SoftTokens

DEFAULT_QUESTION = "Describe this image."

Typed = TypeVar("Typed", bound=BaseModel)
_Medium = ImageSource | Media | SoftTokens
_Media = _Medium | Sequence[_Medium] | None


class Pair:
    """A decoder (`.model`) and the mmproj that encodes pictures for it (`.embedder`).

    Get one from `load`. `embedder` is None for a decoder with no mmproj, which handles text alone.
    `audio_embedder` is None unless the mmproj has an audio tower.
    """

    def __init__(self, model: Model, embedder: Embedder | None = None) -> None:
        self.model, self.media_embedder = model, embedder
        """`media_embedder` encodes all that the mmproj takes, and is what a request carries."""
        self.embedder = embedder if isinstance(embedder, VisionEmbedder) else None
        self.audio_embedder = audio_half(embedder)
        if embedder is not None:
            model.memory.add(embedder.file, is_tower=True)

    def __repr__(self) -> str:
        family = self.media_embedder and self.media_embedder.family
        return f"Pair({self.model.name!r}, family={family!r}, kernels={self.model.kernels.name!r})"

    def require_embedder(self) -> VisionEmbedder:
        """Return the embedder, or raise ModelNotFoundError if there is none."""
        if not isinstance(embedder := self.require_media_embedder(), VisionEmbedder):
            raise ModelNotFoundError(
                f"{embedder.file.path} has only an audio tower. Use a model that sees."
            )
        return embedder

    def require_audio_embedder(self) -> AudioEmbedder:
        """Return the audio embedder, or raise InvalidInputError if the model can't hear."""
        if self.audio_embedder is None:
            raise cannot_hear(self.model.name)
        return self.audio_embedder

    def require_media_embedder(self) -> Embedder:
        """Return whichever embedder there is, or raise ModelNotFoundError."""
        if self.media_embedder is None:
            raise ModelNotFoundError(
                f"No mmproj was found for {self.model.file.path}, so it can't read pictures. "
                "Put the mmproj file beside it, or name it with --mmproj (mmproj= in Python)."
            )
        return self.media_embedder

    def create_chat(
        self,
        system: str = "",
        max_tokens: int | None = DEFAULT_MAX_TOKENS,
        *,
        thinking: bool = False,
    ) -> Chat:
        """Start a Chat. `max_tokens` limits each reply, and `thinking` lets the model reason."""
        return create_chat(self.model, self.media_embedder, system, max_tokens, thinking=thinking)

    def load_chat(self, path: str | os.PathLike[str]) -> Chat:
        """Return the Chat that `Chat.save` wrote, ready for its next turn.

        Raises PairMismatchError if another model saved it, and InvalidInputError if the file is
        damaged or from a newer release.
        """
        return load_chat(path, self.model, self.media_embedder)

    @overload
    def ask(
        self, images: _Media, question: str = ..., params: SamplingParams | None = ..., *,
        system: str = ..., max_tokens: int | None = ..., thinking: bool = ..., schema: None = ...,
    ) -> str: ...  # fmt: skip

    @overload
    def ask(
        self, images: _Media, question: str = ..., params: SamplingParams | None = ..., *,
        system: str = ..., max_tokens: int | None = ..., thinking: bool = ..., schema: type[Typed],
    ) -> Typed: ...  # fmt: skip

    @overload
    def ask(
        self, images: _Media, question: str = ..., params: SamplingParams | None = ..., *,
        system: str = ..., max_tokens: int | None = ..., thinking: bool = ...,
        schema: Mapping[str, Any],
    ) -> Any: ...  # fmt: skip

    def ask(
        self,
        images: _Media,
        question: str = DEFAULT_QUESTION,
        params: SamplingParams | None = None,
        *,
        system: str = "",
        max_tokens: int | None = DEFAULT_MAX_TOKENS,
        thinking: bool = False,
        schema: structured.Schema | None = None,
    ) -> Any:
        """Answer one question about a picture, a clip, a document, a list of them, or None.

        Returns the answer's text, and warns if a limit has cut it off. With `schema`, a Pydantic
        class gives an instance and a JSON Schema dict gives plain values; JSON that is cut off
        raises IncompleteReplyError. Raises ImageError for a file that can't be read, and
        ContextOverflowError if it can't fit.
        """
        params = reply_params(self.model, params, max_tokens, thinking)
        if schema is not None:
            if params.json_schema is not None:
                raise InvalidInputError("Both schema and params.json_schema are given. Keep one.")
            params = replace(params, json_schema=structured.json_schema_of(schema))
        reply = self.stream(
            images, question, params, system=system, thinking=thinking, max_tokens=max_tokens
        )
        for _ in reply:
            pass
        if schema is not None:
            return structured.parsed(reply, schema)
        if params.json_schema is None:
            warn_if_cut_off(reply)
        elif structured.is_cut_off(reply):
            warnings.warn(cut_off_message(reply, "The JSON"), stacklevel=2)
        return reply.text

    def stream(
        self,
        images: _Media,
        question: str = DEFAULT_QUESTION,
        params: SamplingParams | None = None,
        *,
        system: str = "",
        max_tokens: int | None = DEFAULT_MAX_TOKENS,
        thinking: bool = False,
    ) -> Reply:
        """As `ask`, but return the Reply, which is generated as it is read."""
        params = reply_params(self.model, params, max_tokens, thinking)
        request = self._question(images, question, params, system, thinking)
        return Reply.start(self.model.create_engine(), request)

    def ask_many(
        self,
        pictures: Iterable[_Media],
        question: str = DEFAULT_QUESTION,
        params: SamplingParams | None = None,
        *,
        system: str = "",
        max_tokens: int | None = DEFAULT_MAX_TOKENS,
        thinking: bool = False,
        batch_size: int = DEFAULT_SLOTS,
    ) -> Iterator[Reply]:
        """Ask the question about each of `pictures`, `batch_size` at a time.

        Yields a finished Reply for each, in their order, and reads `pictures` only as it needs
        them. An entry that fails raises its error in its place, after which `next` goes on.
        """
        if isinstance(pictures, str | bytes) or not isinstance(pictures, Iterable):
            raise InvalidInputError(
                f"pictures is a {type(pictures).__name__}. Give a list, or use ask for one."
            )
        params = reply_params(self.model, params, max_tokens, thinking)
        engine = self.model.create_engine(batch_size)

        def request(entry: _Media) -> GenerateRequest:
            return replace(self._question(entry, question, params, system, thinking), one_off=True)

        # Unlike a generator, a map goes on after one of its items has raised.
        return map(
            partial(_finished_reply, params), (event for _, event in engine.map(request, pictures))
        )

    def transcribe(
        self,
        sound: Audio | FileSource,
        language: str = "",
        system: str = "",
        params: SamplingParams | None = None,
    ) -> Iterator[SpokenPiece]:
        """Yield what is said in a recording or a clip of any length, up to 30 seconds at a time.

        Each piece has `.start`, `.end` and `.text`. `system` may spell names that occur. Raises
        InvalidInputError if the model can't hear, and ImageError for a file that can't be read.
        """
        transcriber = Transcriber(
            self.model, self.require_audio_embedder(), language, system, given_or_default(params)
        )
        return transcriber.run(sound if isinstance(sound, Audio) else load_audio(sound))

    def complete(
        self,
        messages: Sequence[Mapping[str, Any]],
        params: SamplingParams | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        thinking: bool = False,
    ) -> Reply:
        """Reply to a conversation, written as for OpenAI's chat API.

        A content part may also be {"type": "image", "image": SOURCE} or {"type": "video", "video":
        SOURCE}. Returns a finished Reply, with any calls in `.tool_calls`; append its `.message`
        to go on. Without `params.max_tokens`, it has up to 512 tokens. Raises InvalidInputError
        for an entry that is malformed, and otherwise as `ask` does.
        """
        given = read_conversation(messages, tools, tool_choice)
        params = reply_params(self.model, params, DEFAULT_MAX_TOKENS, thinking)
        request = given.request(params, self.media_embedder, thinking)
        reply = Reply.start(self.model.create_engine(), request)
        reply.read()
        return reply

    def score(self, images: _Media, question: str, answer: str, *, system: str = "") -> Score:
        """How likely the model is to begin its answer so. The rest is as in `ask`."""
        require_type("answer", answer, str)
        prompter, engine = self.model.prompter, self.model.create_engine(1)
        messages = self._question(images, question, SamplingParams(), system, False).messages
        last, tokens = prompter.answer_tokens(answer)
        engine.resources.require_room(len(tokens), "The answer")
        fed, step = (last, *tokens), self.model.kernels.prefill_rows

        def request(start: int) -> ScoreRequest:
            """For as many tokens as fit in one pass. Those before them join the prompt."""

            def render(encoded: Sequence[Message]) -> list[Part]:
                *parts, tail = prompter.render(encoded)
                assert isinstance(tail, list)
                return join_text([*parts, [*tail[:-1], *fed[:start]]])

            rows = range(start, len(tokens))[:step]
            tree = QueryTree(Query(fed[start : row + 1], (tokens[row],)) for row in rows)
            return ScoreRequest(messages, render, tree, self.media_embedder, over_vocabulary=True)

        logprobs = []
        for _, event in engine.map(request, range(0, len(tokens), step)):
            if isinstance(event, Failed):
                raise event.error
            assert isinstance(event, Scored)
            logprobs += [score.item() for score in event.scores.values()]
        return Score(tokens, logprobs)

    def read(
        self,
        source: _Medium,
        pages: str | int | Iterable[int] | None = None,
        params: SamplingParams | None = None,
        *,
        batch_size: int = DEFAULT_SLOTS,
    ) -> Document:
        """Read a PDF, a scan or a photograph of a page into headings, lists, tables and figures.

        `pages` is as for `load_pages`. Returns a Document with `.markdown` and `.pages`, each of
        which has `.markdown` and the `.flags` that say what to check. Raises ImageError for a file
        that can't be read.
        """
        return read_document(self, source, pages, params, batch_size)

    def locate(
        self, image: ImageSource, what: str, params: SamplingParams | None = None
    ) -> list[Detection]:
        """Find `what` in a picture. Each result has a `.label` and a `.box`.

        A box is (left, top, right, bottom) in the pixels of the upright original. Raises
        UnsupportedModelError for a family with no known format for boxes, IncompleteReplyError if
        the list is cut off, and otherwise as `ask` does.
        """
        params = reply_params(self.model, params, MAX_BOX_TOKENS, thinking=False)
        return locate(self.model, self.require_embedder(), load_image_rgb(image), what, params)

    def decide(
        self,
        schema: structured.Schema,
        context: str | Sequence[Mapping[str, Any]] = "",
        images: _Media = None,
        instructions: str = "",
        *,
        mode: str = "auto",
    ) -> dict[str, Any]:
        """Answer a finite schema about one text, picture, clip or document, or a list of media.

        Returns one entry of `decide_batch`'s results: `decision` holds each field's value, and
        `fields` its probabilities. The other arguments and the errors are as there.
        """
        reply = self.decide_batch(schema, [context], [images], instructions, mode=mode)
        result: dict[str, Any] = reply["results"][0]
        return result

    def decide_batch(
        self,
        schema: structured.Schema,
        contexts: Sequence[str | Sequence[Mapping[str, Any]]],
        images: Sequence[_Media] | None = None,
        instructions: str = "",
        *,
        mode: str = "auto",
        tree_max: int = DEFAULT_TREE_MAX,
        cache_prompt: bool = True,
    ) -> dict[str, Any]:
        """Answer a finite schema about each context, with probabilities and without generating.

        `schema` is a Pydantic class, a JSON Schema or `{name: spec}`. `images` has an entry for
        each context: a picture, a clip, a document or SoftTokens, a list of them, or None.
        `instructions` come before each context. `mode` "tree" scores every value, "greedy" follows
        the likeliest tokens, and "auto" is greedy above `tree_max` values. `cache_prompt`
        reuses rows from earlier calls.

        Returns the reply of `POST /decision`: `results` in order, `usage` and `timings`. Raises
        InvalidInputError, ImageError or ContextOverflowError, which name the entry at fault.
        """
        request = python_request(
            schema=structured.json_schema_of(schema),
            contexts=contexts,
            images=images,
            instructions=instructions,
            mode=mode,
            tree_max=tree_max,
            cache_prompt=cache_prompt,
        )
        return decide(self.model, self.media_embedder, request)

    def _question(
        self, media: _Media, question: str, params: SamplingParams, system: str, thinking: bool
    ) -> GenerateRequest:
        sources = [] if media is None else media if isinstance(media, list | tuple) else [media]
        if not all(isinstance(source, SoftTokens) for source in sources):
            self.require_media_embedder()
        transcript = Transcript.begin(system)
        transcript.add_text(question)
        *earlier, asked = transcript.asked()
        turn = Message("user", [*map(Attachment, sources), *asked.content])
        return GenerateRequest([*earlier, turn], params, self.media_embedder, thinking)


def _finished_reply(params: SamplingParams, event: LastEvent) -> Reply:
    if isinstance(event, Failed):
        raise event.error
    assert isinstance(event, Finished)
    reply = Reply(event.completion, params)
    reply.read()  # for its warning
    return reply

"""From messages to prompt parts to a laid-out prompt, by one decoder's conventions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, pairwise, takewhile
from typing import Any

import numpy as np

from mlx_vischat.decoder.config import read_config
from mlx_vischat.errors import InvalidInputError, TemplateError
from mlx_vischat.kernels.mlx.attention import SpanAttention
from mlx_vischat.prompt import sound
from mlx_vischat.prompt.layout import Prompt, Run, check_width, join_text, lay_out
from mlx_vischat.text.constraints.tools import ToolUse
from mlx_vischat.text.message import Fragment, Markup, MediaSlot, Message, Plain
from mlx_vischat.text.template.chat_template import ChatTemplate
from mlx_vischat.text.tokenizer.tokenizer import Tokenizer
from mlx_vischat.vision.families import Family, families_of_decoder
from mlx_vischat.vision.markers import media_pieces
from mlx_vischat.vision.soft_tokens import NO_GRID, Part, SoftTokens
from mlx_vischat.weights.gguf_file import GGUFFile

MEDIA_MARKER = "<__media__>"


class _SampledTokens(tuple[int, ...]):
    """An earlier reply as the tokens that were sampled. It crosses a template in a media slot.

    Its text might tokenise differently, and the cached rows would then be of no use.
    """


class Prompter:
    def __init__(self, file: GGUFFile, chat_template: str | None = None) -> None:
        self.config = read_config(file)
        self.tokenizer = Tokenizer(file.metadata, str(file.path))
        self.template = ChatTemplate(
            file.metadata, self.tokenizer, str(file.path), override=chat_template
        )
        self._reply_gaps: dict[bool, str | None] = {}
        self._families = families_of_decoder(self.config.name)

    def render(
        self,
        messages: Sequence[Message],
        *,
        thinking: bool = False,
        opening: str = "",
        generation_prompt: bool = True,
        tools: ToolUse | None = None,
        preserve_thinking: bool | None = None,
    ) -> list[Part]:
        """The whole conversation. `opening` is the start of the reply, for the model to go on."""
        gap = self._reply_gap(thinking) if any(message.tokens for message in messages) else None
        if gap is not None:
            messages = [
                replace(one, content=[_SampledTokens(one.tokens)]) if one.tokens else one
                for one in messages
            ]
        fragments = self.template.render(
            messages,
            generation_prompt=generation_prompt,
            thinking=thinking,
            tools=tools,
            preserve_thinking=preserve_thinking,
        )
        for index, (before, slot) in enumerate(pairwise(fragments)):
            is_reply = isinstance(slot, MediaSlot) and isinstance(slot.media, _SampledTokens)
            if gap and is_reply and isinstance(before, Markup):
                fragments[index] = Markup(before.text.removesuffix(gap))
        return self.parts(_opened(fragments, opening), starts_prompt=True)

    def _reply_gap(self, thinking: bool) -> str | None:
        """The space that the template puts before an earlier reply, which a model writes itself.

        None if the template rewrites a reply's header, so that the reply is fed again anyway.
        """
        if thinking not in self._reply_gaps:
            question = Message("user", ["?"])
            later = [question, Message("assistant", [_SampledTokens()]), question]
            try:
                asked, answered = (
                    _leading_text(self.template.render(messages, thinking=thinking))
                    for messages in ([question], later)
                )
            except TemplateError:
                return None
            gap = answered.removeprefix(asked)
            self._reply_gaps[thinking] = None if gap.strip() else gap
        return self._reply_gaps[thinking]

    def render_continuation(
        self, messages: Sequence[Message], after: int, *, thinking: bool = False, opening: str = ""
    ) -> list[Part]:
        """Only what follows the text of the reply `messages[after]`."""
        fragments = self.template.render_continuation(messages, thinking=thinking, after=after)
        return self.parts(_opened(fragments, opening), starts_prompt=False)

    def answer_tokens(self, answer: str) -> tuple[int, list[int]]:
        """The last token of every prompt, and the tokens in which the model would then answer."""
        prompt, answered = (
            list(self.render([Message("user", ["?"])], opening=text)[-1])  # type: ignore[arg-type]
            for text in ("", answer)
        )
        if answered[: len(prompt)] != prompt:  # The answer's start merged with the prompt's end.
            answered = prompt + self.tokenizer.encode_fragments([Plain(answer)])
        return prompt[-1], answered[len(prompt) :]

    def parts(self, fragments: Sequence[Fragment], *, starts_prompt: bool) -> list[Part]:
        pieces: list[Markup | Plain | Part] = []
        for fragment in fragments:
            if not isinstance(fragment, MediaSlot):
                pieces.append(fragment)
            elif isinstance(fragment.media, _SampledTokens):
                pieces.append(list(fragment.media))
            else:
                pieces += self._pieces(self.checked_image(fragment.media))
        parts = self._tokenised(pieces)
        bos = self.tokenizer.bos_id
        written = parts and isinstance(parts[0], list) and parts[0][0] == bos
        if starts_prompt and self.tokenizer.adds_bos and bos is not None and not written:
            return join_text([[bos], *parts])
        return parts

    def _pieces(self, media: SoftTokens) -> sound.Pieces:
        if media.seconds is not None:
            return sound.sound_pieces(media)
        markers = self.family(media.family).markers
        return sound.with_track(media_pieces(markers, self.tokenizer, media), media)

    def _tokenised(self, pieces: Sequence[Markup | Plain | Part]) -> list[Part]:
        parts: list[Part] = []
        for is_text, group in groupby(pieces, lambda piece: isinstance(piece, Markup | Plain)):
            run: list[Any] = list(group)
            parts += [self.tokenizer.encode_fragments(run)] if is_text else run
        return join_text(parts)

    def prompt(self, parts: Sequence[Part], bidirectional: bool | None = None) -> Prompt:
        """Lay the parts out, with the text between a picture's tiles or a clip's frames."""
        runs: list[Run] = []
        clips_with_sound = []
        for given in parts:
            if not isinstance(given, SoftTokens):
                runs.append(Run(self.checked_tokens(given)))
                continue
            attention = self.span_attention(bidirectional, given.family)
            markers = self.family(given.family).markers
            if self.checked_image(given).is_stamped:
                inner = self._tokenised(self._pieces(given))
            else:
                inner = markers.inner(self.tokenizer, given)
            for part in inner:
                if not isinstance(part, SoftTokens):
                    runs.append(Run(np.array(part)))
                elif part.seconds is None and part.sound is None:
                    runs.append(Run.of_image(part, attention))
                else:
                    clips_with_sound += [(len(runs), part)] * (part.sound is not None)
                    runs.append(sound.sound_run(part))
        sound.share_marker_positions(runs, clips_with_sound)
        return lay_out(runs)

    def span_attention(self, bidirectional: bool | None, family_name: str = "") -> SpanAttention:
        if bidirectional is not None:
            if not isinstance(bidirectional, int | np.bool_):
                raise InvalidInputError(
                    f"bidirectional is {bidirectional!r}. Give True, False or None. "
                    "A grid goes to eval_embd_span_mrope."
                )
            return SpanAttention.ALL_LAYERS if bidirectional else SpanAttention.CAUSAL
        return self.family(family_name).span_attention(self.config.width)

    def family(self, name: str = "") -> Family:
        """Rows that name no family count as the first whose markers are in the vocabulary."""
        return max(
            self._families, key=lambda one: (one.name == name, one.markers.are_in(self.tokenizer))
        )

    def checked_tokens(self, tokens: Any) -> np.ndarray:
        try:
            ids = np.array(tokens)
        except ValueError:
            ids = np.array(None)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise InvalidInputError(
                f"Tokens must be a list of whole numbers, not {str(tokens)[:60]!r}. "
                "Use model.tokenizer.encode for text."
            )
        outside = ids[(ids < 0) | (ids >= len(self.tokenizer))]
        if outside.size:
            raise InvalidInputError(
                f"Token {outside[0]} is outside the vocabulary. "
                f"Use ids from 0 to {len(self.tokenizer) - 1}."
            )
        return ids.astype(np.int64)

    def checked_image(self, image: SoftTokens) -> SoftTokens:
        if not isinstance(image, SoftTokens):
            raise InvalidInputError(
                f"An image must be a SoftTokens, not a {type(image).__name__}. "
                "Use embedder.encode_image first."
            )
        if image.sound is not None:
            sound.check_sound(image.sound, self.config)
        if image.seconds is not None:
            sound.check_sound(image, self.config)
            return image
        check_width(image.rows.shape[1], self.config, allow_narrow=True)
        self.check_grid(image.grid)
        if image.family and all(family.name != image.family for family in self._families):
            raise InvalidInputError(
                f"The soft tokens come from a {image.family} mmproj, which does not feed a "
                f"{self.config.name} decoder. Encode the picture with this decoder's mmproj."
            )
        return image

    def check_grid(self, grid: tuple[int, int]) -> None:
        if grid != NO_GRID and not self.config.architecture.mrope:
            raise InvalidInputError(
                f"grid is {grid}, but a {self.config.name} decoder has no M-RoPE. Pass (0, 0)."
            )

    def check_whole_picture(self, image: SoftTokens) -> None:
        """A chat refuses rows that lack their grid, tiles or deepstack slices."""
        if image.seconds is not None:
            return sound.check_sound(image, self.config)
        check_width(image.rows.shape[1], self.config, allow_narrow=False)
        self.checked_image(image)
        if (
            self.family(image.family).is_tiled
            and image.tile_grid is None
            and image.timeline is None
        ):
            raise InvalidInputError(
                "This model's pictures are tiled, with text between the tiles, and bare rows "
                "don't say where. Pass the whole SoftTokens."
            )
        if self.config.architecture.mrope and image.grid == NO_GRID:
            raise InvalidInputError(
                "This model places image rows on a grid, and none was given. Pass soft.grid too."
            )


def _leading_text(fragments: Sequence[Any]) -> str:
    texts = takewhile(lambda fragment: not isinstance(fragment, MediaSlot), fragments)
    return "".join(fragment.text for fragment in texts)


def _opened(fragments: list[Fragment], opening: str) -> list[Fragment]:
    if not opening:
        return fragments
    # A header such as "Assistant:" leaves the space before the reply for the model to write.
    last = fragments[-1] if fragments else None
    needs_space = last is not None and not isinstance(last, MediaSlot) and last.text.endswith(":")
    return [*fragments, Plain(" " + opening.lstrip() if needs_space else opening)]

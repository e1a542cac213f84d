"""How a sound, or a clip with its track, stands in a prompt."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlx_vischat.audio.families import AUDIO_FAMILIES, AudioFamily
from mlx_vischat.decoder.config import DecoderConfig
from mlx_vischat.decoder.model import join_rows
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.prompt.layout import NOT_TEXT, Run, check_width
from mlx_vischat.text.message import Markup
from mlx_vischat.vision.soft_tokens import Part, SoftTokens

# A small model follows this, where it ignores a bare statement that there is no sound.
NO_SOUND = (
    "\nThe video's audio is not provided. If asked about speech or sound, answer: "
    "I cannot hear the video.\n\n"
)

Pieces = list[Markup | Part]


def check_sound(sound: SoftTokens, config: DecoderConfig) -> None:
    """A sound's rows have no deepstack slices."""
    check_width(sound.rows.shape[1], config, allow_narrow=True)
    family = AUDIO_FAMILIES.get(sound.family)
    if family is None or config.name not in family.architectures:
        raise InvalidInputError(
            f"The soft tokens come from a {sound.family or 'unknown'} audio tower, which does not "
            f"feed a {config.name} decoder. Encode the sound with this decoder's mmproj."
        )


def sound_pieces(sound: SoftTokens) -> Pieces:
    before, after = AUDIO_FAMILIES[sound.family].markers
    return [Markup(before), sound, Markup(after)]


def with_track(pieces: Pieces, clip: SoftTokens) -> Pieces:
    """A picture's or a clip's pieces, with the clip's sound, or with the note that it is missing.

    The sound follows frames that have time stamps. Otherwise it shares their span.
    """
    if clip.sound is None:
        return [*pieces, Markup(NO_SOUND)] if clip.is_muted else pieces
    before, sound, after = sound_pieces(clip.sound)
    if clip.is_stamped:
        return [*pieces, before, sound, after]
    return [pieces[0], before, *pieces[1:-1], after, pieces[-1]]


def sound_run(soft: SoftTokens) -> Run:
    """A sound's rows in time order. In a clip, frames and sound take turns, frames first."""
    tokens = np.full(len(soft), NOT_TEXT)
    if soft.sound is None:
        return Run(tokens, soft.rows, is_sound=np.ones(len(soft), bool))
    positions = np.hstack([soft.positions, soft.sound.positions])
    order = np.argsort(positions[0] // _family(soft).turn_rows, kind="stable")
    values = join_rows([soft.rows, soft.sound.rows])[mx.array(order)]
    return Run(tokens, values, positions=positions[:, order], is_sound=order >= len(soft.rows))


def share_marker_positions(runs: list[Run], clips: Sequence[tuple[int, SoftTokens]]) -> None:
    """Give the two markers on each side of these runs one position, if the model expects that."""
    for index, clip in clips:
        if not _family(clip).shares_marker_positions:
            continue
        for place, rows in ((index - 1, slice(-1, None)), (index + 1, slice(1, None))):
            if 0 <= place < len(runs) and runs[place].values is None and len(runs[place]) > 1:
                positions = runs[place].offsets().copy()
                positions[:, rows] -= 1
                runs[place] = replace(runs[place], positions=positions)


def _family(clip: SoftTokens) -> AudioFamily:
    assert clip.sound is not None
    return AUDIO_FAMILIES[clip.sound.family]

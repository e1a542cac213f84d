"""The rule for existing captions. It reads and writes no file.

Text that this tool did not write is a person's, and only an overwrite that began after it
replaces it. An edit is carried to the outputs that hold this tool's copy of the edited text.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from mlx_vischat.atomic import digest
from mlx_vischat.caption.columns import (
    Column,
    looks_like_tags,
    split_tags,
    unique_tags,
    without_tags,
)
from mlx_vischat.caption.resume.cells import CHANGED, Cell
from mlx_vischat.caption.resume.journal import ADDITION, DONE
from mlx_vischat.caption.resume.journal_v1 import V1Entry
from mlx_vischat.caption.settings import RunSettings
from mlx_vischat.caption.wording import Subject, fill

_RESTARTED = " restarted"
_UNKNOWN_FLAG = (
    "it is flagged, but no journal tells whether it was edited since. "
    "Add --existing overwrite to do it again"
)


@dataclass(frozen=True)
class Caption:
    """The model's finished text for each column."""

    texts: Mapping[Column, str]
    flag: str = ""


@dataclass
class Outcome:
    waiting: list[Cell] = field(default_factory=list)
    """The cells that need a caption from the model."""
    took_caption: bool = False
    notes: list[str] = field(default_factory=list)


def begin(
    cells: Sequence[Cell], settings: RunSettings, seen: Sequence[str], old: V1Entry | None
) -> None:
    """Mark the texts that the job may replace. `seen` has their digests from the run's start."""
    if settings.mode in ("skip", "no model"):
        return
    job = settings.job
    # A row that is flagged in a table, but not in the journal, may have been corrected since.
    unknown = {cell.text for cell in cells if cell.flag and not cell.entry.reply}
    overwrites = settings.outputs.existing == "overwrite"
    for cell, text in zip(cells, seen, strict=True):
        if settings.mode == "redo":
            is_due = (cell.flag and cell.entry.reply) or (overwrites and cell.text in unknown)
            cell.mark(job, text if is_due else None)
            continue
        if settings.restart and job + _RESTARTED not in cell.entry.jobs:
            cell.mark(job + _RESTARTED, DONE)
            cell.mark(job, None)
        if settings.mode == "overwrite" and cell.picture_has_changed and cell.is_own:
            cell.mark(job, None)
        if job in cell.entry.jobs:
            continue
        if old and old.has_landed(cell.store, cell.text):
            cell.mark(job, DONE)
            if old.text in cell.text:
                reply = replace(cell.entry, reply=old.text, flag=old.flag, reply_job=job)
                cell.entry = replace(reply, text=digest(cell.text), own=cell.text == old.text)
        elif settings.mode == "overwrite":
            began_with = old.before.get(cell.store.label) if old else None
            cell.mark(job, began_with or text)


def remaining_jobs(
    jobs: Mapping[str, str], settings: RunSettings, has_failures: bool
) -> dict[str, str]:
    """The jobs that an entry keeps when a run has reached its end.

    An addition is kept for good. An overwrite with failures is kept, as it has work left.
    """
    over = {settings.job + _RESTARTED}
    if settings.mode == "redo" or (settings.mode == "overwrite" and not has_failures):
        over.add(settings.job)
    return {job: state for job, state in jobs.items() if job not in over}


def apply(cells: Sequence[Cell], settings: RunSettings, caption: Caption | None) -> Outcome:
    """Change one picture's cells to what they should hold, as far as `caption` allows."""
    outcome, columns = Outcome(), defaultdict(list)
    for cell in cells:
        columns[cell.column].append(cell)
    for column, group in columns.items():
        keywords = [cell for cell in group if cell.store.merges(column)]
        # XMP keywords such as "to print" are no caption, so they are copied only once the model
        # has added its own.
        copies = [cell for cell in group if cell not in keywords]
        if keywords and keywords[0].entry.reply and not any(cell.text for cell in copies):
            _copy(keywords[0], copies if keywords[0].text else [])
        _carry_edits(copies, settings)
        for cell in [cell for cell in copies or keywords if _is_due(cell, copies, settings)]:
            _do_job(cell, group, settings, caption, outcome)
        _carry_edits(copies, settings)
        if settings.mode == "no model" and column == settings.wording.main_column:
            _add_affixes(copies or keywords, settings)
        if copies and keywords and not outcome.waiting:
            _merge_keywords(keywords[0], copies, settings)
        if len({_canonical(cell) for cell in copies if cell.text}) > 1:
            outcome.notes.append(_disagreement(copies))
    for cell in cells:  # A table shows the flag too.
        if cell.flag == CHANGED and cell.store.lacks_flag(cell.picture, cell.column):
            cell.is_written = True
    unknown = (cell for cell in cells if cell.text and cell.flag and not cell.entry.reply)
    if settings.mode == "redo" and any(unknown):
        outcome.notes.append(_UNKNOWN_FLAG)
    return outcome


def _carry_edits(cells: Sequence[Cell], settings: RunSettings) -> None:
    """Copy a person's edit to the outputs that still hold the generated text. Fill empty ones."""
    edited = [cell for cell in cells if cell.text and cell.is_edited]
    if len({cell.text for cell in edited}) == 1:
        source = edited[0]
        was = {cell.entry.text for cell in edited}
        _copy(source, [c for c in cells if c.text and c.is_own and c.entry.text in was])
    sources = [cell for cell in cells if cell.text and _is_same_kind(cell, settings)]
    if sources:
        _copy(min(sources, key=lambda cell: cell.is_own), [c for c in cells if not c.text])


def _copy(source: Cell, targets: Sequence[Cell]) -> None:
    if not targets:
        return
    if source.is_edited:
        source.entry = replace(source.entry, text=digest(source.text), own=False, flag=source.flag)
    for target in targets:
        target.write(source.text, source.entry, own=True)


def _is_same_kind(cell: Cell, settings: RunSettings) -> bool:
    """Whether the text is of the kind that the run asks for, and so may be copied."""
    wanted, made = _kind(settings), cell.entry.preset
    if wanted == made or wanted == "short" or cell.column.name:
        return True
    if wanted == "tags":
        return not made and looks_like_tags(cell.text)
    return not made and wanted != "transcription"


def _kind(settings: RunSettings) -> str:
    """The kind of text that the run asks for: its preset, or a digest of its own prompt."""
    preset, prompt = settings.wording.preset, settings.wording.prompt
    return digest(prompt) if prompt and preset == "short" else preset


def _is_due(cell: Cell, copies: Sequence[Cell], settings: RunSettings) -> bool:
    if settings.mode == "no model":
        return False
    if settings.mode == "skip":
        if not copies:
            return not cell.text or not cell.entry.reply
        # A schema's column may rightly be empty.
        return not cell.text and (cell.is_edited or not cell.column.name)
    state = cell.entry.jobs.get(settings.job)
    if settings.mode == "redo":
        return state == digest(cell.text)
    if not cell.text and cell.is_edited:
        return True
    return state == digest(cell.text) if settings.mode == "overwrite" else state != DONE


def _do_job(
    cell: Cell, group: Sequence[Cell], settings: RunSettings, new: Caption | None, outcome: Outcome
) -> None:
    job = settings.job
    # A reply that has reached one output serves the others too.
    entries = (other.entry for other in group if job and other.entry.jobs.get(job) == DONE)
    if known := next((entry for entry in entries if entry.reply_job == job), None):
        reply, flag = known.reply, known.flag
    elif new:
        reply, flag = new.texts[cell.column], new.flag
    else:
        outcome.waiting.append(cell)
        return
    if settings.adds and not settings.restart and _contains(cell.text, reply, settings):
        return cell.mark(job, DONE)
    outcome.took_caption |= not known
    kept = cell.entry.jobs
    if settings.mode == "overwrite" and not _is_merged(cell):  # An overwrite undoes the additions.
        kept = {name: state for name, state in kept.items() if not name.startswith(ADDITION)}
    text, own = _with_reply(cell, reply, settings), cell.is_own or settings.mode == "overwrite"
    made = replace(cell.entry, reply=reply, flag=flag, reply_job=job, jobs=kept)
    preset = _kind(settings) if text == reply else cell.entry.preset
    cell.write(text, replace(made, preset=preset), own)
    if job:
        cell.mark(job, DONE)


def _contains(text: str, reply: str, settings: RunSettings) -> bool:
    if settings.outputs.separator == "":
        return reply in text
    return bool(re.search(rf"(?<!\w){re.escape(reply)}(?!\w)", text))


def _with_reply(cell: Cell, reply: str, settings: RunSettings) -> str:
    old, wording = cell.text, settings.wording
    if _is_merged(cell):
        return ", ".join(split_tags(f"{old}, {without_tags(reply, old)}"))
    if (
        not old
        or settings.mode == "overwrite"
        or (settings.mode == "redo" and not cell.entry.reply)
    ):
        return reply
    if settings.mode == "redo" and cell.entry.reply in old:  # Only the model's part is replaced.
        before, _, after = old.rpartition(cell.entry.reply)
        # The new reply has this run's prefix and suffix, which --no-model may have added already.
        subject = Subject(cell.picture.path)
        before = "" if before.strip() == fill(wording.prefix, subject).strip() else before
        after = "" if after.strip() == fill(wording.suffix, subject).strip() else after
        text = before + reply + after
        return unique_tags(text) if wording.preset == "tags" else text
    first, second = (reply, old) if settings.mode == "prepend" else (old, reply)
    needs_comma = first[-1].isalnum()
    if wording.preset == "tags":
        second = without_tags(second, first)
        needs_comma = first[-1] not in ",.!?"  # A tag may end in a sign, as "saber (fate)" does.
    separator = settings.outputs.separator
    if separator is None:
        separator = ", " if needs_comma else " "
    return first + separator + second if second else first


def _add_affixes(cells: Sequence[Cell], settings: RunSettings) -> None:
    """Add the prefix and the suffix to each text that lacks them."""
    for cell in cells:
        text = cell.text and settings.wording.framed(
            cell.text, Subject(cell.picture.path), once=True
        )
        if text != cell.text and (not _is_merged(cell) or without_tags(text, cell.text)):
            cell.write(text, replace(cell.entry, flag=cell.flag), cell.is_own)


def _merge_keywords(keywords: Cell, copies: Sequence[Cell], settings: RunSettings) -> None:
    """Merge the other outputs' tags into XMP's keywords, once for each change of them."""
    tags = next((cell.text for cell in copies if cell.text and _is_same_kind(cell, settings)), "")
    if not tags or (keywords.text and tags == keywords.entry.reply):
        return
    keywords.entry = replace(keywords.entry, reply=tags)
    if without_tags(tags, keywords.text):
        keywords.write(_with_reply(keywords, tags, settings), keywords.entry, own=False)


def _is_merged(cell: Cell) -> bool:
    return cell.store.merges(cell.column)


def _canonical(cell: Cell) -> str:
    """The text, however a list, a number or a line end is spelled."""
    return cell.column.from_json(cell.column.to_json(re.sub("\r\n?", "\n", cell.text)))


def _disagreement(cells: Sequence[Cell]) -> str:
    paths = " and ".join(str(cell.path) for cell in cells if cell.text)
    what = f"'{cells[0].column.name}'" if cells[0].column.name else "caption"
    return f"its {what} differs between {paths}. Each is kept; empty one to have it copied"

"""The rule for existing captions. It reads and writes no file.

Text that this tool did not write is a person's, and only an overwrite that began after it
replaces it. An edit is carried to the outputs that hold this tool's copy of the edited text.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from mlx_vischat.caption.columns import Column, split_tags
from mlx_vischat.caption.outputs.locking import digest
from mlx_vischat.caption.replies import looks_like_tags, unique_tags, without_tags
from mlx_vischat.caption.resume.cells import Cell
from mlx_vischat.caption.resume.journal import ADDITION, DONE
from mlx_vischat.caption.resume.journal_v1 import OldEntry
from mlx_vischat.caption.settings import RunSettings
from mlx_vischat.caption.wording import fill
from mlx_vischat.errors import OutputError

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
    cells: Sequence[Cell], settings: RunSettings, seen: Sequence[str], old: OldEntry | None
) -> None:
    """Note what a job may replace: the texts whose digests, `seen`, were taken as it began."""
    if settings.mode in ("skip", "frame"):
        return
    job = settings.job
    # A flag that only a table knows may be that of a caption that a person has mended since.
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


def end(jobs: Mapping[str, str], settings: RunSettings, has_failures: bool) -> dict[str, str]:
    """The jobs that an entry keeps when a run has reached its end.

    An addition is kept for good. An overwrite with failures is kept, as it has work left.
    """
    over = {settings.job + _RESTARTED}
    if settings.mode == "redo" or (settings.mode == "overwrite" and not has_failures):
        over.add(settings.job)
    return {job: state for job, state in jobs.items() if job not in over}


def settle(cells: Sequence[Cell], settings: RunSettings, caption: Caption | None) -> Outcome:
    """Change one picture's cells to what they should hold, as far as `caption` allows."""
    outcome, columns = Outcome(), defaultdict(list)
    for cell in cells:
        columns[cell.column].append(cell)
    for column, group in columns.items():
        keywords = [cell for cell in group if cell.store.merges(column)]
        # XMP may have keywords that say nothing of the picture, so they are no caption to copy
        # until the model's have joined them.
        copies = [cell for cell in group if cell not in keywords]
        if keywords and keywords[0].entry.reply and not any(cell.text for cell in copies):
            _copy(keywords[0], copies if keywords[0].text else [])
        _carry_edits(copies, settings)
        for cell in [cell for cell in copies or keywords if _is_due(cell, copies, settings)]:
            _do_job(cell, group, settings, caption, outcome)
        _carry_edits(copies, settings)
        if settings.mode == "frame" and column == settings.wording.main_column:
            _frame(copies or keywords, settings)
        if copies and keywords and not outcome.waiting:
            _follow(keywords[0], copies, settings)
        if len({_compared(cell) for cell in copies if cell.text}) > 1:
            outcome.notes.append(_disagreement(copies))
    unknown = (cell for cell in cells if cell.text and cell.flag and not cell.entry.reply)
    if settings.mode == "redo" and any(unknown):
        outcome.notes.append(_UNKNOWN_FLAG)
    return outcome


def _carry_edits(cells: Sequence[Cell], settings: RunSettings) -> None:
    """Copy an edit over this tool's copies of what it was, and any text to where there is none."""
    edited = [cell for cell in cells if cell.text and cell.is_edited]
    if len({cell.text for cell in edited}) == 1:
        source = edited[0]
        was = {cell.entry.text for cell in edited}
        _copy(source, [c for c in cells if c.text and c.is_own and c.entry.text in was])
    sources = [cell for cell in cells if cell.text and _suits(cell, settings)]
    if sources:
        _copy(min(sources, key=lambda cell: cell.is_own), [c for c in cells if not c.text])


def _copy(source: Cell, targets: Sequence[Cell]) -> None:
    if not targets:
        return
    _require_readable(source)
    if source.is_edited:
        source.entry = replace(source.entry, text=digest(source.text), own=False, flag=source.flag)
    for target in targets:
        target.write(source.text, source.entry, own=True)


def _suits(cell: Cell, settings: RunSettings) -> bool:
    """Whether the text is of the kind that the run asks for, and so may be copied."""
    wanted, made = _kind(settings), cell.entry.preset
    if wanted == made or wanted == "short" or cell.column.name:
        return True
    if wanted == "tags":
        return not made and looks_like_tags(cell.text)
    return not made and wanted != "transcription"


def _kind(settings: RunSettings) -> str:
    """The preset. A prompt that stands in its place asks for a kind of its own."""
    preset, prompt = settings.wording.preset, settings.wording.prompt
    return digest(prompt) if prompt and preset == "short" else preset


def _is_due(cell: Cell, copies: Sequence[Cell], settings: RunSettings) -> bool:
    if settings.mode == "frame":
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
    if settings.mode in ("append", "prepend"):
        _require_readable(cell)
    # A reply that has reached one output serves the others too.
    entries = (other.entry for other in group if job and other.entry.jobs.get(job) == DONE)
    if known := next((entry for entry in entries if entry.reply_job == job), None):
        reply, flag = known.reply, known.flag
    elif new:
        reply, flag, outcome.took_caption = new.texts[cell.column], new.flag, True
    else:
        outcome.waiting.append(cell)
        return
    if known and reply in cell.text and not cell.stored_entry and settings.adds:
        return cell.mark(job, DONE)  # A person copied the text here, with the addition in it.
    kept = cell.entry.jobs
    if settings.mode == "overwrite" and not _is_merged(cell):  # Additions go with the text.
        kept = {name: state for name, state in kept.items() if not name.startswith(ADDITION)}
    text, own = _with_reply(cell, reply, settings), cell.is_own or settings.mode == "overwrite"
    made = replace(cell.entry, reply=reply, flag=flag, reply_job=job, jobs=kept)
    preset = _kind(settings) if text == reply else cell.entry.preset
    cell.write(text, replace(made, preset=preset), own)
    if job:
        cell.mark(job, DONE)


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
    if settings.mode == "redo" and cell.entry.reply in old:  # What it was added to stays.
        before, _, after = old.rpartition(cell.entry.reply)
        # The new reply has this run's prefix and suffix, which --no-model may have added already.
        before = "" if before.strip() == fill(wording.prefix, cell.picture.path).strip() else before
        after = "" if after.strip() == fill(wording.suffix, cell.picture.path).strip() else after
        text = before + reply + after
        return unique_tags(text) if wording.preset == "tags" else text
    outputs = settings.outputs if settings.adds else replace(settings.outputs, existing="append")
    if wording.preset == "tags":
        if settings.mode == "prepend":
            old, first = without_tags(old, reply), reply
        else:
            reply, first = without_tags(reply, old), old
        # A tag may end in a sign, as "saber (fate)" does.
        if outputs.separator is None and not first.endswith(tuple(",.!?")):
            outputs = replace(outputs, separator=", ")
    return outputs.combine(old, reply) if reply else old


def _frame(cells: Sequence[Cell], settings: RunSettings) -> None:
    """Add the prefix and the suffix to each text that lacks them."""
    for cell in cells:
        text = cell.text and settings.wording.framed(cell.text, cell.picture.path, once=True)
        if text != cell.text and (not _is_merged(cell) or without_tags(text, cell.text)):
            _require_readable(cell)
            cell.write(text, replace(cell.entry, flag=cell.flag), cell.is_own)


def _follow(keywords: Cell, copies: Sequence[Cell], settings: RunSettings) -> None:
    """Merge the other outputs' tags into XMP's keywords, once for each change of them."""
    tags = next((cell.text for cell in copies if cell.text and _suits(cell, settings)), "")
    if not tags or (keywords.text and tags == keywords.entry.reply):
        return
    keywords.entry = replace(keywords.entry, reply=tags)
    if without_tags(tags, keywords.text):
        keywords.write(_with_reply(keywords, tags, settings), keywords.entry, own=False)


def _is_merged(cell: Cell) -> bool:
    return cell.store.merges(cell.column)


def _compared(cell: Cell) -> str:
    """The text, however a list or a number is spelled."""
    return cell.column.from_json(cell.column.to_json(cell.text))


def _disagreement(cells: Sequence[Cell]) -> str:
    paths = " and ".join(str(cell.path) for cell in cells if cell.text)
    what = f"'{cells[0].column.name}'" if cells[0].column.name else "caption"
    return f"its {what} differs between {paths}. Each is kept; empty one to have it copied"


def _require_readable(cell: Cell) -> None:
    """Bytes that are no text were read as lone surrogates."""
    if any("\ud800" <= character <= "\udfff" for character in cell.text):
        raise OutputError(
            f"{cell.path}: not UTF-8, UTF-16 or Windows-1252 text, so it can't be copied or "
            "added to. Save it as UTF-8."
        )

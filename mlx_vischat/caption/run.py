"""Carry out a plan: ask the model, write in batches, and report each picture."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from mlx_vischat.caption.contact_sheet import Card, write_contact_sheet
from mlx_vischat.caption.generate import Described
from mlx_vischat.caption.plan import RunPlan, Task
from mlx_vischat.caption.resume import rule
from mlx_vischat.caption.resume.cells import Cell
from mlx_vischat.caption.resume.writer import Write, Writer
from mlx_vischat.caption.wording import Subject
from mlx_vischat.errors import OutputError, VischatError
from mlx_vischat.walk import FoundFile, stamp_of

Describe = Callable[[Iterable[Subject]], Generator[Described, None, None]]

# A table is rewritten whole, so a long one takes more pictures at a time.
_ROWS_FOR_EACH_PICTURE, _LONGEST_WAIT_SECONDS = 100, 30
_MOST_LOCKS = 32


@dataclass(frozen=True)
class CaptionResult:
    """What became of one picture.

    `status` is "captioned", "restored" (written without the model), "skipped" or "failed".
    `text` is the model's caption, or else the one that is stored, and `flag` says why it needs a
    look, such as "truncated". `columns` has the values of a schema or a catalogue. `note` is what
    a person should know although nothing failed, such as that two outputs disagree. `backup` is the
    file that keeps the text of a person's that was replaced.
    """

    path: Path
    status: Literal["captioned", "restored", "skipped", "failed"]
    text: str = ""
    flag: str = ""
    error: str = ""
    note: str = ""
    columns: Mapping[str, Any] = field(default_factory=dict, hash=False)
    backup: str = ""


def run_plan(plan: RunPlan, describe: Describe) -> Generator[CaptionResult, None, None]:
    """Each result is on disk when it is yielded. `describe` is called only if there is work."""
    writer, notable = Writer(plan), {}
    writer.begin()
    with closing(_results(plan, writer, describe)) as results:
        for result in results:
            if result.flag or result.error:
                notable[result.path] = result
            yield result
    if plan.outputs.html:
        sheet, workers = Path(plan.outputs.html), plan.settings.workers
        write_contact_sheet(sheet, plan.pictures, lambda p: _card(plan, p, notable), workers)
    writer.finish(has_failures=any(result.error for result in notable.values()))


def skipped_result(plan: RunPlan, task: Task) -> CaptionResult:
    """The result for a picture that needs no write."""
    try:
        cells = plan.cells.read(task.picture, task.stamp)
        notes = rule.apply(cells, plan.settings, None).notes
    except OutputError as error:
        return CaptionResult(task.picture.path, "failed", error=str(error))
    return _stored(plan, cells, "skipped", [task.note, *notes])


def _results(
    plan: RunPlan, writer: Writer, describe: Describe
) -> Generator[CaptionResult, None, None]:
    for path, problem in plan.problems.items():
        yield CaptionResult(path, "failed", error=problem)
    yield from (skipped_result(plan, task) for task in plan.tasks if task.action == "skip")
    waiting = {task.picture.path: task for task in plan.tasks if task.action == "caption"}
    copies = (Write(task) for task in plan.tasks if task.action == "restore")
    for write in _written(plan, writer, copies):
        if write.outcome.waiting and not write.error:  # The text to copy was deleted meanwhile.
            waiting[write.task.picture.path] = write.task
        else:
            yield _result(plan, write)
    if not waiting:
        return
    subjects = (Subject(path, plan.existing_caption(task)) for path, task in waiting.items())

    def write_for(one: Described) -> Write:
        error = OutputError(one.error) if one.error else None
        return Write(waiting[one.subject.path], one.caption, one.note, error=error)

    with closing(describe(subjects)) as described:
        for write in _written(plan, writer, map(write_for, described)):
            yield _result(plan, write)


def _written(plan: RunPlan, writer: Writer, writes: Iterable[Write]) -> Iterator[Write]:
    """Each write, once its batch is on the disk. One that has failed already passes through."""
    batch: list[Write] = []
    journals, since = set(), time.monotonic()
    try:
        for write in writes:
            if write.error:
                yield write
                continue
            batch.append(write)
            journals |= writer.journals_of(write.task)
            if (
                len(batch) > max(map(len, plan.tables), default=0) // _ROWS_FOR_EACH_PICTURE
                or len(journals) >= _MOST_LOCKS
                or time.monotonic() - since > _LONGEST_WAIT_SECONDS
            ):
                full, batch, journals, since = batch, [], set(), time.monotonic()
                writer.write(full)
                yield from full
    except BaseException:
        with suppress(OutputError):  # The first error matters more.
            writer.write(batch)
        raise
    writer.write(batch)
    yield from batch


def _result(plan: RunPlan, write: Write) -> CaptionResult:
    path, caption = write.task.picture.path, write.caption
    if write.error:
        return CaptionResult(path, "failed", error=str(write.error))
    notes, backup = [write.task.note, *write.outcome.notes], str(write.backup or "")
    if not (caption and write.outcome.took_caption):
        stored = _stored(plan, write.cells, "restored" if write.has_written else "skipped", notes)
        return replace(stored, backup=backup)
    wording = plan.settings.wording
    columns = {c.name: c.to_json(caption.texts[c]) for c in wording.columns if c.name}
    text, note = caption.texts[wording.main_column], "; ".join(filter(None, [write.note, *notes]))
    return CaptionResult(path, "captioned", text, caption.flag, "", note, columns, backup)


def _stored(
    plan: RunPlan, cells: Sequence[Cell], status: Literal["restored", "skipped"], notes: list[str]
) -> CaptionResult:
    filled = [cell for cell in cells if cell.text]
    main = (cell.text for cell in filled if cell.column == plan.settings.wording.main_column)
    flag = next(filter(None, (cell.flag for cell in filled)), "")
    columns = {c.column.name: c.column.to_json(c.text) for c in filled if c.column.name}
    path, note = cells[0].picture.path, "; ".join(filter(None, notes))
    return CaptionResult(path, status, next(main, ""), flag, note=note, columns=columns)


def _card(plan: RunPlan, picture: FoundFile, notable: dict[Path, CaptionResult]) -> Card:
    error = notable[picture.path].error if picture.path in notable else ""
    stored = CaptionResult(picture.path, "failed")
    with suppress(VischatError):  # It is this picture's failure already.
        stored = _stored(plan, plan.cells.read(picture, stamp_of(picture.path)), "skipped", [])
    lines = [
        f"{name}: {', '.join(map(str, value)) if isinstance(value, list) else value}"
        for name, value in stored.columns.items()
    ]
    text = "\n".join(lines) or stored.text
    return Card(text, stored.flag, error.removeprefix(f"{picture.path}: "))

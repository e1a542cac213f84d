"""The only code that changes outputs and journals: lock, read, apply the rule, write."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

from mlx_vischat.atomic import ChangedError, DiskFullError, locked
from mlx_vischat.caption.outputs.store import Change
from mlx_vischat.caption.outputs.tables import TableStore
from mlx_vischat.caption.plan import RunPlan, Task, recovered_caption
from mlx_vischat.caption.resume import rule
from mlx_vischat.caption.resume.cells import Cell, picture_content
from mlx_vischat.caption.resume.journal import Entry, Journal, Key
from mlx_vischat.errors import OutputError
from mlx_vischat.walk import stamp_of

_ATTEMPTS = 5


@dataclass(eq=False)
class Write:
    """One picture on its way to the disk. `Writer.write` fills in what became of it."""

    task: Task
    caption: rule.Caption | None = None
    note: str = ""
    cells: list[Cell] = field(default_factory=list)
    outcome: rule.Outcome = field(default_factory=rule.Outcome)
    has_written: bool = False
    backup: Path | None = None
    error: OutputError | None = None


class Writer:
    """Carries out the writes of one run."""

    def __init__(self, plan: RunPlan) -> None:
        self._plan, self._settings, self._cells = plan, plan.settings, plan.cells

    def begin(self) -> None:
        """Record what the job may replace."""
        tasks = [task for task in self._plan.tasks if task.begins]
        for journals, group in groupby(tasks, self.journals_of):
            with self._locked(journals):
                cells = []
                for task in group:
                    try:
                        own = self._cells.read(task.picture, task.stamp)
                    except OutputError:  # Its write will report it.
                        continue
                    rule.begin(own, self._settings, task.seen, task.old)
                    cells += own
                self._record([cell for cell in cells if cell.needs_recording], durable=True)

    def write(self, writes: Sequence[Write]) -> None:
        """Apply the rule to what is on the disk now, and write. Raises if the disk is full."""
        with self._locked({j for write in writes for j in self.journals_of(write.task)}):
            left = writes
            for _ in range(_ATTEMPTS):
                for write in left:
                    self._decide(write)
                self._write_files([write for write in left if not write.error])
                left = [write for write in left if isinstance(write.error, ChangedError)]
                if not left:
                    break
                for store in self._plan.stores:
                    store.refresh()

    def finish(self, has_failures: bool) -> None:
        """Forget the jobs that are over, and tidy the journals."""
        keys: dict[Journal, list[Key]] = defaultdict(list)
        for task in self._plan.tasks if self._settings.job else ():
            for journal, key in self._cells.keys_of(task.picture):
                if key in journal.entries:
                    keys[journal].append(key)
        for journal in keys:
            with self._locked([journal]):
                journal.record(dict(self._ended(journal, keys[journal], has_failures)))
        for journal in self._cells.journals.values():
            if journal.is_writable and journal.has_dead_lines:
                with self._locked([journal]):
                    journal.compact()
        self._plan.v1_journals.forget(task.old for task in self._plan.tasks if task.old)

    def _ended(
        self, journal: Journal, keys: Iterable[Key], has_failures: bool
    ) -> Iterator[tuple[Key, Entry | None]]:
        for key in keys:
            if (entry := journal.entries.get(key)) and not journal.is_unsettled(key):
                ended = replace(
                    entry, jobs=rule.remaining_jobs(entry.jobs, self._settings, has_failures)
                )
                if ended != entry:
                    yield key, ended if ended.jobs or ended.text else None

    def journals_of(self, task: Task) -> set[Journal]:
        folders = (store.path_for(task.picture).parent for store in self._plan.stores)
        return set(map(self._cells.journal_in, folders))

    @contextmanager
    def _locked(self, journals: Iterable[Journal]) -> Iterator[None]:
        journals = list(journals)
        with locked(journal.folder for journal in journals if journal.is_writable):
            for journal in journals:
                journal.refresh()
            for store in self._plan.stores:
                store.refresh()
            yield

    def _decide(self, write: Write) -> None:
        task, write.error = write.task, None
        try:
            if stamp_of(task.picture.path) != task.stamp:
                raise OutputError(
                    f"{task.picture.path}: it was changed, moved or deleted during the run, so "
                    "nothing was saved. Run the same command again."
                )
            write.cells = self._cells.read(task.picture, task.stamp)
            caption = write.caption or recovered_caption(task.old, task.stamp)
            took_caption = write.has_written and write.outcome.took_caption
            write.outcome = rule.apply(write.cells, self._settings, caption)
            write.outcome.took_caption |= took_caption
        except OutputError as error:
            write.error = error

    def _write_files(self, writes: Sequence[Write]) -> None:
        """Journal each write before and after it, so that a rerun can tell if it happened."""
        files: dict[Path, list[tuple[Write, Cell]]] = defaultdict(list)
        announced: dict[Journal, dict[Key, tuple[Entry, str]]] = defaultdict(dict)
        for write in writes:
            for cell in (cell for cell in write.cells if cell.is_written):
                files[cell.path].append((write, cell))
                announced[cell.journal][cell.key] = _entry_of(cell), cell.stored_text
                if self._loses_text(cell):
                    write.backup = cell.journal.keep_replaced(cell.key, cell.stored_text)
        for journal, entries in announced.items():
            journal.announce(entries)
        # Tables go first. They are likelier to fail, and then no sidecar has been changed.
        for path in sorted(files, key=lambda p: not isinstance(files[p][0][1].store, TableStore)):
            cells = [cell for write, cell in files[path] if not write.error]
            try:
                if cells:
                    cells[0].store.write(path, list(map(_change, cells)))
            except DiskFullError:
                raise
            except OutputError as error:
                for write, _ in files[path]:
                    write.error = write.error or error
            for write, cell in files[path]:
                write.has_written |= not write.error
                if write.error:
                    cell.entry = cell.stored_entry or Entry(cell.entry.stamp)
            self._record([cell for _, cell in files[path] if cell.journal.is_unsettled(cell.key)])
        rest = [cell for write in writes if not write.error for cell in write.cells]
        self._record([cell for cell in rest if not cell.is_written and cell.needs_recording])

    def _loses_text(self, cell: Cell) -> bool:
        """Whether the write replaces text that is more than the model's last reply."""
        old, reply = cell.stored_text, cell.stored_entry.reply if cell.stored_entry else ""
        overwrites = self._settings.outputs.existing == "overwrite"
        return (
            overwrites and old not in ("", reply, cell.text) and not cell.store.merges(cell.column)
        )

    def _record(self, cells: Iterable[Cell], durable: bool = False) -> None:
        entries: dict[Journal, dict[Key, Entry | None]] = defaultdict(dict)
        for cell in cells:
            entries[cell.journal][cell.key] = _entry_of(cell)
        for journal, changed in entries.items():
            journal.record(changed, durable)


def _change(cell: Cell) -> Change:
    return Change(cell.picture, cell.column, cell.stored_text, cell.text, cell.entry.flag)


def _entry_of(cell: Cell) -> Entry:
    entry = cell.entry
    return replace(entry, content=entry.content or picture_content(cell.picture.path, entry.stamp))

"""Find the files that paths and path lists name, in a fixed order, and know them again later."""

import hashlib
import os
import re
import unicodedata
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from mlx_vischat.errors import InvalidInputError
from mlx_vischat.media.files import PDF_EXTENSIONS, SOUND_EXTENSIONS, VIDEO_EXTENSIONS
from mlx_vischat.media.image.formats import IMAGE_EXTENSIONS
from mlx_vischat.text.files import decode_text

# Thumbnails and bins that storage boxes and Windows keep among people's own folders.
_SYSTEM_FOLDERS = frozenset({"@eaDir", "#recycle", "$RECYCLE.BIN", "System Volume Information"})
# Folders that macOS shows as one file. Writing inside one can damage it.
_PACKAGE_ENDINGS = (
    *(".photoslibrary", ".photolibrary", ".migratedphotolibrary", ".aplibrary"),
    *(".lrdata", ".lrlibrary", ".lrcat-data", ".cocatalog", ".fcpbundle", ".imovielibrary"),
    *(".musiclibrary", ".tvlibrary", ".theater", ".pages", ".numbers", ".key", ".rtfd", ".pxd"),
    *(".app", ".appex", ".bundle", ".framework", ".plugin"),
)
_SAMPLE_BYTES = 4096
_PACKAGE_NOTE = "a macOS package"
PLACEHOLDER = ".icloud"
"""Counts the files that iCloud has taken off the disk, since reading one would download it.

From macOS 14 they are dataless files. Before that, .a.jpg.icloud stood in place of a.jpg.
"""
_SF_DATALESS = 0x40000000  # from macOS's sys/stat.h


@dataclass(frozen=True, slots=True)
class FoundFile:
    path: Path
    relative: str  # to the root: see find_files


@dataclass
class Found:
    files: list[FoundFile] = field(default_factory=list)
    problems: dict[Path, str] = field(default_factory=dict)
    left_out: dict[Path, str] = field(default_factory=dict)  # reported, but not as failures
    passed_over: Counter[str] = field(default_factory=Counter)  # other files, by extension
    folders: list[Path] = field(default_factory=list)  # those that were searched

    @property
    def notes(self) -> list[str]:
        """A sentence about each thing that was left out, though it may be wanted."""
        notes = [f"left out: {path}: {why}." for path, why in self.left_out.items()]
        if count := self.passed_over[PLACEHOLDER]:
            notes.append(f"left out: {count:,} in iCloud. Choose Download Now in the Finder.")
        return notes


@dataclass(frozen=True)
class Shard:
    """Part `index` of `count`, from 1. A file's part depends on its relative path alone."""

    index: int = 1
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise InvalidInputError(f"--shard {text}: give I/N with I from 1 to N, such as 1/4.")
        return cls(int(match[1]), int(match[2]))

    def holds(self, file: FoundFile) -> bool:
        name = os.fsencode(unicodedata.normalize("NFC", file.relative))
        return int.from_bytes(hashlib.sha256(name).digest()[:8]) % self.count == self.index - 1


def parse_path_list(data: bytes, name: str, *, null_separated: bool = False) -> list[Path]:
    """One path a line. Blank lines are dropped, as are padding and quotes around a path."""
    if null_separated:
        return [Path(os.fsdecode(entry)) for entry in data.split(b"\0") if entry]
    paths = []
    for line in decode_text(data, name).split("\n"):
        if bare := line.strip():
            if len(bare) > 2 and bare[0] == bare[-1] and bare[0] in "\"'":
                bare = bare[1:-1]
            # A Mac spells accents in two ways, and names on disk are UTF-8 in any locale.
            spellings = [bare, *(unicodedata.normalize(form, bare) for form in ("NFC", "NFD"))]
            names = [os.fsdecode(spelling.encode()) for spelling in (line, *spellings)]
            paths.append(Path(next(filter(os.path.lexists, names), names[1])))
    return paths


def find_files(
    paths: Iterable[str | os.PathLike[str]],
    extensions: Collection[str],
    *,
    listed: Sequence[Path] = (),
    root: str | os.PathLike[str] | None = None,
    take_hidden: bool = False,
) -> Found:
    """Each file once: those named, and those in named folders that have one of `extensions`.

    `listed` paths come from a list, so those that a walk of the root would leave out are dropped.
    A hidden file is dropped even if it is named, unless `take_hidden` is set.
    """
    named = [path for path in map(Path, paths) if take_hidden or not _is_hidden_file(path)]
    shown = [path for path in listed if not _is_hidden_file(path)]
    folders = dict.fromkeys(filter(None, map(_folder_of, [*named, *shown])))
    top = _choose_root(folders, root, from_list=bool(listed))
    walk = _Walk(extensions)
    for path in named:
        walk.add_named(path)
    for path in shown:
        below = _below(top, absolute(path)) or Path()
        if any(map(_is_left_out, below.parts)):
            continue
        places = (top / place for place in (*reversed(below.parents[:-1]), below) if place.name)
        package = next(filter(_is_package, places), None)
        if package and os.path.lexists(path):
            walk.left_out[package] = _PACKAGE_NOTE
        else:
            walk.add_named(path)
    walk.follow_links()
    files = [FoundFile(path, str(_below(top, absolute(path)))) for path in walk.files.values()]
    files.sort(key=lambda file: file.relative)
    walk.passed_over.update(PLACEHOLDER for path in listed if _is_placeholder(path.name))
    return Found(files, walk.problems, walk.left_out, walk.passed_over, walk.folders)


def _folder_of(path: Path) -> Path | None:
    if os.path.isdir(path):  # noqa: PTH112
        return absolute(path)
    return absolute(path).parent if os.path.isfile(path) else None  # noqa: PTH113


def _choose_root(
    folders: Collection[Path], given: str | os.PathLike[str] | None, *, from_list: bool
) -> Path:
    if given is not None:
        root = absolute(Path(given))
        for folder in folders:
            if _below(root, folder) is None:
                raise InvalidInputError(
                    f"--root {given} does not hold {folder}. Name a folder above every picture."
                )
        return root
    # A list differs from run to run, and a picture's root must not depend on the other entries.
    if not folders or (from_list and all(_below(Path.cwd(), folder) for folder in folders)):
        return Path.cwd()
    return Path(os.path.commonpath(list(folders)))


def _below(root: Path, path: Path) -> Path | None:
    """`path` relative to `root`, even if one of them reaches the root through a link."""
    if path.is_relative_to(root):
        return path.relative_to(root)
    real = os.path.realpath(root)
    places = (*reversed(path.parents), path)
    return next((path.relative_to(p) for p in places if os.path.realpath(p) == real), None)


def _is_left_out(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def _is_placeholder(name: str) -> bool:
    return name.startswith(".") and name.endswith(PLACEHOLDER)


def _is_hidden_file(path: Path) -> bool:
    return path.name.startswith(".") and not os.path.isdir(path)  # noqa: PTH112


def _is_package(path: Path) -> bool:
    return path.name.lower().endswith(_PACKAGE_ENDINGS) and os.path.isdir(path)  # noqa: PTH112


def absolute(path: Path) -> Path:
    """Without `..`. Links after the last `..` keep their names."""
    if ".." not in path.parts:
        return path.absolute()
    end = len(path.parts) - path.parts[::-1].index("..")
    return Path(*path.parts[:end]).resolve().joinpath(*path.parts[end:])


class _Walk:
    def __init__(self, extensions: Collection[str]) -> None:
        self.files: dict[tuple[str, str], Path] = {}
        self.problems: dict[Path, str] = {}
        self.left_out: dict[Path, str] = {}
        self.passed_over: Counter[str] = Counter()
        self.folders: list[Path] = []
        self._extensions = extensions
        self._visited: set[str] = set()
        self._links: deque[Path] = deque()

    def add_named(self, path: Path) -> None:
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on an over-long name)
            self._add_tree(path)
        else:
            self._add_file(path, os.path.realpath(path.parent))

    def follow_links(self) -> None:
        """Linked folders come last, so that a folder is known by its own name if it has one."""
        while self._links:
            link = self._links.popleft()
            leads_upwards = link.parent.resolve().is_relative_to(link.resolve())
            if _is_package(link.resolve()):
                self.left_out[link] = _PACKAGE_NOTE
            elif not leads_upwards:
                self._add_tree(link)

    def _add_tree(self, top: Path) -> None:
        folders = [top]
        while folders:
            folder = folders.pop()
            real = os.path.realpath(folder)
            if real in self._visited:
                continue
            self._visited.add(real)
            try:
                names = sorted(entry.name for entry in folder.iterdir())
            except OSError as error:
                self.problems[folder] = f"{folder}: cannot be listed ({error.strerror})."
                continue
            self.folders.append(folder)
            self.passed_over.update(PLACEHOLDER for name in names if _is_placeholder(name))
            for name in names:
                path = folder / name
                if _is_left_out(name):
                    continue
                if _is_package(path):
                    self.left_out[path] = _PACKAGE_NOTE
                elif os.path.isdir(path):  # noqa: PTH112
                    (self._links if path.is_symlink() else folders).append(path)
                elif path.suffix.lower() in self._extensions:
                    self._add_file(path, real)
                else:
                    self.passed_over[path.suffix.lower()] += 1

    def _add_file(self, path: Path, real_folder: str) -> None:
        if not os.path.isfile(path):  # noqa: PTH113
            cause = "a broken link or a special file" if os.path.lexists(path) else "no such file"
            self.problems[path] = f"{path}: {cause}. Check the path."
        elif getattr(path.stat(), "st_flags", 0) & _SF_DATALESS:
            self.passed_over[PLACEHOLDER] += 1
        else:
            self.files.setdefault((real_folder, path.name), path)


# Pictures that can't be decoded here, most of them cameras' raw files.
_UNREAD_EXTENSIONS = frozenset(
    {".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2", ".raf", ".orf", ".rw2"}
    | {".pef", ".srw", ".x3f", ".3fr", ".iiq", ".rwl", ".raw", ".jxl", ".exr", ".svg"}
)
MEDIA_EXTENSIONS = (
    IMAGE_EXTENSIONS | VIDEO_EXTENSIONS | PDF_EXTENSIONS | SOUND_EXTENSIONS | _UNREAD_EXTENSIONS
)


def is_picture_name(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_EXTENSIONS


class Neighbours:
    """Finds the files of one stem. It lists each folder once."""

    def __init__(self) -> None:
        self._folders: dict[Path, dict[str, list[str]]] = {}

    def of(self, file: FoundFile) -> list[FoundFile]:
        """The stems may differ in letter case, which some disks ignore."""
        folder = file.path.parent
        if folder not in self._folders:
            self._folders[folder] = _media_by_stem(folder)
        return [
            FoundFile(folder / name, str(PurePath(file.relative).with_name(name)))
            for name in self._folders[folder].get(_stem(file.path), ())
            if name != file.path.name and os.path.isfile(folder / name)  # noqa: PTH113
        ]

    def pictures(self, file: FoundFile) -> list[FoundFile]:
        return [other for other in self.of(file) if is_picture_name(other.path)]


def is_sidecar(file: FoundFile, neighbours: Neighbours) -> bool:
    """Whether the file is named after a media file beside it, as a.txt or a.jpg.txt is."""
    owner = file.path.with_suffix("")
    if file.path.suffix.lower() in MEDIA_EXTENSIONS:
        return False
    return bool(neighbours.of(file)) or (
        owner.suffix.lower() in MEDIA_EXTENSIONS and owner.is_file()
    )


def _media_by_stem(folder: Path) -> dict[str, list[str]]:
    names = defaultdict(list)
    with suppress(OSError):  # A folder may allow reading its files, but not listing them.
        for path in sorted(folder.iterdir()):
            if path.suffix.lower() in MEDIA_EXTENSIONS:
                names[_stem(path)].append(path.name)
    return names


def _stem(path: Path) -> str:
    return unicodedata.normalize("NFC", path.stem).casefold()


def fingerprint(paths: Iterable[Path], samples: int = 256) -> str:
    """A hash of samples of the files, as hashing a whole model would slow every rerun."""
    hashed = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as stream:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // samples)):
                stream.seek(offset)
                hashed.update(stream.read(_SAMPLE_BYTES))
    return hashed.hexdigest()[:12]


def stamp_of(path: Path) -> str:
    """The file's size and time, which tell cheaply that it has not changed. Empty if it is gone."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}"

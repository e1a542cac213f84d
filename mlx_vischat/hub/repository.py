"""One Hugging Face repository: its list of files and their download, or what is cached of it."""

from __future__ import annotations

import shutil
import sys
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub import HfApi, constants, errors, hf_hub_download, hf_hub_url, scan_cache_dir
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from mlx_vischat.errors import ModelNotFoundError, VischatError
from mlx_vischat.hub.pairing import PEEK_BYTES, peek, starts_like_mmproj
from mlx_vischat.hub.quant_names import group_shards, is_gguf_name, named_mmproj
from mlx_vischat.user_cache import recall, remember
from mlx_vischat.weights.loader import gigabytes

# Seconds to wait for the list of files: less if there is a cached copy to fall back on.
_PATIENCE_IF_CACHED = 3.0
_PATIENCE = 20.0
_SHORTEST_COMMIT = 7


class HubError(ModelNotFoundError):
    """The hub did not answer, or refused."""


class Snapshot:
    """One revision of a repository.

    `listed` has each file's bytes, or 0 if the hub gives none, and `blobs` its name in the cache.
    Without them the snapshot is offline, and has what is cached. `ref` is the branch, tag or commit
    by which it was asked for.
    """

    def __init__(
        self,
        repo: str,
        revision: str,
        ref: str | None = None,
        listed: dict[str, int] | None = None,
        blobs: dict[str, str] | None = None,
    ) -> None:
        self.repo, self.revision, self._ref = repo, revision, ref
        self.folder = _repo_folder(repo) / "snapshots" / revision
        self.online = listed is not None
        self.names = _files_under(self.folder) if listed is None else list(listed)
        self.sizes, self._blobs = listed or {}, blobs or {}

    def require_space(self, names: Iterable[str]) -> None:
        """Raises ModelNotFoundError if the disk can't hold those of these files that it lacks."""
        blobs = _repo_folder(self.repo) / "blobs"
        needed = sum(
            self.sizes.get(name, 0)
            for name in names
            if not ((self.folder / name).exists() or (blobs / self._blobs.get(name, "")).is_file())
        )
        free = shutil.disk_usage(next(filter(Path.exists, (blobs, *blobs.parents)))).free
        if needed > free:
            raise ModelNotFoundError(
                f"{self.repo} needs {gigabytes(needed)} of disk space in {constants.HF_HUB_CACHE}, "
                f"and {gigabytes(free)} is free. Make room, as with `vischat remove`, or set "
                "HF_HOME to another folder."
            )

    def fetch(self, name: str) -> None:
        path = self.folder / name
        if path.exists():
            return
        if not self.online:
            raise ModelNotFoundError(f"{name} is not in the cache.")
        if name.lower().endswith((".gguf", ".safetensors")):
            print(f"Downloading {name} from {self.repo}", file=sys.stderr)
        with _hub_errors(self.repo):
            # Asking for the branch records it in the cache, where other tools look it up.
            hf_hub_download(self.repo, name, revision=self._ref)
            if not path.exists():  # the branch moved since the files were listed
                hf_hub_download(self.repo, name, revision=self.revision)

    @property
    def is_listed(self) -> bool:
        """Whether the hub has ever said which of its files are mmprojs."""
        return recall("mmproj files", self.repo, self.revision) is not None

    def mmproj_names(self) -> list[str]:
        """The files worth downloading as an mmproj; their metadata decides afterwards."""
        key = ("mmproj files", self.repo, self.revision)
        models = list(group_shards(filter(is_gguf_name, self.names)))
        note = recall(*key)
        if note and (not self.online or note["among"] == models):
            return list(note["found"])
        found = list(filter(named_mmproj, models))
        if len(models) > 1 and len(found) in (0, len(models)):
            found = [name for name in models if starts_like_mmproj(self.first_bytes(name))]
        if self.online:
            remember(*key, value={"among": models, "found": found})
        return found

    def first_bytes(self, name: str, count: int = PEEK_BYTES) -> bytes:
        """From the cache or a range request. Fewer than `count` means that the file ends there."""
        if (self.folder / name).exists():
            return peek(self.folder / name, count)
        with (
            _hub_errors(self.repo),
            get_session().stream(
                "GET",
                hf_hub_url(self.repo, name, revision=self.revision),
                headers=build_hf_headers() | {"Range": f"bytes=0-{count - 1}"},
                timeout=_PATIENCE,
                follow_redirects=True,
            ) as response,
        ):
            hf_raise_for_status(response)
            return next(response.iter_bytes(count), b"")


def listed_snapshot(repo: str, ref: str | None) -> Snapshot:
    """Ask the hub for the files at a branch, a tag or a commit; by default the latest."""
    clear_partial_downloads(repo)
    patience = _PATIENCE_IF_CACHED if _repo_folder(repo).exists() else _PATIENCE
    answer: Future[Snapshot] = Future()

    def ask() -> None:
        try:
            info = HfApi().model_info(repo, revision=ref, timeout=patience, files_metadata=True)
            files = info.siblings or []
            sizes = {file.rfilename: file.size or 0 for file in files}
            blobs = {file.rfilename: file.lfs.sha256 for file in files if file.lfs}
            answer.set_result(Snapshot(repo, str(info.sha), ref, sizes, blobs))
        except Exception as error:
            answer.set_exception(error)

    # The HTTP timeout does not cover a name lookup that hangs, so the wait is bounded out here.
    threading.Thread(target=ask, daemon=True).start()
    with _hub_errors(repo):
        return answer.result(patience)


def cached_snapshots(repo: str, ref: str | None = None) -> list[Snapshot]:
    """The newest first. A branch, a tag or the start of a commit leaves one at most."""
    folders = [path for path in _repo_folder(repo).glob("snapshots/*") if path.is_dir()]
    if ref is not None:
        with suppress(OSError):
            ref = (_repo_folder(repo) / "refs" / ref).read_text().strip()
        folders = [f for f in folders if len(ref) >= _SHORTEST_COMMIT and f.name.startswith(ref)]
    folders.sort(key=lambda folder: folder.stat().st_mtime_ns, reverse=True)
    return [Snapshot(repo, folder.name) for folder in folders]


def clear_partial_downloads(repo: str) -> None:
    """Delete what killed downloads left, of this repository and of those that we fetched before.

    The hub's library gives each attempt a file of its own, which no later attempt resumes.
    """
    repos = sorted({repo, *(recall("fetched repositories") or ())})
    remember("fetched repositories", value=repos)
    for folder in map(_repo_folder, repos):
        for path in folder.glob("blobs/*.incomplete"):
            # A download that is still running holds this lock.
            lock = folder.parent / ".locks" / folder.name / f"{path.name.partition('.')[0]}.lock"
            with suppress(OSError, Timeout), FileLock(lock, blocking=False):
                path.unlink()


def delete_cached(repo: str, snapshots: Sequence[Snapshot], names: Collection[str] | None) -> None:
    """Delete these snapshots, or only these files of them. What another one needs stays."""
    clear_partial_downloads(repo)
    cache = scan_cache_dir(_repo_folder(repo).parent)
    folders = {snapshot.folder.resolve() for snapshot in snapshots}
    known = (revision for one in cache.repos for revision in one.revisions)
    revisions = [one for one in known if one.snapshot_path.resolve() in folders]
    # By file, as two repositories can have a commit in common.
    files = (
        file
        for one in revisions
        for file in one.files
        if names is None or file.file_path.relative_to(one.snapshot_path).as_posix() in names
    )
    cache.delete_files(*files).execute()
    # The library leaves folders, and passes over a repository that is damaged.
    if names is None:
        is_all = len(snapshots) == len(cached_snapshots(repo))
        for folder in [_repo_folder(repo)] if is_all else folders:
            shutil.rmtree(folder)


def _repo_folder(repo: str) -> Path:
    cache = Path(constants.HF_HUB_CACHE).expanduser().absolute()
    return cache / repo_folder_name(repo_id=repo, repo_type="model")


def _files_under(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except VischatError:
        raise
    except Exception as error:  # the HTTP library, and so its errors, varies with the hub's version
        raise HubError(_explain(repo, error)) from error


def _explain(repo: str, error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repo} is gated. Accept its terms at {constants.ENDPOINT}/{repo}, "
            "then log in with `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"The hub has no repository {repo} that you can read. Check the spelling; "
            "if it is private, log in with `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no such revision. After the @, put a branch, a tag or a commit."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"HF_HUB_OFFLINE is set, so {repo} can't be downloaded. Unset it to download."
    if isinstance(error, errors.HfHubHTTPError):
        return (
            f"The hub answered {error.response.status_code} {error.response.reason_phrase} "
            f"for {repo}. Check the name and your access to it, or try again later."
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return (
            f"{repo} can't be saved in {constants.HF_HUB_CACHE}: {error.strerror}. "
            "Make room there, or set HF_HOME to another folder."
        )
    cause = str(error).partition("\n")[0].rstrip(".") or "no answer in time"
    return (
        f"{repo} can't be downloaded from {constants.ENDPOINT}: {cause}. "
        "Check the connection and try again."
    )

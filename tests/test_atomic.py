import os
import subprocess
import sys
from unittest import mock

import pytest

from mlx_vischat import atomic


def rewrite(path):
    with atomic.replacing(path) as file:
        file.write(b"new")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a.txt").write_text("old")
    return tmp_path / "a.txt"


def test_an_error_leaves_the_old_file_and_no_draft(path):
    with pytest.raises(KeyboardInterrupt), atomic.replacing(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner(path):
    os.chown(path, 1234, 5678)
    rewrite(path)
    assert (path.stat().st_uid, path.stat().st_gid, path.read_text()) == (1234, 5678, "new")


@pytest.mark.skipif(sys.platform != "darwin", reason="needs macOS")
def test_a_replaced_file_keeps_its_finder_tags(path):
    key = "com.apple.metadata:_kMDItemUserTags"
    subprocess.run(["xattr", "-w", key, '("Red")', path], check=True)
    rewrite(path)
    assert subprocess.check_output(["xattr", "-p", key, path]).strip() == b'("Red")'


def test_macos_is_asked_to_copy_attributes_to_the_draft(path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with mock.patch("ctypes.CDLL") as library:
        rewrite(path)
    source, draft, _, flags = library().copyfile.call_args.args
    assert (source, draft.endswith(b".part"), flags) == (bytes(path.resolve()), True, 0b101)

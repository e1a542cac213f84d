import os
from pathlib import Path

import pytest

from mlx_vischat.errors import InvalidInputError
from mlx_vischat.walk import Shard, find_files, parse_path_list


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def found(*paths):
    result = find_files(paths, {".jpg"})
    assert not result.problems
    return [file.relative for file in result.files]


def test_any_case_script_and_depth_but_nothing_hidden(tmp_path):
    wanted = ["a.b.c.JPG", "dir.jpg/x.jpg", "sub/deep/猫 [1].Jpg"]
    touch(tmp_path, *wanted, ".a.jpg", "._a.jpg", ".git/b.jpg", "@eaDir/t.jpg", "notes.txt")
    assert found(tmp_path, tmp_path / "._a.jpg") == wanted


def test_links_are_followed_once_and_never_upwards(tmp_path):
    touch(tmp_path, "photos/real/a.jpg", "elsewhere/b.jpg", "sibling/c.jpg")
    for link, target in [
        ("photos/alias", "photos/real"),
        ("photos/real/loop", "photos"),
        ("photos/up", "."),
        ("photos/linked", "elsewhere"),
        ("elsewhere/back", "photos"),
        ("photos/itself", "photos/itself"),
    ]:
        (tmp_path / link).symlink_to(tmp_path / target)
    assert found(tmp_path / "photos") == ["linked/b.jpg", "real/a.jpg"]


def test_a_file_named_twice_is_found_once(tmp_path, monkeypatch):
    touch(tmp_path, "one/a.jpg", "two/a.jpg")
    monkeypatch.chdir(tmp_path / "one")
    assert found(".", "a.jpg", "../one/a.jpg", "../two") == ["one/a.jpg", "two/a.jpg"]


def test_what_cannot_be_read_is_a_problem_and_does_not_hang(tmp_path):
    (tmp_path / "broken.jpg").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.jpg")
    result = find_files([tmp_path, tmp_path / "gone", tmp_path / ("x" * 999)], {".jpg"})
    assert not result.files
    assert {path.name[:4] for path in result.problems} == {"brok", "pipe", "gone", "xxxx"}


def test_shards_split_alike_wherever_the_folder_lies_and_whatever_is_added(tmp_path):
    names = [f"{number}.jpg" for number in range(60)]
    touch(tmp_path / "here", *names)
    touch(tmp_path / "mounted/there", *names, "0 new.jpg")

    def split(folder):
        files = find_files([tmp_path / folder], {".jpg"}).files
        parts = [filter(Shard.parse(f"{index}/3").holds, files) for index in (1, 2, 3)]
        return [[file.relative for file in part if file.relative in names] for part in parts]

    assert split("here") == split("mounted/there")
    assert sorted(name for part in split("here") for name in part) == sorted(names)
    assert min(map(len, split("here"))) >= 10


@pytest.mark.parametrize("text", ["0/2", "3/2", "1", "a/b", "1/0"])
def test_a_bad_shard_is_refused(text):
    with pytest.raises(InvalidInputError, match="from 1 to N"):
        Shard.parse(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_path_lists_as_people_save_them(encoding):
    data = '\r\na b.jpg \r\n\r\n  \r\n"猫.png"\r\n'.encode(encoding)
    assert parse_path_list(data, "list") == [Path("a b.jpg"), Path("猫.png")]


def test_a_listed_name_is_found_in_either_spelling_of_its_accents(tmp_path):
    touch(tmp_path, "e\u0301.jpg")
    (path,) = parse_path_list(f"{tmp_path}/\xe9.jpg".encode(), "list")
    assert path.exists()


def test_a_null_separated_list_keeps_every_byte():
    paths = parse_path_list(b"two\nlines.jpg\0\xe9.jpg\0", "list", null_separated=True)
    assert list(map(os.fsencode, paths)) == [b"two\nlines.jpg", b"\xe9.jpg"]


def test_the_root_of_a_list_through_a_link_and_from_elsewhere(tmp_path, monkeypatch):
    touch(tmp_path, "real/2024/a.jpg", "other/b.jpg")
    (tmp_path / "link").symlink_to("real")
    for folder, relative in (("real", "2024/a.jpg"), ("other", "a.jpg")):
        monkeypatch.chdir(tmp_path / folder)
        (file,) = find_files([], {".jpg"}, listed=[tmp_path / "link/2024/a.jpg"]).files
        assert file.relative == relative


@pytest.mark.parametrize("name", ["Photos.photoslibrary", "A Previews.lrdata", "X.APP"])
def test_a_package_is_searched_only_if_it_is_named(tmp_path, name):
    touch(tmp_path, "a.jpg", f"{name}/originals/b.jpg")
    (tmp_path / "link").symlink_to(name)
    assert found(tmp_path) == ["a.jpg"]
    assert found(tmp_path / name) == ["originals/b.jpg"]
    listed = [tmp_path / "a.jpg", tmp_path / name / "originals/b.jpg", tmp_path / name]
    result = find_files([], {".jpg"}, listed=listed)
    assert (len(result.files), list(result.left_out)) == (1, [tmp_path / name])

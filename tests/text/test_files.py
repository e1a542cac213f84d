import pytest

from mlx_vischat.errors import InvalidInputError
from mlx_vischat.text.files import decode_text, read_text_file


@pytest.mark.parametrize("text", ["Describe it.\n\nCafé 🐈\n", "猫を 説明して\nください\n", ""])
@pytest.mark.parametrize(
    ("encoding", "mark"),
    [("utf-8", ""), *((e, "\ufeff") for e in ("utf-8", "utf-16-le", "utf-16-be"))],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_every_way_of_saving_gives_the_same_text(text, encoding, mark, line_end):
    assert decode_text((mark + text.replace("\n", line_end)).encode(encoding), "a.txt") == text


@pytest.mark.parametrize(
    "text", ["café", "é", "Größe,Preis\nä,5€\n", "un été à Noël", "“a” – b", "coding: cp1252 é"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_short_accented_text_is_not_taken_for_another_encoding(text, encoding):
    assert decode_text(text.encode(encoding), "a.txt") == text


@pytest.mark.parametrize(
    "data",
    [
        "no mark".encode("utf-16-le"),
        b"a cat\0on a mat",
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        b"a\x81\x8d",
        "Кошка сидит на окне.".encode("cp1251"),
    ],
)
def test_other_bytes_are_refused_by_name(data):
    with pytest.raises(InvalidInputError, match=r"a\.txt: not UTF-8"):
        decode_text(data, "a.txt")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InvalidInputError, match=r"gone\.txt: cannot be read"):
        read_text_file(tmp_path / "gone.txt")


@pytest.mark.parametrize("text", ["a → b", "ok ✅", "§ 3", "a·b", "N° 5", "€", "ÀÉÎ", "猫"])
def test_short_utf_8_is_never_taken_for_windows_1252(text):
    assert decode_text(text.encode(), "a.txt") == text


@pytest.mark.parametrize("text", ["", "a cat on a mat.", "café"])
def test_zeros_at_the_end_are_dropped(text):
    assert decode_text(text.encode() + bytes(3), "a.txt") == text

from pathlib import Path

import pytest

from mlx_vischat.caption.wording import Subject, Wording, read_prompt_file
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.text.reply.tidy import before_loop

PICTURE = Subject(Path("/photos/Rex/beach.{folder}.jpg"))


def caption_of(wording, reply, *, unfinished):
    text = wording.tidied(reply, PICTURE, unfinished=unfinished)
    return text and wording.framed(text, PICTURE)


def test_only_the_two_placeholders_are_filled_and_only_once():
    wording = Wording(prompt='{folder} in {name}, as {"a": 1} {0} {name.x}')
    assert wording.prompt_for(PICTURE) == 'Rex in beach.{folder}, as {"a": 1} {0} {name.x}'


@pytest.mark.parametrize(
    ("settings", "reply", "caption"),
    [
        ({}, " A dog\n\nruns.\x1b\n", "A dog runs."),
        ({"preset": "transcription"}, "OPEN\n9 to 5", "OPEN\n9 to 5"),
        ({"preset": "tags"}, "1. Dog\n- sand, dog, blue sea.", "Dog, sand, blue sea"),
        ({"prefix": "{folder},", "suffix": ", film"}, "a dog", "Rex, a dog, film"),
        ({"prefix": "sks ", "suffix": "v2"}, "A dog.", "sks A dog. v2"),
        ({"opening": "A photo of "}, " a dog.", "A photo of a dog."),
        ({}, "<think>Hm.</think>A dog.", "A dog."),
        ({}, "<|channel>thought\nHm.<channel|>A dog.", "A dog."),
        ({"prefix": "sks"}, "<think>Hm, and then", ""),
        ({"prefix": "sks", "opening": "A photo of"}, " \n", ""),
    ],
)
def test_a_reply_becomes_a_caption(settings, reply, caption):
    assert caption_of(Wording(**settings), reply, unfinished=False) == caption


@pytest.mark.parametrize(
    ("settings", "reply", "caption"),
    [
        ({}, "A dog runs. It is 3.5 years old and", "A dog runs."),
        ({}, 'It says "Stop!" Next to Dr. Li is', 'It says "Stop!"'),
        ({}, "犬が走る。空は", "犬が走る。"),
        ({}, "A dog runs along a", "A dog runs along a"),
        ({"prompt": "List."}, "1. A dog.\n2. A", "1. A dog."),
        ({"opening": "Rex."}, " He runs along", "Rex. He runs along"),
        ({"preset": "transcription"}, "ACME Inc.\nTea 2\nJam 3\nEg", "ACME Inc.\nTea 2\nJam 3"),
        ({"preset": "transcription"}, "ACME Inc.\nTea 2\n", "ACME Inc.\nTea 2"),
        ({"preset": "transcription"}, "Title\nIt rained. Then", "Title\nIt rained."),
        ({"preset": "tags"}, "dog, sand, bl", "dog, sand"),
    ],
)
def test_an_unfinished_reply_is_cut_at_its_last_sentence(settings, reply, caption):
    assert caption_of(Wording(**settings), reply, unfinished=True) == caption


@pytest.mark.parametrize(
    ("start", "loop", "kept"),
    [
        ("A dog runs. ", "The sky is wide. ", "A dog runs. The sky is wide."),
        ("A cat is red. ", "It is red. ", "A cat is red. It is red."),
        ("", "It is red. ", "It is red."),
        ("A dog", " and a hog", "A dog and a hog"),
        ("", "a", "a"),
    ],
)
def test_a_loop_is_cut_after_its_first_round(start, loop, kept):
    assert before_loop(start + (loop * 70)[:70]) == kept


@pytest.mark.parametrize("text", ["", "A very, very, very, very big dog.", "Contents" + "." * 70])
def test_ordinary_repetition_is_no_loop(text):
    assert before_loop(text) is None


def test_a_prompt_file_as_notepad_saves_it(tmp_path):
    (tmp_path / "p.txt").write_bytes("\r\nCafe\u0301. \r\n\r\nSay\xa0{name}.\r\n".encode("utf-16"))
    assert read_prompt_file(tmp_path / "p.txt") == "Caf\xe9.\nSay {name}."
    (tmp_path / "p.txt").write_text("\n")
    with pytest.raises(InvalidInputError, match="empty"):
        read_prompt_file(tmp_path / "p.txt")


@pytest.mark.parametrize("line", ["Flat white, large 3.50\n", "No. 5 tea, a pot  \n"])
def test_a_transcription_loops_only_after_many_equal_lines(line):
    assert before_loop("ACME Inc.\n" + line * 12, verbatim=True) is None
    reply = before_loop("ACME Inc.\n" + line * 20 + line[:4], verbatim=True)
    caption = caption_of(Wording("transcription"), reply, unfinished=True)
    assert caption == "ACME Inc.\n" + line.strip()

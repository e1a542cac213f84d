"""Caption, correct, tune, caption; and where `vischat tune` finds its examples."""

import json
from pathlib import Path

import pytest
from PIL import Image

from mlx_vischat.caption import generate
from mlx_vischat.caption.wording import PRESETS
from mlx_vischat.tuning import run
from support.adapters import seeded_factors, write_lora
from support.captioning import ScriptedModel
from support.engine import picture

NAMES = ("a", "b", "c", "d")


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for seed, name in enumerate(NAMES):
        Image.fromarray(picture(64, 64, seed)).save(f"photos/{name}.png")


@pytest.fixture
def model(pair_files):
    return "-m", pair_files("smolvlm")[0], "--max-image-tokens", 4


@pytest.fixture
def learnt(vischat, model, monkeypatch):
    """learnt(*arguments) gives the messages of each example that would be trained on."""

    def call(*arguments):
        found = []
        monkeypatch.setattr(run, "train", lambda _, examples, *__: found.extend(examples))
        code, _, call.log = vischat("tune", *arguments, "-o", "style.gguf", *model)
        assert code == 0, call.log
        return [
            [Path(part.source).name if hasattr(part, "source") else part for part in parts]
            for parts in ([p for m in one.messages for p in m.content] for one in found)
        ]

    return call


def caption(**outputs):
    replies = {f"{name}.png": {"text": f"Made for {name}."} for name in NAMES}
    ScriptedModel(replies).run("photos", **outputs)


def replace_in(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


def test_caption_correct_tune_caption(vischat, model, monkeypatch):
    caption()
    for name in "abc":
        Path(f"photos/{name}.txt").write_text("a cat\n")
    options = "--edited", "--prompt", "About {name}:", "--system", "Be brief.", "--epochs", 10
    code, out, log = vischat(
        "tune", "photos", "-o", "style.gguf", *options, "--learning-rate", 5e-3, *model
    )
    assert code == 0, log
    assert "Pictures to learn from: 3. Left out: 1 not edited." in log
    assert "Training 20/20 loss" in log and "held out" in log
    assert "wanted: a cat" in out and "after:  a cat\n" in out and "style.loss.svg" in out

    asked, request = [], generate.GenerateRequest
    monkeypatch.setattr(
        generate, "GenerateRequest", lambda m, *a, **k: asked.append(m) or request(m, *a, **k)
    )
    command = "caption", "photos/d.png", "--existing", "overwrite", "--lora", "style.gguf", *model
    assert vischat(*command)[0] == 0
    assert Path("photos/d.txt").read_text() == "a cat\n"
    vischat(*command, "--preset", "short", "--max-tokens", 4)
    assert [[message.content[-1] for message in messages] for messages in asked] == [
        ["Be brief.", "About d:"],
        [PRESETS["short"].prompt],
    ]
    code, _, log = vischat("tune", "photos", "-o", "style.gguf", *model)
    assert code == 1 and "--overwrite" in log


def test_an_addition_by_another_adapter_is_another_job(vischat, model):
    lora = write_lora(Path("a.gguf"), model[1], seeded_factors(model[1]))
    texts = []
    for flags in ([], ["--lora", lora], ["--lora", lora], ["--lora-scaled", f"{lora}:-1"]):
        vischat(
            "caption", "photos/a.png", "--existing", "append", "--max-tokens", 6, *flags, *model
        )
        texts.append(Path("photos/a.txt").read_text())
    assert len(texts[0]) < len(texts[1]) == len(texts[2]) < len(texts[3])


@pytest.mark.parametrize(
    ("outputs", "edited", "arguments"),
    [
        ({}, "photos/{}.txt", ["photos"]),
        ({"extension": ".cap"}, "photos/{}.cap", ["photos", "--extension", ".cap"]),
        ({"output_dir": "out"}, "out/{}.txt", ["photos", "--output-dir", "out"]),
        ({"xmp": True}, "photos/{}.png.xmp", ["photos", "--xmp"]),
        ({"jsonl": "photos/metadata.jsonl"}, "photos/metadata.jsonl", ["photos"]),
        ({"csv": "photos/list.csv"}, "photos/list.csv", ["photos"]),
        ({"csv": "list.csv", "column": "alt"}, "list.csv", ["list.csv", "--column", "alt"]),
        ({"jsonl": "photos/metadata.jsonl", "extension": "txt"}, "photos/{}.txt", ["photos"]),
    ],
)
def test_it_reads_what_captioning_writes(learnt, outputs, edited, arguments):
    caption(**outputs)
    for name in "ac":
        replace_in(edited.format(name), f"Made for {name}.", f"Mended {name}.")
    texts = {"a": "Mended a.", "b": "Made for b.", "c": "Mended c.", "d": "Made for d."}
    expected = [[f"{name}.png", PRESETS["short"].prompt, text] for name, text in texts.items()]
    assert learnt(*arguments) == expected
    assert learnt(*arguments, "--edited") == expected[::2]


def test_doubtful_captions_are_left_out_and_counted(learnt):
    Image.fromarray(picture()).save("photos/a.jpg")
    for name in "abc":
        Path(f"photos/{name}.txt").write_text("By hand.", "utf-16")
    assert [example[::2] for example in learnt("photos")] == [
        ["b.png", "By hand."],
        ["c.png", "By hand."],
    ]
    assert "2 sharing a caption file with another picture, 1 without a caption" in learnt.log


def test_it_reads_conversations(learnt):
    def asked(*parts):
        return {"role": "user", "content": [*parts, {"type": "text", "text": "Well?"}]}

    answer = {"role": "assistant", "content": "Yes."}
    rows = [
        {"messages": [asked({"type": "image", "image": "a.png"}), answer, asked(), answer]},
        {"messages": [asked({"type": "image"}), answer], "images": ["b.png"]},
    ]
    Path("photos/chats.jsonl").write_text("\r\n\r\n".join(map(json.dumps, rows)), "utf-8-sig")
    assert learnt("photos/chats.jsonl") == [
        ["a.png", "Well?", "Yes.", "Well?", "Yes."],
        ["b.png", "Well?", "Yes."],
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "not a JSON object"),
        ('{"messages": []}', '{"messages": [...]}'),
        ('{"messages": [{"role": "user", "content": "Hi"}]}', "no answer"),
        ('{"messages": [{"role": "robot", "content": "Hi"}]}', "role"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "names no file"),
        ('{"messages": [{"role": "user", "content": "Hi"}], "images": ["a.png"]}', "a.png"),
    ],
)
def test_a_bad_conversation_is_named_by_its_line(vischat, model, line, cause):
    good = [{"role": role, "content": "Hi"} for role in ("user", "assistant")]
    Path("chats.jsonl").write_text(json.dumps({"messages": good}) + f"\n{line}\n")
    code, _, log = vischat("tune", "chats.jsonl", "-o", "style.gguf", *model)
    assert code == 1 and "chats.jsonl, line 2" in log and cause in log


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["photos"], 1, "at least 2 examples"),
        (["elsewhere"], 1, "does not exist"),
        (["photos/a.png"], 1, "not a folder"),
        (["photos", "--prompt", "Mend {caption}"], 2, "{caption}"),
        (["photos", "--learning-rate", "0"], 2, "learning rate"),
        (["photos", "--lora", "a.gguf"], 2, "--lora"),
        (["photos", "--lora-scaled", "a.gguf"], 2, "FILE:SCALE"),
    ],
)
def test_wrong_usage_is_refused_before_a_model_is_loaded(vischat, arguments, code, cause):
    result = vischat("tune", *arguments, "-o", "style.gguf", "-m", "absent.gguf")
    assert result[0] == code and cause in result[2]
    assert [path.name for path in Path().iterdir()] == ["photos"]

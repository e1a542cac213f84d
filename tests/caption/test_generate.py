"""Captions from tiny pairs, through the Python iterator."""

import itertools

import pytest

import mlx_vischat as vc
from mlx_vischat.caption import generate
from mlx_vischat.caption.columns import TEXT
from mlx_vischat.caption.settings import RunSettings
from mlx_vischat.caption.wording import Subject
from mlx_vischat.engine.sampling import Sampler
from mlx_vischat.engine.scheduler import Scheduler
from support.captioning import make_pictures, snapshot
from support.engine import draw_of
from support.photos import SUBJECTS, photo_paths

FAMILIES = [
    *("gemma3", "gemma4e", "gemma4moe", "gemma4uv", "smolvlm"),
    *("qwen25vl", "qwen25omni", "qwen3vl", "qwen3vlmoe", "qwen3omni"),
]
NAMES = ["a.png", "a much longer name.png", "c.jpg", "d d.png", "e.webp"]
SHORT = vc.SamplingParams(max_tokens=8)


def replies(pair, paths, **settings):
    results = generate.describe(pair, RunSettings(**settings), map(Subject, paths))
    return {result.subject.path: result for result in results}


def text_of(result):
    return result.caption.texts[TEXT] if result.caption else ""


@pytest.mark.parametrize(
    ("name", "kernels"),
    [(name, "host") for name in FAMILIES]
    + [pytest.param(name, "mlx", marks=pytest.mark.slow) for name in FAMILIES],
)
def test_a_batch_gives_what_asking_one_at_a_time_gives(tiny, tmp_path, name, kernels):
    pair, paths = tiny(name, kernels, max_image_tokens=24), make_pictures(tmp_path, *NAMES)
    wording = vc.Wording(prompt="What is {name}?", system="Be brief.")
    # Stopping on common letters makes the replies end at different steps.
    params = vc.SamplingParams(max_tokens=8, stop=["e", "t"])
    batched = replies(pair, paths, wording=wording, params=params, batch_size=3)
    alone = [pair.ask(p, f"What is {p.stem}?", params, system="Be brief.") for p in paths]
    assert [text_of(batched[path]) for path in paths] == [
        wording.tidied(
            text, Subject(path), unfinished=bool(getattr(batched[path].caption, "flag", ""))
        )
        for text, path in zip(alone, paths, strict=True)
    ]
    assert len(set(alone)) > 1


def test_a_finished_caption_gives_its_place_to_the_next(tiny, tmp_path, monkeypatch):
    pair, sizes, plan = tiny("qwen3vl", max_image_tokens=24), [], Scheduler.plan
    monkeypatch.setattr(Scheduler, "plan", lambda *a: sizes.append(len(a[1])) or plan(*a))
    params = vc.SamplingParams(max_tokens=12, stop=["e", "t"])
    replies(pair, make_pictures(tmp_path, *NAMES), params=params, batch_size=2)
    assert sizes[0] == 2
    assert sizes == sorted(sizes, reverse=True)


def test_reading_runs_ahead_but_not_far(tiny, tmp_path, monkeypatch):
    pair, read = tiny("qwen3vl", max_image_tokens=24), []
    prepare = pair.embedder.prepare
    monkeypatch.setattr(pair.embedder, "prepare", lambda *a: read.append(a) or prepare(*a))
    paths = make_pictures(tmp_path, *(f"{number}.png" for number in range(30)))
    stream = generate.describe(pair, RunSettings(params=SHORT, batch_size=2), map(Subject, paths))
    next(stream)
    stream.close()
    assert 1 <= len(read) <= 6


def test_the_iterator_stores_flags_and_resumes(tiny, tmp_path):
    pair = tiny("qwen3vl", max_image_tokens=24)
    make_pictures(tmp_path, "a.png", "b.png")
    (tmp_path / "bad.jpg").write_text("No picture")
    settings = {"wording": vc.Wording(opening="A photo of", prefix="sks,"), "params": SHORT}
    results = {r.path.stem: r for r in vc.caption_pictures(pair, tmp_path, **settings)}
    assert "bad.jpg: not a picture" in results.pop("bad").error
    for stem, result in results.items():
        assert (result.status, result.flag) == ("captioned", "truncated")
        assert result.text.startswith("sks, A photo of")
        assert (tmp_path / f"{stem}.txt").read_text() == result.text + "\n"
    before = snapshot(tmp_path)
    again = [result.status for result in vc.caption_pictures(pair, str(tmp_path), **settings)]
    assert (again, snapshot(tmp_path)) == (["skipped", "skipped", "failed"], before)


def test_the_model_continues_the_opening(tiny, tmp_path):
    pair, paths = tiny("qwen3vl", max_image_tokens=24), make_pictures(tmp_path, "a.png")
    plain, opened = (
        text_of(replies(pair, paths, wording=vc.Wording(opening=opening), params=SHORT)[paths[0]])
        for opening in ("", "A photo of")
    )
    assert plain != opened.removeprefix("A photo of").strip()


def test_a_loop_ends_the_reply_early(tiny, tmp_path, monkeypatch):
    pair, draws = tiny("qwen3vl", max_image_tokens=24), []
    token = pair.model.tokenizer.token_id("a")
    monkeypatch.setattr(Sampler, "__call__", lambda _, x, *r: draws.append(1) or draw_of(token, x))
    (reply,) = replies(pair, make_pictures(tmp_path, "a.png")).values()
    assert (text_of(reply), reply.caption.flag) == ("a", "loop")
    assert len(draws) < vc.Wording().max_tokens


@pytest.mark.parametrize(("preset", "flag"), [("short", "loop"), ("transcription", "truncated")])
def test_a_transcription_may_repeat_a_line(tiny, tmp_path, monkeypatch, preset, flag):
    pair, line = tiny("qwen3vl", max_image_tokens=24), "abcdefghijklmnopqrstuvwxyz"
    tokens = itertools.cycle(map(pair.model.tokenizer.token_id, line))
    monkeypatch.setattr(Sampler, "__call__", lambda _, x, *rest: draw_of(next(tokens), x))
    settings = {"wording": vc.Wording(preset), "params": vc.SamplingParams(max_tokens=90)}
    (reply,) = replies(pair, make_pictures(tmp_path, "a.png"), **settings).values()
    assert reply.caption.flag == flag


def test_a_picture_beyond_the_context_fails_alone(tiny, tmp_path):
    pair = tiny("qwen3vl", max_image_tokens=24, context_length=200)
    long, short = make_pictures(tmp_path, "x y" * 60 + ".png", "b.png")
    results = replies(pair, [long, short], wording=vc.Wording(prompt="{name}" * 3), params=SHORT)
    assert "context" in results[long].error
    assert text_of(results[short])


@pytest.mark.real
def test_the_default_model_names_the_subjects_of_real_photographs(tmp_path):
    outputs = vc.Outputs(output_dir=tmp_path)
    results = list(
        vc.caption_pictures(vc.load(max_image_tokens=128), photo_paths(), outputs=outputs)
    )
    assert [(result.status, result.flag) for result in results] == [("captioned", "")] * 12
    missed = [
        r for r in results if not any(word in r.text.lower() for word in SUBJECTS[r.path.name])
    ]
    # It takes the slanted brick wall for a tiled floor.
    assert {result.path.name for result in missed} <= {"brick.png"}, missed

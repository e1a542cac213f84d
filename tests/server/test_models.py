"""Several models in one server, and the prompt cache on disk that outlives them."""

import gc
import random
import stat
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import mlx.core as mx
import pytest

import mlx_vischat as vc
from mlx_vischat.kernels import select_kernels
from mlx_vischat.server.models import ModelPool, ServedModel
from mlx_vischat.server.settings import Settings
from mlx_vischat.weights.gguf_file import GGUFFile
from support.live_server import live_server
from support.serving import (
    CHAT,
    call,
    chat_body,
    content,
    decision_body,
    long_chat,
    picture,
    send,
    user,
)

SYSTEM = {"role": "system", "content": " ".join(f"Rule {n}." for n in range(30))}


@pytest.fixture
def served(pair_files):
    """served(*families) gives models that are not loaded. `served.alive` has each load's pair."""

    def load(name, kernels):
        gc.collect()
        make.others_at_load.append(len(make.alive))
        pair = vc.load(*pair_files(name), kernels=kernels, dtype="float32", context_length=512)
        make.alive.add(pair.model.prompter)
        return pair

    def make(*names, kernels="host"):
        chosen = select_kernels(kernels, "float32")
        return [
            ServedModel(
                [*map(GGUFFile, pair_files(name))], chosen, partial(load, name, kernels), name, 512
            )
            for name in names
        ]

    make.alive, make.others_at_load = weakref.WeakSet(), []
    return make


def limit_memory(monkeypatch, models, count):
    """To what any `count` of the models need, and no more of them."""
    needs = sorted(model.needed_bytes for model in models)
    limit = sum(needs[-count:]) + 1000
    assert limit < sum(needs[: count + 1])
    monkeypatch.setenv("VISCHAT_MEMORY_GB", str(limit / 1e9))
    return limit


def loaded(url):
    return [entry["loaded"] for entry in call(url, "/v1/models").json["data"]]


def test_each_model_answers_to_its_name_and_loads_on_first_use(served, tiny):
    first, second = models = served("qwen3vl", "gemma3")
    alone = tiny("gemma3").complete([user("Hello")], vc.SamplingParams(max_tokens=4)).text
    with live_server(models) as url:
        props = call(url, f"/props?model={second.name}").json
        assert (props["model"], props["models"], props["vision"]) == (
            second.name,
            [first.name, second.name],
            True,
        )
        assert loaded(url) == [False, False]
        answer = call(url, CHAT, chat_body(model=second.name))
        assert (answer.json["model"], content(answer), loaded(url)) == (
            second.name,
            alone,
            [False, True],
        )
        assert call(url, CHAT, chat_body(model="any")).json["model"] == first.name
        for name in ("qwen3.5-4b", "org/repo:Q4_K_M", "other.gguf"):
            assert second.name in call(url, CHAT, chat_body(model=name)).refusal(404)
            call(url, "/decision", decision_body(model=name)).refusal(404)


def test_a_model_is_known_by_its_alias_and_its_hub_name(served, pair_files, tmp_path):
    other, model = served("gemma3", "qwen3vl")
    (path := tmp_path / "Qwen3.5-4B-Q4_K_M.gguf").symlink_to(model.files[0].path)
    model = ServedModel([GGUFFile(path)], model.kernels, model.load, str(path))
    pool = ModelPool([other, model], Settings())
    for name in ("qwen3.5-4b", "unsloth/Qwen3.5-4B-GGUF:q4_k_m", path.stem, path.name):
        assert pool.find(name) is model
    for name in ("qwen3.5-4b:Q8_0", "qwen3.5-9b"):
        with pytest.raises(Exception, match="not served"):
            pool.find(name)


def test_the_model_that_was_idle_longest_makes_room(served, monkeypatch):
    models = served("qwen3vl", "gemma3", "qwen25vl")
    for model in models:
        model.needed_bytes = 10**9
    limit_memory(monkeypatch, models, 2)
    with live_server(models) as url:
        for index in (0, 1, 0, 2):
            content(call(url, CHAT, chat_body(model=models[index].name)))
        assert loaded(url) == [True, False, True]
    assert served.others_at_load == [0, 1, 1]


def test_a_model_that_fails_to_load_leaves_the_others_working(served):
    good, bad = models = served("qwen3vl", "gemma3")
    bad.load = partial(vc.load, "/nowhere/gone.gguf")
    with live_server(models) as url:
        assert "gone.gguf" in call(url, CHAT, chat_body(model=bad.name)).refusal(500)
        assert content(call(url, CHAT, long_chat(4, model=good.name)))


@pytest.mark.slow
def test_concurrent_requests_to_models_that_do_not_both_fit(served, monkeypatch):
    models, rng = served("qwen35", "gemma3", kernels="mlx"), random.Random(0)
    bodies = [
        long_chat(6, *[picture(n)] * (n % 2), f"Question {n}", model=model.name)
        for model in models
        for n in range(4)
    ]
    with live_server(served("qwen35", "gemma3", kernels="mlx")) as url:
        solo = [content(call(url, CHAT, body)) for body in bodies]
    gc.collect()
    served.alive.clear()
    served.others_at_load.clear()
    limit, before = limit_memory(monkeypatch, models, 1), mx.get_active_memory()
    mx.reset_peak_memory()

    def ask(index, leaves):
        if leaves:
            send(url, CHAT, bodies[index]).close()
        else:
            assert content(call(url, CHAT, bodies[index])) == solo[index]

    picks = [rng.randrange(len(bodies)) for _ in range(40)]
    with live_server(models) as url, ThreadPoolExecutor(6) as clients:
        list(clients.map(ask, picks, [rng.random() < 0.15 for _ in picks]))
    assert len(served.others_at_load) > 1
    assert not any(served.others_at_load)
    assert 0 < mx.get_peak_memory() - before < limit


def ask_after_restart(pair, folder, question="Hello", key="a", **settings):
    """(the reply, its cached tokens, its prompt's tokens), from a server that has just started."""
    body = long_chat(
        8, messages=[SYSTEM, user(picture(1), question)], **settings.pop("options", {})
    )
    with live_server(pair, cache_dir=folder, **settings) as url:
        answer = call(url, CHAT, body, {"Authorization": f"Bearer {key}"})
    usage = answer.json["usage"]
    return content(answer), usage["prompt_tokens_details"]["cached_tokens"], usage["prompt_tokens"]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen35", {}),
        ("gemma4e", {}),
        pytest.param("qwen3vl", {}, marks=pytest.mark.slow),
        pytest.param("gemma3", {"kernels": "mlx", "dtype": "bfloat16"}, marks=pytest.mark.slow),
        pytest.param("qwen3vl", {"kernels": "mlx", "kv_bits": 8}, marks=pytest.mark.slow),
        pytest.param("qwen35", {"kernels": "mlx", "draft": "auto"}, marks=pytest.mark.slow),
    ],
)
def test_a_prompt_outlives_a_restart(tiny, tmp_path, family, options):
    pair = tiny(family, **options)
    reply, cached, tokens = ask_after_restart(pair, tmp_path)
    again, reused, _ = ask_after_restart(pair, tmp_path)
    assert (again, cached) == (reply, 0)
    assert reused > tokens - 40
    other, reused, _ = ask_after_restart(pair, tmp_path, "Something else?")
    assert other == ask_after_restart(pair, None, "Something else?")[0]
    assert reused > 64
    for path in tmp_path.rglob("*"):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077


@pytest.mark.slow
def test_entries_are_for_one_model_precision_and_key(tiny, tmp_path):
    pair = tiny("qwen3vl")
    ask_after_restart(pair, tmp_path, options={"cache_prompt": False})
    assert not list(tmp_path.glob("*/*"))
    ask_after_restart(pair, tmp_path)
    assert ask_after_restart(pair, tmp_path, key="b")[1] == 0
    for other in (tiny("qwen3vlmoe"), tiny("qwen3vl", kernels="mlx", dtype="float16")):
        assert ask_after_restart(other, tmp_path)[1] == 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pair.model, "adapter_key", "another")
        assert ask_after_restart(pair, tmp_path)[1] == 0


@pytest.mark.slow
def test_a_damaged_entry_is_a_miss_and_the_folder_is_bounded(pair, tmp_path):
    reply = ask_after_restart(pair, tmp_path)[0]
    (path,) = tmp_path.glob("*/*")
    whole, middle = path.read_bytes(), path.stat().st_size // 2
    for damaged in (b"", whole[:middle], whole[:middle] + bytes(64) + whole[middle + 64 :]):
        path.write_bytes(damaged)
        assert ask_after_restart(pair, tmp_path)[:2] == (reply, 0)
    for key in "bcd":
        ask_after_restart(pair, tmp_path, key=key, cache_dir_bytes=5 * middle)
    assert len(list(tmp_path.glob("*/*"))) == 2
    assert ask_after_restart(pair, tmp_path, key="d")[1] > 0

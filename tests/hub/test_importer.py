import signal
import subprocess
import sys

import numpy as np
import pytest
from gguf import TokenType, dequantize

from mlx_vischat.errors import ModelFileError, UnsupportedModelError
from mlx_vischat.hub.importer import convert, store
from mlx_vischat.hub.importer.store import import_checkpoint
from mlx_vischat.hub.resolve import resolve_decoder, resolve_mmproj, resolve_pair
from mlx_vischat.user_cache import cache_folder
from mlx_vischat.weights.gguf_file import GGUFFile
from support.tiny_checkpoint import (
    HEAD_DIM,
    TEMPLATE,
    checkpoint_tensors,
    edit_json,
    write_checkpoint,
)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VISCHAT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def checkpoint(tmp_path):
    return write_checkpoint(tmp_path / "tiny")


def values(file, name):
    return dequantize(file.tensors[name].data, file.tensors[name].type)


def contents(pair):
    return [path.read_bytes() for path in pair]


def leftovers(cache):
    return [path.name for path in cache.glob("imported/*") if path.name != ".lock"]


def start_import(checkpoint, setup):
    """An import in another process, which runs `setup` first."""
    code = (
        "import os, pathlib, resource, signal, sys\n"
        "from mlx_vischat.hub.importer import tensors\n"
        "from mlx_vischat.hub.importer.store import import_checkpoint\n"
        f"{setup}\n"
        "print(*import_checkpoint(pathlib.Path(sys.argv[1])))"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", code, checkpoint], text=True, **pipes)


def test_tensors_keep_their_values_in_the_converters_types(checkpoint):
    decoder, mmproj = map(GGUFFile, import_checkpoint(checkpoint))
    source = checkpoint_tensors()
    assert len(decoder.tensors) + len(mmproj.tensors) == len(source)
    for file, name, kind, origin in [
        (decoder, "output.weight", "F16", "lm_head.weight"),
        (decoder, "blk.0.attn_v.weight", "F16", "text_model.layers.0.self_attn.v_proj.weight"),
        (decoder, "blk.0.ffn_norm.weight", "F32", "post_attention_layernorm.weight"),
        (mmproj, "v.patch_embd.weight", "F32", "patch_embedding.weight"),
        (mmproj, "v.position_embd.weight", "F32", "position_embedding.weight"),
        (mmproj, "v.blk.0.attn_q.weight", "F16", "encoder.layers.0.self_attn.q_proj.weight"),
        (mmproj, "v.blk.0.ffn_up.bias", "F32", "fc1.bias"),
        (mmproj, "mm.model.fc.weight", "F16", "modality_projection.proj.weight"),
    ]:
        [expected] = [tensor for key, tensor in source.items() if key.endswith(origin)]
        assert file.tensors[name].type.name == kind
        np.testing.assert_array_equal(values(file, name), expected)


@pytest.mark.parametrize("letter", "qk")
def test_rows_that_rotate_together_become_neighbours(checkpoint, letter):
    source = checkpoint_tensors()[f"model.text_model.layers.0.self_attn.{letter}_proj.weight"]
    imported = values(GGUFFile(resolve_decoder(checkpoint)), f"blk.0.attn_{letter}.weight")
    before, after = source.reshape(-1, HEAD_DIM, 32), imported.reshape(-1, HEAD_DIM, 32)
    np.testing.assert_array_equal(after[:, 0::2], before[:, : HEAD_DIM // 2])
    np.testing.assert_array_equal(after[:, 1::2], before[:, HEAD_DIM // 2 :])


def test_vocabulary_and_settings(checkpoint, caplog):
    decoder, mmproj = (GGUFFile(path).metadata for path in import_checkpoint(checkpoint))
    tokens = zip(
        decoder["tokenizer.ggml.tokens"], decoder["tokenizer.ggml.token_type"], strict=True
    )
    assert list(tokens)[2:7] == [
        ("ab", TokenType.NORMAL),
        ("<end_of_utterance>", TokenType.CONTROL),
        ("<|im_start|>", TokenType.CONTROL),
        ("<think>", TokenType.USER_DEFINED),
        ("[PAD6]", TokenType.UNUSED),
    ]
    assert decoder["tokenizer.ggml.merges"] == ["a b"]
    assert decoder["tokenizer.ggml.eos_token_id"] == 3
    assert "tokenizer.ggml.padding_token_id" not in decoder
    assert decoder["tokenizer.chat_template"] == TEMPLATE
    assert decoder["llama.rope.freq_base"] == 1000
    assert mmproj["clip.vision.image_mean"].tolist() == [0.5, 0.25, 0.125]
    assert mmproj["clip.vision.preproc_image_size"] == 64
    assert not caplog.records


@pytest.mark.parametrize("saved", [{"shards": 3}, {"dtype": "F32"}, {"dtype": "F16"}, {}])
def test_bytes_do_not_depend_on_name_sharding_or_storage_type(checkpoint, tmp_path, saved):
    other = write_checkpoint(tmp_path / "another name", **saved)
    assert contents(import_checkpoint(other)) == contents(import_checkpoint(checkpoint))


def test_a_checkpoint_saved_by_transformers_5_gives_the_same_bytes(checkpoint):
    expected = contents(import_checkpoint(checkpoint))

    def nest_rope(config):
        theta = config["text_config"].pop("rope_theta")
        config["text_config"]["rope_parameters"] = {"rope_type": "default", "rope_theta": theta}

    edit_json(checkpoint / "config.json", nest_rope)
    edit_json(
        checkpoint / "tokenizer.json", lambda t: t.update(pre_tokenizer={"type": "ByteLevel"})
    )
    old = checkpoint / "preprocessor_config.json"
    (checkpoint / "processor_config.json").write_text(f'{{"image_processor": {old.read_text()}}}')
    (checkpoint / "chat_template.jinja").write_text(TEMPLATE)
    old.unlink()
    (checkpoint / "chat_template.json").unlink()
    assert contents(import_checkpoint(checkpoint)) == expected


def test_granite_doclings_tokenizer_is_known_by_its_numbers_and_tags(checkpoint):
    def join_digits(tokenizer):
        tokenizer["pre_tokenizer"] = {"type": "ByteLevel"}
        tokenizer["model"]["vocab"]["12"] = 6

    edit_json(checkpoint / "tokenizer.json", join_digits)
    with pytest.raises(UnsupportedModelError, match="tokenizer is neither"):
        import_checkpoint(checkpoint)
    tag = {"id": 7, "content": "<doctag>", "special": True}
    edit_json(checkpoint / "tokenizer.json", lambda t: t["added_tokens"].append(tag))
    assert (
        GGUFFile(import_checkpoint(checkpoint)[0]).text("tokenizer.ggml.pre") == "granite-docling"
    )


def test_only_a_tied_checkpoint_may_lack_its_output_matrix(tmp_path):
    tensors = checkpoint_tensors()
    del tensors["lm_head.weight"]
    folder = write_checkpoint(tmp_path / "tied", tensors)
    with pytest.raises(UnsupportedModelError, match="lacks the tensor lm_head"):
        import_checkpoint(folder)
    edit_json(folder / "config.json", lambda config: config.update(tie_word_embeddings=True))
    assert "output.weight" not in GGUFFile(resolve_decoder(folder)).tensors


def test_it_converts_once_whichever_way_it_is_named(checkpoint, capsys):
    files = resolve_pair(checkpoint)
    assert resolve_pair(checkpoint / "model.safetensors") == files
    assert (resolve_decoder(checkpoint), resolve_mmproj(checkpoint)) == (
        files.decoder,
        files.mmproj,
    )
    output = capsys.readouterr()
    assert (output.out, output.err.count("Importing")) == ("", 1)


@pytest.mark.parametrize("remembered", [False, True])
def test_new_weights_under_the_old_name_are_imported_again(checkpoint, monkeypatch, remembered):
    if remembered:
        monkeypatch.setattr(store, "_ALWAYS_HASHED_BYTES", 1000)
    before = contents(import_checkpoint(checkpoint))
    write_checkpoint(checkpoint, checkpoint_tensors(seed=1))
    assert contents(import_checkpoint(checkpoint))[0] != before[0]


def test_a_damaged_import_is_made_again(checkpoint):
    pair = import_checkpoint(checkpoint)
    expected = contents(pair)
    pair[1].write_bytes(expected[1][:-100])
    assert contents(import_checkpoint(checkpoint)) == expected


def test_an_older_format_is_replaced_and_a_newer_one_refused(checkpoint, monkeypatch):
    import_checkpoint(checkpoint)
    newer = convert.FORMAT_VERSION + 1
    with monkeypatch.context() as upgrade:
        upgrade.setattr(convert, "FORMAT_VERSION", newer)
        upgrade.setattr(store, "FORMAT_VERSION", newer)
        assert GGUFFile(resolve_decoder(checkpoint)).metadata[convert.VERSION_KEY] == newer
    with pytest.raises(UnsupportedModelError, match="newer mlx-vischat"):
        import_checkpoint(checkpoint)


def test_a_kill_leaves_nothing_that_looks_finished(checkpoint, cache):
    process = start_import(
        checkpoint,
        "convert = tensors.PlannedTensor.convert\n"
        "tensors.PlannedTensor.convert = lambda tensor: "
        "os.kill(os.getpid(), signal.SIGKILL) if tensor.name[0] == 'v' else convert(tensor)",
    )
    process.communicate()
    assert (process.returncode, leftovers(cache)) == (-signal.SIGKILL, [".partial"])
    files = resolve_pair(checkpoint)
    assert leftovers(cache) == [files.mmproj.parent.name]


def test_running_out_of_room_is_explained_and_cleaned_up(checkpoint, cache):
    process = start_import(checkpoint, "resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))")
    last_line = process.communicate()[1].splitlines()[-1]
    assert "ModelFileError" in last_line and "VISCHAT_CACHE" in last_line
    assert leftovers(cache) == []


def test_a_second_process_waits_and_reuses_the_import(checkpoint):
    pause = (
        "convert = tensors.PlannedTensor.convert\n"
        "tensors.PlannedTensor.convert = lambda tensor: (sys.stdin.read(), convert(tensor))[1]"
    )
    first = start_import(checkpoint, pause)
    assert first.stderr.readline().startswith("Importing")
    second = start_import(checkpoint, "")
    assert second.stderr.readline().startswith("Waiting")
    paths = first.communicate()[0]
    assert paths and second.communicate() == (paths, "")


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", lambda c: c.update(model_type="qwen3_vl"), "'qwen3_vl'.*GGUF"),
        ("config.json", lambda c: c.update(quantization={"bits": 4}), "quantised"),
        ("config.json", lambda c: c["text_config"].update(rope_scaling={"type": "yarn"}), "yarn"),
        ("config.json", lambda c: c["text_config"].update(num_hidden_layers=10**9), "layers.1"),
        ("tokenizer.json", lambda t: t.update(pre_tokenizer={"type": "Metaspace"}), "tokenizer"),
    ],
)
def test_other_kinds_of_checkpoint_are_refused(checkpoint, file, change, message):
    edit_json(checkpoint / file, change)
    with pytest.raises(UnsupportedModelError, match=message):
        resolve_pair(checkpoint)


@pytest.mark.parametrize(
    ("extra", "dtype", "message"),
    [
        ({"model.lora_A.weight": np.ones(2)}, "F32", "unknown tensor model.lora_A"),
        ({"lm_head.weight": np.full((8, 32), 1e6)}, "F32", "too large for F16"),
        ({}, "U32", "as uint32"),
    ],
)
def test_weights_that_an_import_would_lose_are_refused(tmp_path, cache, extra, dtype, message):
    folder = write_checkpoint(tmp_path / "odd", checkpoint_tensors() | extra, dtype=dtype)
    with pytest.raises(UnsupportedModelError, match=message):
        resolve_pair(folder)
    assert leftovers(cache) == []


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], "cut off"),
        ("model.safetensors", lambda data: b"", "cut off"),
        ("model.safetensors", lambda data: b"\xff" * 8 + data[8:], "cut off or corrupt"),
        ("model.safetensors", lambda data: b"version https://git-lfs", "git lfs pull"),
        (
            "model.safetensors",
            lambda data: data.replace(b"[8, 32]", b"[9, 32]"),
            "cut off or corrupt",
        ),
        ("config.json", lambda data: data[:50], "corrupt"),
        ("config.json", lambda data: data.replace(b": 48", b": 40"), "calls for"),
        ("config.json", lambda data: data.replace(b": 4,", b": 0,"), "num_attention_heads is 0"),
        ("tokenizer.json", lambda data: data.replace(b'"id": 5', b'"id": 8'), "token ids"),
        ("tokenizer.json", lambda data: b"{}", "corrupt"),
        ("chat_template.json", lambda data: data[:9], "corrupt"),
        ("preprocessor_config.json", lambda data: b"[]", "corrupt"),
    ],
)
def test_damage_is_blamed_on_its_file(checkpoint, file, damage, message):
    (checkpoint / file).write_bytes(damage((checkpoint / file).read_bytes()))
    with pytest.raises(ModelFileError, match=message) as caught:
        resolve_pair(checkpoint)
    assert file in str(caught.value)


@pytest.mark.parametrize(
    "file", ["model-00002-of-00002.safetensors", "tokenizer.json", "preprocessor_config.json"]
)
def test_a_missing_file_is_named(tmp_path, file):
    folder = write_checkpoint(tmp_path / "sharded", shards=2)
    (folder / file).unlink()
    with pytest.raises(ModelFileError, match=f"{file} is missing"):
        resolve_pair(folder)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.delenv("VISCHAT_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def test_the_default_cache_is_the_platforms(home):
    expected = "Library/Caches" if sys.platform == "darwin" else ".cache"
    assert cache_folder() == home / expected / "mlx-vischat"


@pytest.mark.parametrize(
    ("platform", "xdg", "used"),
    [("darwin", "{}/x", "Library/Caches"), ("linux", "{}/x", "x"), ("linux", "~/x", "x")],
)
def test_imports_are_found_where_the_first_release_put_them(home, monkeypatch, platform, xdg, used):
    (home / used / "mlx-vischat" / "imported").mkdir(parents=True)
    monkeypatch.setenv("XDG_CACHE_HOME", xdg.format(home))
    monkeypatch.setattr(sys, "platform", platform)
    assert cache_folder() == home / used / "mlx-vischat"

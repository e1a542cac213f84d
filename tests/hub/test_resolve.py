import pytest

from mlx_vischat.errors import (
    InvalidInputError,
    ModelFileError,
    ModelNotFoundError,
    PairMismatchError,
)
from mlx_vischat.hub.resolve import ModelFiles, resolve_decoder, resolve_mmproj, resolve_pair
from support.pair_stubs import audio_mmproj_stub, decoder_stub, mmproj_stub, write_stub


@pytest.fixture
def pair(tmp_path):
    """Nothing in their names says that they belong together, or which is which."""
    return ModelFiles(decoder_stub(tmp_path / "one.GGUF"), mmproj_stub(tmp_path / "two.Gguf"))


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-40])


def test_every_way_to_name_a_local_pair(pair, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for name in (pair.decoder, tmp_path, f"{tmp_path}/", "~", "~/one.GGUF", ".", "one.GGUF"):
        assert resolve_pair(name) == pair
        assert resolve_pair(name, "~/two.Gguf") == resolve_pair(name, "~") == pair
        assert resolve_decoder(name) == pair.decoder
    assert resolve_mmproj("~") == resolve_mmproj(pair.mmproj) == pair.mmproj


def test_clutter_beside_the_pair_does_no_harm(pair, tmp_path):
    (tmp_path / "._one.GGUF").write_bytes(pair.decoder.read_bytes())
    (tmp_path / "empty.gguf").touch()
    (tmp_path / "folder.gguf").mkdir()
    (tmp_path / "dangling.gguf").symlink_to("nowhere")
    (tmp_path / "model.safetensors").touch()
    cut_off(mmproj_stub(tmp_path / "mmproj-one.gguf"))
    decoder_stub(tmp_path / "text-only-Q4_K_M.gguf", "llama")
    write_stub(tmp_path / "lora.gguf", "gemma3", {}, {"blk.0.attn_q.weight.lora_a": (2, 64)})
    mmproj_stub(tmp_path / "mmproj-wider.gguf", width=128)
    mmproj_stub(tmp_path / "mmproj-unknown.gguf", "cogvlm")
    audio_mmproj_stub(tmp_path / "mmproj-audio.gguf")
    assert resolve_pair(tmp_path) == resolve_pair(pair.decoder) == pair


def test_names_do_not_outvote_metadata(tmp_path):
    decoder = decoder_stub(tmp_path / "mmproj-a.gguf")
    mmproj_stub(tmp_path / "mmproj-a-F16.gguf", "gemma4v")
    mmproj = mmproj_stub(tmp_path / "b.gguf")
    assert resolve_pair(tmp_path) == ModelFiles(decoder, mmproj)


def test_two_pairs_in_one_folder(pair, tmp_path):
    other = ModelFiles(
        decoder_stub(tmp_path / "qwen.gguf", "qwen3vl"),
        mmproj_stub(tmp_path / "mmproj.gguf", "qwen3vl_merger"),
    )
    for files in (pair, other):
        assert resolve_pair(files.decoder) == resolve_pair(tmp_path, files.mmproj) == files
    with pytest.raises(ModelNotFoundError, match=r"several models.*\n.*one\.GGUF\n.*qwen\.gguf"):
        resolve_pair(tmp_path)
    with pytest.raises(ModelNotFoundError, match=r"several models.*\n.*mmproj\.gguf\n.*two\.Gguf"):
        resolve_mmproj(tmp_path)


def test_one_projector_at_several_precisions_is_not_doubt(tmp_path):
    decoder = decoder_stub(tmp_path / "model.gguf")
    kinds = ["F16", "BF16", "F32", "Q8_0", "Q4_0"]
    files = [mmproj_stub(tmp_path / f"{9 - i}.gguf", kind=kind) for i, kind in enumerate(kinds)]
    for preferred in files:
        assert resolve_pair(decoder).mmproj == resolve_mmproj(tmp_path) == preferred
        preferred.unlink()


@pytest.mark.parametrize("general", [None, {"name": "Same"}])
@pytest.mark.parametrize("kind", ["F16", "Q8_0"])
def test_two_projectors_of_one_shape_are_doubt(tmp_path, general, kind):
    decoder = decoder_stub(tmp_path / "a.gguf", general=general)
    mmproj_stub(tmp_path / "mmproj-a.gguf", general=general, kind="F16")
    mmproj_stub(tmp_path / "mmproj-b.gguf", general=general, kind=kind, seed=1)
    with pytest.raises(ModelNotFoundError, match=r"--mmproj.*\n.*mmproj-a\.gguf\n.*mmproj-b\.gguf"):
        resolve_pair(decoder)


@pytest.mark.parametrize(
    ("ours", "its", "theirs"),
    [
        ({"name": "Gemma-3-4B-It"}, {"name": "Gemma 3 4b It"}, {"name": "Medgemma 4b It"}),
        ({"name": "Tuned", "basename": "gemma"}, {"basename": "gemma"}, {"basename": "med"}),
        (
            {"name": "Model", "basename": "gemma", "finetune": "it"},
            {"name": "Model", "basename": "gemma", "finetune": "it"},
            {"name": "Model", "basename": "gemma", "finetune": "pt"},
        ),
    ],
)
def test_general_metadata_settles_it(tmp_path, ours, its, theirs):
    decoder = decoder_stub(tmp_path / "a.gguf", general=ours)
    mmproj_stub(tmp_path / "mmproj-a.gguf", general=theirs, kind="F16")
    right = mmproj_stub(tmp_path / "mmproj-b.gguf", general=its, kind="Q8_0", seed=1)
    assert resolve_pair(decoder).mmproj == right


def test_quants_in_subfolders_and_shards(tmp_path):
    small = decoder_stub(tmp_path / "Q4_K_M" / "m-Q4_K_M.gguf", split=1)
    large = decoder_stub(tmp_path / "bf16" / "m-bf16.gguf", split=1)
    middle = decoder_stub(tmp_path / "m-Q8_0.gguf")
    mmproj = mmproj_stub(tmp_path / "mmproj-F16.gguf")
    for name, decoder in [
        (tmp_path, small),
        (f"{tmp_path}:BF16", large),
        (f"{tmp_path}:q8_0", middle),
        (large.parent, large),
        (small.with_name("m-Q4_K_M-00002-of-00002.gguf"), small),
    ]:
        assert resolve_pair(name) == ModelFiles(decoder, mmproj)
    assert resolve_mmproj(large.parent) == resolve_mmproj(f"{tmp_path}:Q8_0") == mmproj
    with pytest.raises(ModelNotFoundError, match=r"no 'Q2_K'.*BF16, Q4_K_M, Q8_0"):
        resolve_pair(f"{tmp_path}:Q2_K")


def test_two_models_at_different_quants_are_doubt(tmp_path):
    decoder_stub(tmp_path / "gemma-Q4_K_M.gguf")
    medical = decoder_stub(tmp_path / "medgemma-Q8_0.gguf")
    with pytest.raises(ModelNotFoundError, match="several models"):
        resolve_pair(tmp_path)
    assert resolve_decoder(f"{tmp_path}:Q8_0") == medical


def test_links_are_not_followed_away_from_their_siblings(tmp_path):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    (snapshot / "a.gguf").symlink_to(decoder_stub(tmp_path / "blobs" / "0a1b"))
    (snapshot / "b.gguf").symlink_to(mmproj_stub(tmp_path / "blobs" / "2c3d"))
    assert resolve_pair(snapshot / "a.gguf") == ModelFiles(snapshot / "a.gguf", snapshot / "b.gguf")


def test_the_nearest_mmproj_wins(tmp_path):
    decoder = decoder_stub(tmp_path / "m-Q4_0" / "m.gguf")
    places = ["m-Q4_0/a.gguf", "m-Q4_0/mmproj/b.gguf", "c.gguf"]
    for nearest in [mmproj_stub(tmp_path / name, seed=seed) for seed, name in enumerate(places)]:
        assert resolve_pair(decoder).mmproj == nearest
        nearest.unlink()


def test_a_cut_off_mmproj_does_not_pass_for_a_text_only_model(pair):
    cut_off(pair.mmproj)
    with pytest.raises(ModelFileError, match=r"two\.Gguf is cut off"):
        resolve_pair(pair.decoder)


def test_a_decoder_alone_is_text_only(tmp_path):
    decoder = decoder_stub(tmp_path / "alone" / "model.gguf")
    mmproj_stub(tmp_path / "mmproj-of-a-neighbour.gguf")
    assert resolve_pair(decoder) == resolve_pair(decoder.parent) == ModelFiles(decoder, None)
    with pytest.raises(ModelNotFoundError, match="no GGUF mmproj"):
        resolve_pair(decoder, decoder.parent)


def test_an_mmproj_that_does_not_fit_is_an_error(tmp_path):
    decoder = decoder_stub(tmp_path / "model.gguf")
    mmproj = mmproj_stub(tmp_path / "mmproj.gguf", width=32)
    for arguments in ([decoder], [tmp_path], [decoder, mmproj]):
        with pytest.raises(PairMismatchError, match=r"mmproj\.gguf.*rows 32 wide"):
            resolve_pair(*arguments)
    assert resolve_decoder(tmp_path) == decoder


@pytest.mark.parametrize("name", ["model.gguf", "mmproj.gguf"])
def test_a_cut_off_half_is_reported_as_such(tmp_path, name):
    decoder_stub(tmp_path / "model.gguf")
    mmproj_stub(tmp_path / "mmproj.gguf")
    cut_off(tmp_path / name)
    with pytest.raises(ModelFileError, match=f"{name} is cut off"):
        resolve_pair(tmp_path)


def test_an_unrelated_decoder_does_not_stand_in_for_a_cut_off_one(pair, tmp_path):
    decoder_stub(tmp_path / "text-only.gguf", "llama")
    cut_off(pair.decoder)
    with pytest.raises(PairMismatchError, match=r"one\.GGUF is cut off"):
        resolve_pair(tmp_path)


def test_swapped_files(pair):
    for call in (
        lambda: resolve_pair(pair.mmproj, pair.decoder),
        lambda: resolve_pair(pair.mmproj),
        lambda: resolve_decoder(pair.mmproj),
        lambda: resolve_mmproj(pair.decoder),
    ):
        with pytest.raises(PairMismatchError, match="swapped"):
            call()


@pytest.mark.parametrize("name", ["", "  ", 7, b"model.gguf"])
def test_what_is_no_name_at_all(name):
    with pytest.raises(InvalidInputError, match="model is"):
        resolve_pair(name)


def test_an_empty_folder(tmp_path):
    with pytest.raises(ModelNotFoundError, match="holds no GGUF decoder"):
        resolve_pair(tmp_path)

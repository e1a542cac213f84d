import pytest

from mlx_vischat.errors import PairMismatchError
from mlx_vischat.hub.pairing import check_pair, pair_problem
from mlx_vischat.vision.families import is_mmproj, projector_type
from mlx_vischat.weights.gguf_file import GGUFFile
from support.pair_stubs import TOWER_WIDTH, audio_mmproj_stub, decoder_stub, mmproj_stub

FAMILIES = [
    ("gemma3", "gemma3"),
    ("gemma4", "gemma4v"),
    ("gemma4", "gemma4uv"),
    ("llama", "idefics3"),
    ("qwen2vl", "qwen2.5vl_merger"),
    ("qwen2vl", "qwen2.5o"),
    ("qwen3vl", "qwen3vl_merger"),
    ("qwen3vlmoe", "qwen3vl_merger"),
    ("qwen35", "qwen3vl_merger"),
]


@pytest.fixture
def decoder(tmp_path):
    names = (tmp_path / f"decoder{index}.gguf" for index in range(9))
    return lambda *args, **options: GGUFFile(decoder_stub(next(names), *args, **options))


@pytest.fixture
def mmproj(tmp_path):
    return lambda *args, **options: GGUFFile(mmproj_stub(tmp_path / "eyes.gguf", *args, **options))


@pytest.mark.parametrize(("architecture", "projector"), FAMILIES)
def test_a_projector_fits_only_its_architecture_and_width(decoder, mmproj, architecture, projector):
    eyes, right = mmproj(projector), decoder(architecture)
    assert (is_mmproj(eyes), is_mmproj(right), projector_type(eyes)) == (True, False, projector)
    assert pair_problem(right, eyes) is None
    assert "rows 64 wide" in pair_problem(decoder(architecture, TOWER_WIDTH), eyes)
    assert "'phi3'" in pair_problem(decoder("phi3"), eyes)


def test_deepstack_widens_both_sides(decoder, mmproj):
    eyes = mmproj("qwen3vl_merger", deepstack=3)
    assert pair_problem(decoder("qwen3vl", deepstack=3), eyes) is None
    assert "256 wide, and the decoder takes 64" in pair_problem(decoder("qwen3vlmoe"), eyes)
    assert "192 (64 x 3, with deepstack)" in pair_problem(decoder("qwen3vl", deepstack=2), eyes)


def test_files_in_the_wrong_roles(decoder, mmproj, tmp_path):
    text, eyes = decoder(), mmproj()
    assert "swapped" in pair_problem(eyes, text)
    assert "both are mmproj" in pair_problem(eyes, eyes)
    assert "neither" in pair_problem(text, text)
    assert "audio only" in pair_problem(text, GGUFFile(audio_mmproj_stub(tmp_path / "ears.gguf")))


def test_an_unknown_projector_is_left_to_the_loader(decoder, mmproj):
    assert pair_problem(decoder("llama"), mmproj("cogvlm")) is None


def test_the_error_names_both_files_and_the_cause(decoder, mmproj):
    with pytest.raises(PairMismatchError, match=r"decoder0\.gguf.*eyes\.gguf.*64 wide.*takes 32"):
        check_pair(decoder(width=32), mmproj())

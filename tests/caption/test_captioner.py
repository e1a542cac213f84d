import pickle

import numpy as np
import pytest
from PIL import Image

import mlx_vischat as vc
from support.captioning import make_pictures

SHORT = vc.SamplingParams(max_tokens=6)


@pytest.fixture
def captioner(pair_files):
    def make(**options):
        model = pair_files("qwen3vl")[0]
        return vc.Captioner(model, max_image_tokens=24, **{"params": SHORT} | options)

    return make


def test_every_form_of_a_picture_gives_its_caption_and_a_bad_one_an_error(captioner, tmp_path):
    a, b = make_pictures(tmp_path, "a.png", "b.png")
    data = a.read_bytes()
    forms = [a, np.str_(a), data, Image.open(a), np.asarray(Image.open(a)), {"bytes": data}]
    batch = {"photo": [*forms, b, b"no picture", None], "id": list(range(9))}
    result = captioner(column="photo", batch_size=3)(batch)
    assert list(result) == ["photo", "id", "text", "text_flag", "error"]
    assert result["text"] == [result["text"][0]] * 6 + [result["text"][6], "", ""]
    assert "" != result["text"][0] != result["text"][6]
    assert list(map(bool, result["error"])) == [False] * 7 + [True] * 2
    assert result["text_flag"][0] == "truncated"


def test_it_loads_on_first_use_and_pickles_small_afterwards(captioner, tmp_path):
    batch = {"image": make_pictures(tmp_path, "a.png")}
    with pytest.raises(vc.ModelNotFoundError):
        pickle.loads(pickle.dumps(vc.Captioner("missing.gguf")))(batch)
    used = captioner(wording=vc.Wording(prefix="{name}:"))
    result = used(batch)
    assert result["text"][0].startswith("a: ")
    assert len(pickle.dumps(used)) < 4000
    assert pickle.loads(pickle.dumps(used))(batch) == result


def test_a_schemas_properties_are_columns(captioner, tmp_path):
    schema = {"type": "object", "properties": {"wild": {"type": "boolean"}}, "required": ["wild"]}
    wording = vc.Wording(schema=schema | {"additionalProperties": False})
    batch = {"image": [*make_pictures(tmp_path, "a.png"), "gone.png"]}
    assert captioner(wording=wording, params=None)(batch)["wild"] in ([True, None], [False, None])


@pytest.mark.parametrize("batch", [{"photo": []}, {"image": "a.png"}])
def test_a_row_or_a_wrong_column_is_refused(captioner, batch):
    with pytest.raises(vc.InvalidInputError, match="batched=True"):
        captioner()(batch)


@pytest.mark.parametrize("name", ["image", "error"])
def test_a_schema_takes_no_column_that_is_in_use(captioner, name):
    with pytest.raises(vc.InvalidInputError, match=name):
        captioner(wording=vc.Wording(schema={"type": "object", "properties": {name: {}}}))

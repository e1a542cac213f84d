import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_vischat.errors import InvalidInputError, ModelFileError, UnsupportedModelError
from mlx_vischat.text.message import Markup, Plain
from mlx_vischat.text.tokenizer.tokenizer import Tokenizer
from support.vocabularies import BYTE_TOKENS, FAMILIES, ODD_CASES, qwen_like, vocabulary

TOKENIZERS = {name: Tokenizer(build(), name) for name, build in FAMILIES.items()}
STEERING = {
    "gemma3": ["<eos>", "<end_of_turn>", "<start_of_image>", "<unk>", "<unused0>"],
    "gemma4": ["<eos>", "<turn|>", "<|channel>", "<channel|>", "<|tool_response>"],
    "qwen": ["<|im_end|>", "<think>", "</think>", "<tool_call>", "<|fim_pad|>"],
}
each_family = pytest.mark.parametrize("family", FAMILIES)


def spelled(tokenizer, tokens):
    return [tokenizer.text_of(token) for token in tokens]


@pytest.mark.parametrize("case", ODD_CASES)
def test_odd_vocabularies_encode_as_in_llama_cpp(case):
    metadata, text, expected = ODD_CASES[case]
    tokenizer = Tokenizer(metadata, "odd.gguf")
    assert spelled(tokenizer, tokenizer.encode(text)) == expected


@each_family
@given(text=st.text(st.characters(exclude_characters="▁", exclude_categories=["Cs"])))
def test_any_text_survives_a_round_trip(family, text):
    tokenizer = TOKENIZERS[family]
    assert tokenizer.decode(tokenizer.encode_fragments([Plain(text)])) == text


@each_family
def test_lone_surrogates_and_nul_are_encoded(family):
    tokenizer = TOKENIZERS[family]
    assert tokenizer.decode(tokenizer.encode("a\ud800\0b\udc80")) == "a\ufffd\0b\ufffd"


@each_family
def test_steering_tokens_come_only_from_within_one_markup(family):
    tokenizer = TOKENIZERS[family]
    for text in STEERING[family]:
        token = tokenizer.token_id(text)
        assert tokenizer.encode_fragments([Markup(text)]) == [token]
        for fragments in (
            [Plain(text)],
            [Markup(text[:2]), Plain(text[2:])],
            [Plain(text[:-1]), Markup(text[-1])],
            [Markup(text[:2]), Plain(""), Markup(text[2:])],
        ):
            tokens = tokenizer.encode_fragments(fragments)
            assert token not in tokens
            assert tokenizer.decode(tokens) == text


@each_family
@given(texts=st.lists(st.lists(st.sampled_from([*"ab \né", "<b>"])).map("".join), min_size=2))
def test_harmless_fragments_encode_as_their_joined_text(family, texts):
    tokenizer = TOKENIZERS[family]
    fragments = [
        Plain(text) if index % 2 else Markup(text + STEERING[family][0] + text)
        for index, text in enumerate(texts)
    ]
    joined = "".join(fragment.text for fragment in fragments)
    assert tokenizer.encode_fragments(fragments) == tokenizer.encode(joined, special=True)


def test_control_tokens_are_parsed_and_shown_only_on_request():
    tokenizer = TOKENIZERS["qwen"]
    tokens = tokenizer.encode("a<|im_end|>", special=True)
    assert spelled(tokenizer, tokens) == ["a", "<|im_end|>"]
    assert tokens[1] not in tokenizer.encode("a<|im_end|>")
    assert tokenizer.decode(tokens) == "a"
    assert tokenizer.decode(tokens, special=True) == "a<|im_end|>"


@pytest.mark.parametrize(
    ("family", "stops", "adds_bos"),
    [
        ("gemma3", {"<eos>", "<end_of_turn>"}, True),
        ("gemma4", {"<eos>", "<turn|>", "<|tool_response>"}, True),
        ("qwen", {"<|endoftext|>", "<|im_end|>", "<|fim_pad|>"}, False),
    ],
)
def test_stop_tokens_and_bos(family, stops, adds_bos):
    tokenizer = TOKENIZERS[family]
    assert set(spelled(tokenizer, tokenizer.stop_ids)) == stops
    assert all(tokenizer.is_control(token) for token in tokenizer.stop_ids)
    assert tokenizer.adds_bos is adds_bos
    assert (tokenizer.bos_id is not None) is adds_bos


def test_suppressed_ids_out_of_range_are_ignored():
    metadata = qwen_like(suppress_tokens=np.array([5, -1, 99999, 3], np.int32))
    assert Tokenizer(metadata, "a.gguf").suppressed_ids == (5, 3)


def test_the_later_of_two_equal_pieces_is_used():
    tokenizer = Tokenizer(vocabulary("llama", [*"▁aa"]), "a.gguf")
    assert tokenizer.encode("a") == [0, 2]
    assert tokenizer.decode([0, 1, 2]) == "aa"


def test_a_character_without_byte_tokens_is_unknown_or_an_error():
    assert Tokenizer(vocabulary("llama", ["▁"], unknown=["?"]), "a.gguf").encode("é") == [1, 0]
    with pytest.raises(InvalidInputError, match=r"a\.gguf can't spell 'é'"):
        Tokenizer(vocabulary("llama", ["▁"]), "a.gguf").encode("é")


@pytest.mark.parametrize("token", [-1, 10**6])
def test_a_token_out_of_range_is_refused(token):
    with pytest.raises(InvalidInputError, match=f"Token {token} "):
        TOKENIZERS["qwen"].piece(token)


@pytest.mark.parametrize(
    ("key", "value", "error", "cause"),
    [
        ("model", None, ModelFileError, "no tokenizer"),
        ("model", "bert", UnsupportedModelError, "'bert'"),
        ("pre", "viking", UnsupportedModelError, "'viking'"),
        ("tokens", [], ModelFileError, "tokens is empty"),
        ("tokens", np.arange(3), ModelFileError, "not a list of strings"),
        ("merges", None, ModelFileError, "merges is missing"),
        ("token_type", np.ones(2, np.int32), ModelFileError, "has 2 entries"),
        ("token_type", ["a"], ModelFileError, "not a list of numbers"),
        ("add_bos_token", "yes", ModelFileError, "neither true nor false"),
    ],
)
def test_bad_metadata_names_the_file_and_cause(key, value, error, cause):
    metadata = qwen_like(bos_token_id=0) | {f"tokenizer.ggml.{key}": value}
    with pytest.raises(error, match=rf"bad\.gguf.*{cause}"):
        Tokenizer(metadata, "bad.gguf")


@pytest.mark.parametrize("model", ["llama", "gemma4"])
def test_markup_typed_as_normal_is_one_token_that_typed_text_cannot_make(model):
    tags = ["<start_of_turn>", "<start_of_image>", "<think>", "<|own|>"]
    halves = ["<th", "ink>", "<t", "in", "k>"]
    merges = ["< t", "<t h", "i n", "k >", "in k>", "<th ink>"]
    metadata = vocabulary(
        model, [*tags, *halves, "<other>"], byte=BYTE_TOKENS, merges=merges, add_space_prefix=False
    )
    tokenizer = Tokenizer(metadata | {"tokenizer.chat_template": "{{ '<|own|>' }}"}, "a.gguf")
    for tag in tags:
        assert tokenizer.encode_fragments([Markup(tag)]) == [tokenizer.token_id(tag)]
        typed = tokenizer.encode_fragments([Plain(tag)])
        assert len(typed) > 1
        assert tokenizer.decode(typed) == tag
    assert tokenizer.decode([tokenizer.token_id(tag) for tag in tags]) == "<think><|own|>"
    assert len(tokenizer.encode_fragments([Markup("<other>")])) > 1


def test_a_piece_that_is_not_utf8_does_not_break_a_sentencepiece_vocabulary():
    tokenizer = Tokenizer(vocabulary("llama", ["▁", "a", "\udcff", "a" * 200]), "a.gguf")
    assert tokenizer.encode("a") == [0, 1]

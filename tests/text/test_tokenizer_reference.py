"""The tokenizers beside llama.cpp itself, on its real vocabularies and on random tiny ones."""

import ctypes
import random
from contextlib import contextmanager

import gguf
import numpy as np
import pytest

from mlx_vischat.text.message import Plain
from mlx_vischat.text.tokenizer.tokenizer import Tokenizer
from mlx_vischat.weights.gguf_file import GGUFFile
from support.vocabularies import (
    BYTE_ALPHABET,
    BYTE_TOKENS,
    FAMILIES,
    ODD_CASES,
    vocabulary,
    with_tied_scores,
)

pytestmark = pytest.mark.reference

REAL = (
    "gemma-4 qwen2 qwen35 llama-spm llama-bpe gpt-2 phi-3 starcoder refact command-r falcon mpt"
    " aquila baichuan gpt-neox"
)
WITHOUT_STORED_OUTPUTS = ("aquila", "baichuan", "gpt-neox")
ATOMS = [
    *"  \n\n\t\r\v\f\0\x1c\x1f\x85\xa0\u2028\u3000\u200d\ufeff\ue000\u0301\u093f",
    *"aAbeosTé中ßſİก한▁Ġ0179²٣Ⅷ½'\".,!-_<>|$+=^~`/\\€©🦙",
    *("'s", "'LL", "'Re", "'ſ", "the", " the", "Hello", "12345", "\r\n", "    ", "</s>", "<0x41>"),
]


class LlamaCpp:
    def __init__(self, library, vocab):
        self.library, self.vocab = library, vocab

    def encode(self, text, special=False):
        data = text.encode()
        out = (ctypes.c_int32 * (4 * len(data) + 8))()
        size = self.library.llama_tokenize(
            self.vocab, data, len(data), out, len(out), False, special
        )
        return out[:size]

    def piece(self, token):
        out = ctypes.create_string_buffer(2048)
        size = self.library.llama_token_to_piece(self.vocab, token, out, len(out), 0, False)
        return out.raw[:size]


@contextmanager
def both(path):
    library = pytest.importorskip("llama_cpp")
    params = library.llama_model_default_params()
    params.vocab_only = True
    model = library.llama_model_load_from_file(bytes(path), params)
    assert model, f"llama.cpp refused {path}"
    try:
        ours = Tokenizer(GGUFFile(path).metadata, str(path))
        yield ours, LlamaCpp(library, library.llama_model_get_vocab(model))
    finally:
        library.llama_model_free(model)


def written(metadata, folder):
    path = folder / "vocabulary.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in metadata.items():
        if isinstance(value, list | np.ndarray):
            writer.add_array(key, np.asarray(value, object).tolist())
        else:
            add = {str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32}
            add[type(value)](key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def assert_same_encoding(ours, theirs, atoms, count):
    rng = random.Random(0)
    for _ in range(count):
        text = "".join(rng.choices(rng.sample(atoms, rng.randint(2, 8)), k=rng.randint(0, 24)))
        for special in (False, True):
            assert ours.encode(text, special=special) == theirs.encode(text, special), repr(text)


def assert_same_table(ours, theirs):
    library, vocab, tokens = theirs.library, theirs.vocab, range(len(ours))
    assert len(ours) == library.llama_vocab_n_tokens(vocab)
    assert ours.adds_bos == library.llama_vocab_get_add_bos(vocab)
    stops = {token for token in tokens if library.llama_vocab_is_eog(vocab, token)}
    # Where a BPE file names no EOS, llama.cpp takes token 11, whatever it is.
    assert ours.stop_ids == (stops if ours.eos_id is not None else stops - {11})
    for token in tokens:
        if b"[UNK_BYTE_" not in (piece := theirs.piece(token)):
            assert ours.piece(token) == piece, token


@pytest.mark.parametrize("name", [n for n in REAL.split() if n not in WITHOUT_STORED_OUTPUTS])
def test_stored_outputs(llama_source, name):
    path = llama_source / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(GGUFFile(path).metadata, name)
    divider = "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(divider).split(divider)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    for text, line in zip(texts, lines, strict=True):
        assert tokenizer.encode(text) == [int(token) for token in line.split()], repr(text)


@pytest.mark.parametrize("name", REAL.split())
def test_real_vocabularies(llama_source, name):
    with both(llama_source / "models" / f"ggml-vocab-{name}.gguf") as (ours, theirs):
        assert_same_table(ours, theirs)
        control = [ours.text_of(token) for token in range(len(ours)) if ours.is_control(token)]
        words = [ours.decode([token]) for token in random.Random(1).sample(range(len(ours)), 60)]
        assert_same_encoding(ours, theirs, ATOMS + control[:20] + words, 1500)
        typed = ours.encode_fragments([Plain(" ".join(control) + "".join(control))])
        assert not any(map(ours.is_control, typed))


@pytest.mark.parametrize("case", ODD_CASES)
def test_the_table_of_odd_cases(tmp_path, case):
    metadata, text, expected = ODD_CASES[case]
    with both(written(metadata, tmp_path)) as (ours, theirs):
        assert [ours.text_of(token) for token in theirs.encode(text)] == expected


@pytest.mark.parametrize("pre", ["tekken", "glm4"])
def test_other_pre_tokenizers_on_llama_3s_vocabulary(llama_source, tmp_path, pre):
    """llama.cpp's tree has no vocabulary of Mistral's or GLM's."""
    stored = GGUFFile(llama_source / "models/ggml-vocab-llama-bpe.gguf").metadata
    metadata = {key: value for key, value in stored.items() if key.startswith("tokenizer.ggml.")}
    with both(written(metadata | {"tokenizer.ggml.pre": pre}, tmp_path)) as (ours, theirs):
        assert_same_table(ours, theirs)
        assert_same_encoding(ours, theirs, [*ATOMS, "École", "ÉCOLE", "приветМир", "iOS"], 1500)


@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_families(tmp_path, family):
    with both(written(FAMILIES[family](), tmp_path)) as (ours, theirs):
        assert_same_table(ours, theirs)
        assert_same_encoding(ours, theirs, ATOMS + [ours.text_of(i) for i in range(12)], 500)


def random_vocabulary(rng, model, pre):
    """Tied scores, repeated merges, merges with no result, and missing bytes under BPE."""
    symbols = [*"abA1'.", *("ĠĊ" if model == "gpt2" else "▁é")]
    merges = []
    for _ in range(60):
        left, right = rng.choices(symbols[:8] * 3 + symbols, k=2)
        merges.append(f"{left} {right}")
        symbols.append(left + right)
    alphabet = BYTE_ALPHABET if model == "gpt2" else []
    normal = [text for text in dict.fromkeys(alphabet + symbols) if rng.random() < 0.85]
    byte = {"llama": BYTE_TOKENS, "gemma4": rng.sample(BYTE_TOKENS, 200), "gpt2": []}[model]
    metadata = vocabulary(
        model,
        [*normal, "", "<|im_end|>", "<reponame>", "<|fim_prefix|>"],
        control=["<c>", "<c>a"],
        user=["  ", "   ", "\t\t\t\t\t"],
        byte=byte,
        pre=pre,
        merges=merges,
        bos_token_id=0,
        eos_token_id=1,
        add_space_prefix=rng.random() < 0.5,
    )
    return with_tied_scores(metadata) if rng.random() < 0.5 else metadata


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("model", "pre"),
    [("llama", "default"), ("gemma4", "gemma4")]
    + [("gpt2", pre) for pre in ("default", "gpt-2", "smollm", "qwen2", "qwen35", "llama-bpe")],
)
def test_random_tiny_vocabularies(tmp_path, model, pre, seed):
    metadata = random_vocabulary(random.Random(seed), model, pre)
    with both(written(metadata, tmp_path)) as (ours, theirs):
        assert_same_table(ours, theirs)
        atoms = [*"abA1'. \né\t中", "<c>", "<|im_end|>", "<reponame>", "<|fim_prefix|>"]
        assert_same_encoding(ours, theirs, atoms, 200)

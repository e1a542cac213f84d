"""From opening a file with Gemma 4's real vocabulary to its first encoded text."""

import pytest

from mlx_vischat.text.tokenizer.tokenizer import Tokenizer
from mlx_vischat.weights.gguf_file import GGUFFile

pytestmark = pytest.mark.bench

LIMIT_SECONDS = 5
TEXT = "What is in this picture?"


def test_a_vocabulary_of_262144_tokens_is_ready_quickly(benchmark, llama_source):
    path = llama_source / "models" / "ggml-vocab-gemma-4.gguf"

    def first_text():
        metadata = GGUFFile(path).metadata
        return metadata, Tokenizer(metadata, str(path)).encode(TEXT)

    metadata, tokens = benchmark.pedantic(first_text, rounds=1)

    assert len(metadata["tokenizer.ggml.tokens"]) == 262_144
    assert len(tokens) == 6
    assert benchmark.stats["max"] < LIMIT_SECONDS

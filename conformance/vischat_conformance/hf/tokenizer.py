"""A GGUF file's vocabulary as the tokenizer files of a Hugging Face checkpoint."""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from sentencepiece import sentencepiece_model_pb2

from vischat_conformance.hf.source import Config, GgufFile

ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "mask": "mask"}
ADDED_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}


def tokenizer_files(text: GgufFile, named_tokens: Mapping[str, str]) -> dict[str, Config]:
    """tokenizer.json and its config. A named token that the vocabulary lacks is added after it."""
    types = dict(zip(text.tokens, text.keys["tokenizer.ggml.token_type"], strict=True))
    vocabulary = {token: number for number, token in enumerate(types)}
    types |= {token: TokenType.CONTROL for token in named_tokens.values() if token not in types}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = {
        number: {"content": token, **flags, "special": kind != TokenType.USER_DEFINED}
        for number, (token, kind) in enumerate(types.items())
        if kind in ADDED_TYPES
    }
    ids = {name: text.keys.get(f"tokenizer.ggml.{role}_token_id") for name, role in ROLES.items()}
    roles = {f"{name}_token": None if n is None else text.tokens[n] for name, n in ids.items()}
    is_gemma = text.keys["tokenizer.ggml.model"] != "gpt2"
    class_name, steps = _gemma_steps() if is_gemma else _byte_level_steps(text)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": number, **token} for number, token in added.items()],
        **steps,
        "post_processor": _adding_bos(text) if is_gemma else None,
        "model": {
            "type": "BPE",
            "unk_token": roles["unk_token"] if is_gemma else None,
            "byte_fallback": is_gemma,
            "vocab": vocabulary,
            "merges": _merges(text),
        },
    }
    config = {
        "tokenizer_class": class_name,
        "add_bos_token": is_gemma,
        **roles,
        "extra_special_tokens": dict(named_tokens),
        "added_tokens_decoder": added,
        "model_max_length": text["context_length"],
    }
    return {"tokenizer.json": tokenizer, "tokenizer_config.json": config}


def _gemma_steps() -> tuple[str, Config]:
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    return "GemmaTokenizer", {
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "pre_tokenizer": None,
        "decoder": {
            "type": "Sequence",
            "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}],
        },
    }


def _byte_level_steps(text: GgufFile) -> tuple[str, Config]:
    kind = text.keys["tokenizer.ggml.pre"]
    if kind == "smollm":
        splitters = [{"type": "Digits", "individual_digits": True}, BYTE_LEVEL]
    else:
        letters = r"\p{L}\p{M}" if kind == "qwen35" else r"\p{L}"
        words = (
            rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}"
            rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )
        split = {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated"}
        splitters = [split | {"invert": False}, BYTE_LEVEL | {"use_regex": False}]
    return "GPT2Tokenizer" if kind == "smollm" else "Qwen2Tokenizer", {
        "normalizer": None if kind == "smollm" else {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "decoder": BYTE_LEVEL,
    }


def _adding_bos(text: GgufFile) -> Config:
    number = text.keys["tokenizer.ggml.bos_token_id"]
    token = text.tokens[number]

    def sequence(name: str, type_id: int) -> list[Config]:
        return [
            {"SpecialToken": {"id": token, "type_id": type_id}},
            {"Sequence": {"id": name, "type_id": type_id}},
        ]

    return {
        "type": "TemplateProcessing",
        "single": sequence("A", 0),
        "pair": sequence("A", 0) + sequence("B", 1),
        "special_tokens": {token: {"id": token, "ids": [number], "tokens": [token]}},
    }


def _merges(text: GgufFile) -> list[Any]:
    if merges := text.keys.get("tokenizer.ggml.merges"):
        return [merge.split(" ") for merge in merges]
    # SentencePiece joins any two neighbours that make a piece, the best-scored piece first.
    pieces = zip(text.tokens, text.keys["tokenizer.ggml.token_type"], strict=True)
    normal = {token for token, kind in pieces if kind == TokenType.NORMAL}
    scores = dict(zip(text.tokens, text.keys["tokenizer.ggml.scores"], strict=True))
    return [
        [piece[:cut], piece[cut:]]
        for piece in sorted(normal, key=lambda piece: (-scores[piece], piece))
        for cut in range(1, len(piece))
        if piece[:cut] in normal and piece[cut:] in normal
    ]


def sentencepiece_model(text: GgufFile) -> bytes:
    """The content of tokenizer.model. GGUF numbers its token types as SentencePiece does."""
    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.byte_fallback = True
    model.normalizer_spec.name = "identity"
    model.normalizer_spec.add_dummy_prefix = False
    model.normalizer_spec.remove_extra_whitespaces = False
    scores, types = text.keys["tokenizer.ggml.scores"], text.keys["tokenizer.ggml.token_type"]
    for piece, score, kind in zip(text.tokens, scores, types, strict=True):
        model.pieces.add(piece=piece, score=score, type=kind)
    return model.SerializeToString()

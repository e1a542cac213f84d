"""Small working vocabularies: every byte, some English words, and each family's own tokens."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

from gguf import TokenType

from vischat_conformance.pairs import templates

# Each word is built by merges from the left, so every prefix is a token too.
WORDS = (
    "user|model|system|assistant|thought|User|Assistant|What|You|And|Describe|\n\n|  "
    "| is| in| this| the| a| and| are| of| one| picture| image| helpful| assistant| two| cat"
)
# A letter and a combining mark: one token under the qwen35 pre-split, and parted under qwen2's.
MARKED_WORD = "\u0915\u093f"
# Short texts on which pre-tokenizers disagree. In a "-words" dialect every part of one is a token,
# so the tokens show exactly where a text was cut.
PROBES = (
    *("a  1", "a 1", "a\t1", "\n 1", "  12", "12345", "1,000.5", "a1b", "1st", "x²½", "٣٤"),
    *("it's", "IT'S", "we'LL", "a’s", "'tis", " 'd", "camelCase", "ABc", "a_b", "a-b", "(a)"),
    *("$5", "...a", " !?", "a.\n\nb", ":\r\n", "a/\nb", "a \n b", "a\r\nb", "\n\n\n", " \n"),
    *("O'Sul", "a'sa", "!\xa0!", " \x85a", "\x1c.", "e\u200db", "1 2", "a\x0cb"),
    *("a   b", "a  ", "\ta", "a\t\tb", "a\xa0b", "a\u3000b", "猫。a", "a🙂b", f"a{MARKED_WORD}"),
)
PRINTABLE = "\n" + "".join(map(chr, range(32, 127)))


@dataclass(frozen=True)
class Dialect:
    model: str
    template: str
    control: tuple[str, ...]
    visible: tuple[str, ...]  # special, yet printed in a reply
    roles: Mapping[str, str]  # "bos" -> the token's text, and so on
    keys: Mapping[str, Any] = field(default_factory=dict)
    words: str = WORDS
    probes: tuple[str, ...] = ()
    unmerged: tuple[str, ...] = ()  # words that are tokens, though no merge leads to them


_GEMMA_FIRST = ("<pad>", "<eos>", "<bos>", "<unk>", "<mask>")
_GEMMA_ROLES = {"bos": "<bos>", "eos": "<eos>", "unknown": "<unk>", "padding": "<pad>"}
_GEMMA4 = Dialect(
    "gemma4",
    templates.gemma4(empty_thought=True),
    (
        *_GEMMA_FIRST,
        *("<|turn>", "<turn|>", "<|think|>", "<|image>", "<|image|>", "<image|>"),
        *("<|audio>", "<audio|>"),
    ),
    ("<|channel>", "<channel|>", "<|tool_response>", "<tool_response|>", "</s>"),
    {**_GEMMA_ROLES, "mask": "<mask>"},
    {"add_bos_token": True, "add_space_prefix": False},
)


_QWEN_CONTROL = (
    *("<|endoftext|>", "<|im_end|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
    "<|im_start|>",
)
_QWEN_ROLES = {"eos": "<|im_end|>", "padding": "<|endoftext|>"}
_TOOL_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")


def _qwen(markers: tuple[str, str, str], *, default_system: bool, bos: bool) -> Dialect:
    return Dialect(
        "gpt2",
        templates.qwen("".join(markers), default_system=default_system),
        (*_QWEN_CONTROL, *markers),
        ("<think>", "</think>"),
        {**_QWEN_ROLES, "bos": "<|endoftext|>"} if bos else _QWEN_ROLES,
        {"pre": "qwen2", "add_bos_token": False},
    )


_VL_MARKERS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
_OMNI_MARKERS = ("<|vision_bos|>", "<|IMAGE|>", "<|vision_eos|>")


def _hearing(dialect: Dialect, markers: tuple[str, str], *visible: str) -> Dialect:
    return replace(dialect, control=dialect.control + markers, visible=dialect.visible + visible)


DIALECTS = {
    "qwen25omni-audio": _hearing(
        _qwen(_OMNI_MARKERS, default_system=True, bos=False), ("<|audio_bos|>", "<|audio_eos|>")
    ),
    "qwen3-audio": _hearing(
        _qwen(_VL_MARKERS, default_system=False, bos=True),
        ("<|audio_start|>", "<|audio_end|>"),
        "<asr_text>",
    ),
    "gemma3": Dialect(
        "llama",
        templates.GEMMA3,
        (*_GEMMA_FIRST, "<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<end_of_image>"),
        (),
        _GEMMA_ROLES,
        {"pre": "default", "add_bos_token": True, "add_space_prefix": False},
    ),
    "gemma4": _GEMMA4,
    "gemma4e": replace(
        _GEMMA4,
        template=templates.gemma4(empty_thought=False),
        roles={**_GEMMA4.roles, "eos": "<turn|>"},
    ),
    "qwen25": _qwen(_VL_MARKERS, default_system=True, bos=True),
    "qwen25omni": _qwen(_OMNI_MARKERS, default_system=True, bos=False),
    "qwen3": _qwen(_VL_MARKERS, default_system=False, bos=True),
    "qwen35": Dialect(
        "gpt2",
        templates.QWEN35,
        (*_QWEN_CONTROL, *_VL_MARKERS, "<|video_pad|>"),
        ("<think>", "</think>", *_TOOL_TAGS),
        _QWEN_ROLES,
        {"pre": "qwen35", "add_bos_token": False},
        f"{WORDS}|{MARKED_WORD}",
    ),
    "smolvlm": Dialect(
        "gpt2",
        templates.SMOLVLM,
        (
            *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<reponame>", "<end_of_utterance>"),
            *("<fake_token_around_image>", "<global-img>", "<image>"),
            *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
        ),
        (),
        {
            "bos": "<|im_start|>",
            "eos": "<end_of_utterance>",
            "unknown": "<|endoftext|>",
            "padding": "<|im_end|>",
        },
        {"pre": "smollm", "add_space_prefix": False},
    ),
    "mistral": Dialect(
        "gpt2",
        templates.MISTRAL,
        (
            *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
            *("[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
            *("[TOOL_CALLS]", "[ARGS]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"),
        ),
        (),
        {"bos": "<s>", "eos": "</s>", "unknown": "<unk>"},
        {"pre": "tekken", "add_bos_token": True},
        unmerged=("Ġpx",),
    ),
    "llama3": Dialect(
        "gpt2",
        templates.LLAMA3,
        ("<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"),
        (),
        {"bos": "<|begin_of_text|>", "eos": "<|eot_id|>"},
        {"pre": "llama-bpe"},
        unmerged=("Ġpx",),
    ),
    "glm": Dialect(
        "gpt2",
        templates.GLM,
        (
            *("<|endoftext|>", "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>"),
            *("<|begin_of_image|>", "<|image|>", "<|end_of_image|>"),
        ),
        (),
        {"bos": "<|endoftext|>", "eos": "<|endoftext|>", "eot": "<|user|>"},
        {"pre": "glm4"},
        unmerged=("Ġpx",),
    ),
}
DIALECTS |= {f"{name}-words": replace(each, probes=PROBES) for name, each in DIALECTS.items()}


def _byte_alphabet() -> list[str]:
    """Byte-level BPE's spelling of each byte: itself if printable, else a letter from U+0100."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


def _merges(dialect: Dialect, spell: Callable[[str], str]) -> list[tuple[str, str]]:
    words = [spell(word) for word in dialect.words.split("|")]
    steps = ((word[:end], word[end]) for word in words for end in range(1, len(word)))
    # A word that starts with a space must win over the same word without it.
    merges = sorted(dict.fromkeys(steps), key=lambda step: not step[0].startswith(spell(" ")))
    for probe in map(spell, dialect.probes):
        cuts = combinations(range(len(probe) + 1), 3)
        merges += [(probe[start:cut], probe[cut:stop]) for start, cut, stop in cuts]
    return list(dict.fromkeys(merges))


def _pieces(dialect: Dialect) -> tuple[dict[str, TokenType], list[tuple[str, str]]]:
    special = dict.fromkeys(dialect.control, TokenType.CONTROL)
    special |= dict.fromkeys(dialect.visible, TokenType.USER_DEFINED)
    if dialect.model == "gpt2":
        alphabet = _byte_alphabet()
        merges = _merges(dialect, lambda word: "".join(alphabet[byte] for byte in word.encode()))
        normal = [*alphabet, *(left + right for left, right in merges), *dialect.unmerged]
        return dict.fromkeys(normal, TokenType.NORMAL) | special, merges
    if dialect.model == "llama":
        special["<unk>"] = TokenType.UNKNOWN
    merges = _merges(dialect, lambda word: word.replace(" ", "▁"))
    letters = PRINTABLE + "".join(dialect.probes)
    normal = [left + right for left, right in merges] + list(letters.replace(" ", "▁"))
    raw_bytes = {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    return special | raw_bytes | dict.fromkeys(normal, TokenType.NORMAL), merges


def vocabulary_size(dialect: str, at_least: int) -> int:
    return max(len(_pieces(DIALECTS[dialect])[0]), at_least)


def tokenizer_metadata(name: str, at_least: int, suppressed: tuple[str, ...]) -> dict[str, Any]:
    dialect = DIALECTS[name]
    pieces, merges = _pieces(dialect)
    pieces |= {f"[PAD{index}]": TokenType.UNUSED for index in range(len(pieces), at_least)}
    tokens = list(pieces)
    keys: dict[str, Any] = {
        "model": dialect.model,
        **dialect.keys,
        "tokens": tokens,
        "token_type": [int(kind) for kind in pieces.values()],
        **{f"{role}_token_id": tokens.index(text) for role, text in dialect.roles.items()},
    }
    if dialect.model != "gpt2":
        keys["scores"] = [float(-rank) for rank in range(len(tokens))]
    if dialect.model != "llama":
        keys["merges"] = [" ".join(merge) for merge in merges]
    if suppressed:
        keys["suppress_tokens"] = [tokens.index(text) for text in suppressed]
    prefixed = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return {**prefixed, "tokenizer.chat_template": dialect.template}

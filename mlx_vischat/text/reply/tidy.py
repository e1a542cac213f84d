"""Tidy a model's reply: thinking, loops, unfinished sentences and stray characters."""

import re

from mlx_vischat.text.reply.reasoning import EMPTY_BLOCKS

# Control characters and lone surrogates, which XML and UTF-8 cannot hold.
_UNSTORABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufeff\ufffe\uffff]")
_SENTENCE_END = re.compile(r"""[.!?…؟।]["'”’)*]*(?=\s|$)|[。！？][」』”）]*""")
_LINE_END = re.compile(r"\S[^\S\n]*\n")
_WORD_END = re.compile(r"\S(?=\s)")
_NOT_A_SENTENCE_END = re.compile(
    r"(?:\b(?:Mr|Mrs|Ms|Dr|St|Mt|vs|e\.g|i\.e|[A-Z])|^\s*\d+)\.\Z", re.MULTILINE
)
# Receipts and tables really do repeat their lines.
_LOOP_REPEATS, _VERBATIM_LOOP_REPEATS = 3, 20
_LONGEST_LOOP = 400
# The characters that a repetition must span. Rules and dot leaders repeat without being loops.
_LOOP_SPAN_OF_WORDS, _LOOP_SPAN_OF_SIGNS = 60, 160


def plain_text(text: str) -> str:
    return _UNSTORABLE.sub("", text)


def without_thinking(reply: str) -> str:
    """Catches thoughts that the reply stream cannot, as the template names no markers."""
    for markers in EMPTY_BLOCKS:
        reply = reply.rpartition(markers.close)[2].partition(markers.open)[0]
    return reply


def before_loop(text: str, *, verbatim: bool = False) -> str | None:
    """If the text ends in a loop, the text up to the end of the loop's first round."""
    repeats = _VERBATIM_LOOP_REPEATS if verbatim else _LOOP_REPEATS
    for period in range(1, min(len(text) // repeats, _LONGEST_LOOP) + 1):
        if text[-1] != text[-1 - period]:
            continue
        has_words = any(map(str.isalpha, text[-period:]))
        least = _LOOP_SPAN_OF_WORDS if has_words else _LOOP_SPAN_OF_SIGNS
        start = len(text) - max(least, period * repeats)
        if start >= 0 and text[start:-period] == text[start + period :]:
            while start > 0 and text[start - 1] == text[start - 1 + period]:
                start -= 1
            # The repetition may begin inside the sentence or word before the loop.
            last = len(text[: start + period].rstrip()) - 1
            if verbatim and (line := _LINE_END.search(text, last, last + period + 1)):
                return text[: line.end()]
            end = _SENTENCE_END.search(text, last, last + period) or _WORD_END.search(text, last)
            return text[: min(end.end(), last + period) if end else last + 1]
    return None


def cut_unfinished(text: str, keep: int = 0, *, verbatim: bool = False) -> str:
    """Cut at the last whole sentence past `keep` characters. Without one, nothing is cut.

    In `verbatim` text a whole line counts as a sentence.
    """
    ends = [
        *_SENTENCE_END.finditer(text, keep),
        *(_LINE_END.finditer(text, keep) if verbatim else ()),
    ]
    for end in sorted(ends, key=lambda end: end.end(), reverse=True):
        if not _NOT_A_SENTENCE_END.search(text[: end.end()]):
            return text[: end.end()]
    return text

"""Gemma 4's BPE: on characters rather than bytes, with words split only at runs of newlines."""

import re
from collections.abc import Iterable

from mlx_vischat.text.bpe import Bpe
from mlx_vischat.text.spelling import SPACE_MARK, byte_spelling, unmark_spaces


class GemmaBpe(Bpe):
    bos_by_default = True

    def unspell(self, spelling: str) -> bytes:
        return unmark_spaces(spelling)

    def _words(self, text: str) -> Iterable[str]:
        return re.findall(r"\n+|[^\n]+", text.replace(" ", SPACE_MARK))

    def _skips_merges(self, word: str) -> bool:
        return word.startswith("\n")

    def _fallback(self, symbol: str) -> Iterable[str]:
        return map(byte_spelling, symbol.encode())

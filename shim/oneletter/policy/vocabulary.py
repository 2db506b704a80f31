"""What an encoder's tokenizer shows of the texts that it can read."""

import json
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

_PIECES_TO_READ_A_SCRIPT = 1000
"""An English vocabulary has up to a few hundred single letters of other scripts. A multilingual one has thousands."""
_COMMON_WORDS = 500
_WORD_MARKS = "▁Ġ"  # how SentencePiece and byte-level BPE write the space before a word
_SAME_SCRIPT = {"HIRAGANA": "CJK", "KATAKANA": "CJK", "KATAKANA-HIRAGANA": "CJK", "IDEOGRAPHIC": "CJK"}
_SHORT_ASCII_WORDS = re.compile(r"[ \t\n]*(?:[!-~]{1,40}(?:[ \t\n]+|\Z))*+")

# Byte-level BPE writes a printable byte as itself, and numbers the others from 256.
_UNPRINTABLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_AS_BYTES = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE_BYTES)}


class Vocabulary:
    """The pieces in the contents of a tokenizer.json. `tokenize` gives a text's ids, with no special tokens."""

    def __init__(self, described: dict[str, Any], tokenize: Callable[[str], list[int]]) -> None:
        self._tokenize = tokenize
        model = described["model"]
        self._is_byte_level = "ByteLevel" in json.dumps(described.get("pre_tokenizer"))
        if isinstance(model["vocab"], dict):
            self._pieces: list[str] = sorted(model["vocab"], key=model["vocab"].__getitem__)
            self._unknown = model["vocab"].get(model.get("unk_token"))
        else:
            self._pieces = [piece for piece, _score in model["vocab"]]
            self._unknown = model.get("unk_id")

    def unknown_share(self, text: str) -> float:
        """The share of the text's tokens that stand for something outside the vocabulary."""
        if self._spells_ascii and _SHORT_ASCII_WORDS.fullmatch(text):
            return 0.0
        ids = self._tokenize(text)
        return sum(token == self._unknown for token in ids) / max(len(ids), 1)

    @cached_property
    def _spells_ascii(self) -> bool:
        """Whether any ASCII word of up to 40 characters can be spelt, so that such a text need not be tokenised."""
        characters = string.ascii_letters + string.digits + string.punctuation
        words = [f"{character} qz{character} {character * 40}" for character in characters]
        return self._unknown not in self._tokenize("\t\n".join(words))

    def has_word(self, word: str) -> bool:
        """Whether the word is a single token."""
        spellings = (self._tokenize(word), self._tokenize(f" {word}"))
        return any(len(ids) == 1 and ids[0] != self._unknown for ids in spellings)

    @cached_property
    def scripts(self) -> tuple[str, ...]:
        """The scripts that the encoder reads: the one with the most pieces, and any other that has enough."""
        initials = (self._text_of(piece).removeprefix("##")[:1] for piece in self._pieces)
        counts = Counter(script_of(initial) for initial in initials if initial.isalpha())
        enough = min(_PIECES_TO_READ_A_SCRIPT, max(counts.values(), default=0))
        return tuple(sorted(script for script, count in counts.items() if count >= enough))

    @cached_property
    def common_words(self) -> list[str]:
        """The first whole words, in lower case. A tokenizer's training numbers its pieces from the commonest on."""
        words: dict[str, None] = {}
        for piece in self._pieces:
            word = self._text_of(piece).strip()
            if len(word) > 1 and word.isalpha() and self.has_word(word):
                words[word.lower()] = None
            if len(words) == _COMMON_WORDS:
                break
        return list(words)

    def _text_of(self, piece: str) -> str:
        piece = piece.lstrip(_WORD_MARKS)
        if self._is_byte_level:
            return piece.translate(_AS_BYTES).encode("latin-1", "ignore").decode("utf-8", "ignore")
        return piece


@lru_cache(maxsize=1 << 15)
def script_of(letter: str) -> str:
    """The first word of the letter's Unicode name, such as LATIN or THAI. Chinese and Japanese are both CJK."""
    plain = unicodedata.normalize("NFKC", letter)[0]
    script = unicodedata.name(plain, "UNNAMED").partition(" ")[0]
    return _SAME_SCRIPT.get(script, script)

"""The checks on a text itself that decide, with its embedding, whether the encoder's answer is believed."""

from collections import Counter
from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from oneletter.policy.content import content_of, words_of
from oneletter.policy.encoder import MAX_CHARACTERS, Vectors
from oneletter.policy.estimators import OutlierDetector
from oneletter.policy.vocabulary import Vocabulary, script_of

_MOST_IN_OTHER_SCRIPTS = 1 / 3
_MOST_UNKNOWN_TOKENS = 1 / 2


class Contents(NamedTuple):
    """For each row, the embedding of its content, and whether its text is unfamiliar whatever that embedding is."""

    vectors: Vectors
    rejected: NDArray[np.bool_]


class TextCheck(BaseModel, frozen=True, extra="forbid"):
    """What calibration learned of the fitting rows' texts. It shows which common words they have, and no other word."""

    scripts: tuple[str, ...] = Field(description="Those that the encoder reads.")
    boilerplate: tuple[str, ...] = Field(default=(), description="Hashes of recurring passages, the commonest first.")
    unseen_words: tuple[str, ...] = Field(default=(), description="Common words that no fitting row's content has.")
    contents: OutlierDetector | None = Field(default=None, description="Set if some row was not all content.")

    @cached_property
    def _ranks(self) -> dict[str, int]:
        return {key: rank for rank, key in enumerate(self.boilerplate)}

    @cached_property
    def _unseen_words(self) -> frozenset[str]:
        return frozenset(self.unseen_words)

    def inspect(self, text: str, vocabulary: Vocabulary) -> tuple[str, bool]:
        """Return the text's content, and whether the text is rejected."""
        if len(text) > MAX_CHARACTERS:
            return text, True
        content = content_of(text, self._ranks)
        has_unseen_word = not self._unseen_words.isdisjoint(words_of(content))
        # An English footer must not make Thai readable, and nor must dropping a Thai sentence that recurs.
        unreadable = any(is_unreadable(part, self.scripts, vocabulary) for part in {text, content})
        return content, has_unseen_word or unreadable


def is_unreadable(text: str, scripts: Collection[str], vocabulary: Vocabulary) -> bool:
    """Whether much of the text is in other scripts than these, or most of its tokens are unknown."""
    is_in_own_script = text.isascii() and "LATIN" in scripts
    if not is_in_own_script and _share_in_other_scripts(text, scripts) > _MOST_IN_OTHER_SCRIPTS:
        return True
    return vocabulary.unknown_share(text) > _MOST_UNKNOWN_TOKENS


def _share_in_other_scripts(text: str, scripts: Collection[str]) -> float:
    """Letters count by their bytes in UTF-8, since one Chinese character says as much as several Latin letters."""
    sizes: Counter[bool] = Counter()
    for character, count in Counter(text).items():
        if character.isalpha():
            sizes[script_of(character) in scripts] += count * len(character.encode())
    return sizes[False] / max(sizes.total(), 1)

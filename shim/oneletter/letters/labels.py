"""The letters that options go by."""

from dataclasses import dataclass
from itertools import product
from string import ascii_uppercase

# In order of use. A tokenizer keeps only those that it spells as one token.
CANDIDATES = (*ascii_uppercase, *map("".join, product(ascii_uppercase, repeat=2)))


@dataclass(frozen=True)
class Label:
    letters: str
    token: int
    """The token that spells the letters where the answer starts."""
    variant: int | None = None
    """The same letters with the leading space added or dropped, where that is one token too."""
    spaced: bool = False
    """Whether `token` is the spelling with the space."""

    def after_a_word(self) -> "Label":
        """The label as it follows "Answer:", where the spelling with the space is the natural one."""
        return self if self.spaced or self.variant is None else Label(self.letters, self.variant, self.token, True)

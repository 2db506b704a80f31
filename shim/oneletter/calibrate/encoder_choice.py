"""Choosing an encoder that can read the rows, where the user names none, and saying so where it cannot."""

import math
import string
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from oneletter.errors import Message, SetupError, printable
from oneletter.markup import strip_markup
from oneletter.policy.encoder import DEFAULT_ENCODER, MAX_CHARACTERS, Encoder, EncoderPin, load_encoder, plain_text
from oneletter.policy.familiarity import is_unreadable
from oneletter.policy.vocabulary import Vocabulary
from oneletter.progress import Progress
from oneletter.schemas.request import Text

MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

_FOREIGN_SHARE = 0.08
"""Of English tweets, 4% look foreign. Of short German requests, 33% do, and of Arabic ones, 99%."""
_ROWS_JUDGED = 2000
_WORDS_JUDGED = 50
_FEWEST_WORDS = 3
_SHORTEST_WORD = 3


def choose_encoder(
    name: str | None, states: Sequence[Text], progress: Progress, earlier: EncoderPin | None = None
) -> Encoder:
    """Load the encoder that is named. Otherwise load the default, or a multilingual one if the rows need it.

    `earlier` is the pin of the profile that is calibrated into.
    """
    encoder = _load_keeping_graph(name or DEFAULT_ENCODER, earlier)
    if name is None and _foreign_share(states, encoder.vocabulary) >= _FOREIGN_SHARE:
        try:
            encoder = load_encoder(MULTILINGUAL_ENCODER)
            progress.say(f"Many rows are not English, so the encoder is {MULTILINGUAL_ENCODER}.")
        except SetupError as error:
            template = "Many rows are not English. Going on with the English encoder: {problem}."
            progress.say(Message(template, problem=error.message))
    if encoder.pin.runtime == "torch":
        progress.say(
            "This encoder runs from safetensors, so serving its profile needs the `local` extra too. "
            "oneletter's Docker image lacks that, and serves only ONNX encoders."
        )
    return encoder


@dataclass(frozen=True)
class Unreadable:
    """How many of the rows an encoder cannot read."""

    encoder: str
    count: int
    rows: int

    @classmethod
    def of(cls, encoder: Encoder, states: Sequence[Text]) -> "Unreadable":
        vocabulary = encoder.vocabulary
        texts = [text for text in map(plain_text, states) if len(text) <= MAX_CHARACTERS]
        count = sum(is_unreadable(strip_markup(text), vocabulary.scripts, vocabulary) for text in texts)
        return cls(encoder.pin.name, count, len(states))

    @property
    def is_most(self) -> bool:
        return 2 * self.count > self.rows

    @property
    def message(self) -> Message:
        fix = Message("give {encoder} {name}, which reads about 50 languages", name=MULTILINGUAL_ENCODER)
        if self.encoder == MULTILINGUAL_ENCODER:
            fix = Message("give {encoder} one that knows their script, or let a language model answer them")
        return Message(
            "{name} cannot read {count:,} of the {rows:,} rows, so it is not believed on them; {fix}",
            name=printable(self.encoder),
            count=self.count,
            rows=self.rows,
            fix=fix,
        )


def _load_keeping_graph(name: str, earlier: EncoderPin | None) -> Encoder:
    """An encoder may have two graphs. If one is the earlier profile's, take it, since its other questions need it."""
    if earlier and earlier.name == name == DEFAULT_ENCODER:
        return load_encoder(name, earlier.runtime)
    preferred = load_encoder(name)
    if earlier is None or earlier.tokenizer_sha256 != preferred.pin.tokenizer_sha256:
        return preferred

    # A folder may be a copy of a repository, so only the files can tell whether two names mean one encoder.
    if {earlier.runtime, preferred.pin.runtime} == {"onnx", "onnx-int8"}:
        with suppress(SetupError):
            other = load_encoder(name, earlier.runtime)
            if other.pin.fingerprint == earlier.fingerprint:
                return other
    return preferred


def _foreign_share(states: Sequence[Text], english: Vocabulary) -> float:
    sample = states[:: math.ceil(len(states) / _ROWS_JUDGED) or 1]
    texts = [strip_markup(plain_text(state)[:MAX_CHARACTERS]) for state in sample]
    return sum(_is_foreign(text, english) for text in texts) / max(len(texts), 1)


def _is_foreign(text: str, english: Vocabulary) -> bool:
    """Whether the vocabulary cannot read the text, or lacks most of its words. Names and ids are not counted."""
    if is_unreadable(text, english.scripts, english):
        return True
    bare = (word.strip(string.punctuation) for word in text.split()[:_WORDS_JUDGED])
    words = [word for word in bare if word.isalpha() and word.islower() and len(word) >= _SHORTEST_WORD]
    return len(words) >= _FEWEST_WORDS and 2 * sum(map(english.has_word, words)) < len(words)

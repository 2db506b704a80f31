"""The encoder's stage, for a block of states. A row's result never depends on the other rows."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from oneletter.policy.cascade import CascadeState, EncoderPrediction, EncoderStage, Stage
from oneletter.policy.encoder import plain_text
from oneletter.policy.encoder_queue import BatchingEncoder
from oneletter.policy.estimators import Floats
from oneletter.policy.familiarity import Contents
from oneletter.policy.profile import QuestionPolicy
from oneletter.policy.random_features import Embeddings
from oneletter.prompts.answers import top_outcome
from oneletter.schemas.request import Priority, Text

T = TypeVar("T")

_CHARACTERS_ON_THE_LOOP = 500  # checking a shorter text takes less time than handing it to a thread
_CHARACTERS_AT_ONCE = 16_000  # a call of the encoder cannot be cancelled, so Ctrl-C waits for this much


class EncodedBlock:
    """What one policy's encoder stage says of each row."""

    def __init__(
        self,
        policy: QuestionPolicy,
        embeddings: Embeddings,
        contents: Contents | None = None,
        uncertified: str | None = None,
    ) -> None:
        self._policy = policy
        self._embeddings = embeddings
        self.prediction = _encoder_stage(policy.stages).predict(embeddings, contents)
        self.is_too_long = ~np.asarray(embeddings.vectors.any(axis=1))
        self.uncertified = uncertified

        probabilities, unfamiliar = self.prediction
        self.state = CascadeState(len(probabilities))
        never_late = np.zeros_like(unfamiliar)
        self.state.advance(_stops(policy, probabilities), probabilities.max(axis=1), never_late, unfamiliar)

    def refit_probabilities(self, rows: slice) -> Floats:
        """From the policy's fit on all rows. A row whose answer is `act` never needs them."""
        assert self._policy.refit is not None
        return _encoder_stage(self._policy.refit).head.predict_rows(self._embeddings, rows)


class Encoding(NamedTuple):
    """One row of a block."""

    block: EncodedBlock
    row: int

    @property
    def is_too_long(self) -> bool:
        return bool(self.block.is_too_long[self.row])

    @property
    def is_unfamiliar(self) -> bool:
        return bool(self.block.prediction.unfamiliar[self.row])

    @property
    def uncertified(self) -> str | None:
        """Why no answer from this encoder is certified, if that is so."""
        return self.block.uncertified

    def state(self) -> CascadeState:
        return self.block.state.row(self.row)

    def probabilities(self) -> list[float]:
        probabilities: list[float] = self.block.prediction.probabilities[self.row].tolist()
        return probabilities

    def prediction(self) -> EncoderPrediction:
        rows = slice(self.row, self.row + 1)
        probabilities, unfamiliar = self.block.prediction
        return EncoderPrediction(probabilities[rows], unfamiliar[rows])

    def refit_prediction(self) -> EncoderPrediction:
        """The certified fit alone says which texts are unfamiliar."""
        rows = slice(self.row, self.row + 1)
        return EncoderPrediction(self.block.refit_probabilities(rows), self.block.prediction.unfamiliar[rows])


async def encode(
    states: Sequence[Text], policies: Mapping[str, QuestionPolicy], encoder: BatchingEncoder, priority: Priority
) -> dict[str, EncodedBlock]:
    """Run the first stage of each policy. A text is embedded once, however many rows and questions have it."""
    texts = [plain_text(state) for state in states]
    is_one_request = len(texts) == 1

    def check_texts() -> dict[str, list[tuple[str, bool]]]:
        checked = {}
        for name, policy in policies.items():
            check = _encoder_stage(policy.stages).text_check
            if check:
                checked[name] = [check.inspect(text, encoder.vocabulary) for text in texts]
        return checked

    checked = await _call(check_texts, on_the_loop=is_one_request and len(texts[0]) <= _CHARACTERS_ON_THE_LOOP)
    contents = [content for rows in checked.values() for content, _ in rows]
    distinct = list(dict.fromkeys([*texts, *contents]))

    if is_one_request:  # it takes its turn among the other callers' requests
        vectors = np.concatenate([await encoder.submit(text, priority) for text in distinct])
    else:
        distinct.sort(key=len)  # an encoder batches texts of equal length
        vectors = np.concatenate([await asyncio.to_thread(encoder.embed, part) for part in _parts(distinct)])
    positions = {text: position for position, text in enumerate(distinct)}

    def predict() -> dict[str, EncodedBlock]:
        embeddings = Embeddings(vectors[[positions[text] for text in texts]])
        blocks = {}
        for name, policy in policies.items():
            found = None
            if name in checked:
                content_vectors = vectors[[positions[content] for content, _ in checked[name]]]
                found = Contents(content_vectors, np.array([rejected for _, rejected in checked[name]]))
            blocks[name] = EncodedBlock(policy, embeddings, found, encoder.uncertified)
        return blocks

    return await _call(predict, on_the_loop=is_one_request)


def _parts(texts: Sequence[str]) -> Iterator[list[str]]:
    part: list[str] = []
    characters = 0
    for text in texts:
        if characters >= _CHARACTERS_AT_ONCE:
            yield part
            part = []
            characters = 0
        part.append(text)
        characters += len(text)
    yield part


async def _call(work: Callable[[], T], *, on_the_loop: bool) -> T:
    if on_the_loop:
        return work()
    return await asyncio.to_thread(work)


def _stops(policy: QuestionPolicy, probabilities: Floats) -> float | Floats:
    """The top probability at which a row stops at the encoder. Only a distilled policy has one for each answer."""
    stage = policy.stages[0]
    if policy.match is None:
        return stage.stop
    answers = (top_outcome(dict(zip(policy.outcomes, row, strict=True))) for row in probabilities.tolist())
    return np.array([policy.stop(stage, answer) for answer in answers])


def _encoder_stage(stages: Sequence[Stage]) -> EncoderStage:
    first = stages[0]
    assert isinstance(first, EncoderStage)
    return first

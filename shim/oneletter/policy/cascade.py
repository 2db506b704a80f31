"""A cascade: stages that are tried from the cheapest on, until one is sure enough.

A stage is a source of features and an estimator. The features are an encoder's embeddings, or the logprobs from
a read of the model. Everything works on arrays, so the server runs one row with the code that calibration runs on all.
"""

from typing import Annotated, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from oneletter.policy.encoder import Vectors
from oneletter.policy.estimators import Correction, Ensemble, Floats, LinearProbe, OutlierDetector, WideProbe
from oneletter.policy.familiarity import Contents, TextCheck
from oneletter.policy.random_features import Embeddings
from oneletter.schemas.reply import ReadStep, Step
from oneletter.schemas.request import Options, Probability

Mask = NDArray[np.bool_]

STEP_ORDER: tuple[Step, ...] = ("encoder", "options-first", "read", "reread", "reason")
_NEVER_ACTS = -1.0


class EncoderPrediction(NamedTuple):
    """For each row, the probe's probabilities, and whether the text is unlike those that it was fitted to."""

    probabilities: Floats
    unfamiliar: Mask


class EncoderStage(BaseModel, frozen=True, extra="forbid"):
    """A linear probe on the state's embedding."""

    step: Literal["encoder"]
    head: LinearProbe
    familiar: OutlierDetector
    text_check: TextCheck | None = None
    stop: Probability = Field(default=0, description="Below this a row goes on, as an unfamiliar text does.")

    def has_shape(self, outcomes: int) -> bool:
        width = self.familiar.centres.array.shape[1]
        if self._content_detector.centres.array.shape[1] != width:
            return False
        return self.head.has_shape(outcomes, width)

    @property
    def _content_detector(self) -> OutlierDetector:
        if self.text_check and self.text_check.contents:
            return self.text_check.contents
        return self.familiar

    def predict(self, embeddings: Vectors | Embeddings, contents: Contents | None = None) -> EncoderPrediction:
        vectors = embeddings.vectors if isinstance(embeddings, Embeddings) else embeddings
        return EncoderPrediction(self.head.predict_proba(embeddings), self.unfamiliar(vectors, contents))

    def unfamiliar(self, vectors: Vectors, contents: Contents | None) -> Mask:
        """Both a text and its content must be familiar. A stage with a `text_check` needs `contents`."""
        unfamiliar = self.familiar.predict(vectors)
        if self.text_check:
            assert contents is not None, "this stage checks the texts too"
            unfamiliar |= contents.rejected | self._content_detector.predict(contents.vectors)
        return unfamiliar


class ReadStage(BaseModel, frozen=True, extra="forbid"):
    """One read of the model. Its letters are corrected, and then the probe and the blend may each add to them."""

    step: ReadStep
    options: Options = Field(description="Exactly what calibration sent, so that a server's defaults cannot alter it.")
    correction: Correction = Correction()
    stop: Probability = Field(default=0, description="A row whose top probability is below this goes on.")
    probe: WideProbe | None = Field(default=None, description="Learned from the tokens in `options.wide`.")
    blend: Ensemble | None = Field(default=None, description="Joins the model's answer to the encoder's.")

    def has_shape(self, outcomes: int) -> bool:
        if self.blend and len(self.blend.bias) != outcomes:
            return False
        if self.probe and not self.probe.has_shape(outcomes, len(self.options.wide or ())):
            return False
        return self.correction.has_shape(outcomes)

    def predict_proba(self, letters: Floats, wide: Floats | None, encoder: EncoderPrediction | None) -> Floats:
        """Apply each estimator that has its features. On an unfamiliar text the encoder has no say."""
        corrected = self.correction.predict_proba(letters)
        if self.probe and wide is not None:
            corrected = self.probe.predict_proba(corrected, wide)
        if self.blend is None or encoder is None:
            return corrected
        blended = self.blend.predict_proba(encoder.probabilities, corrected)
        return np.where(encoder.unfamiliar[:, None], corrected, blended)


Stage = Annotated[EncoderStage | ReadStage, Field(discriminator="step")]


class CascadeState:
    """How far each row has come through a cascade, and what is known of its current answer."""

    def __init__(self, rows: int) -> None:
        self.active: Mask = np.ones(rows, dtype=np.bool_)
        """The rows that go on to the next stage."""
        self.stage = np.full(rows, -1)
        """The index of the last stage that each row reached."""
        self.top: Floats = np.zeros(rows)
        self.late: Mask = np.zeros(rows, dtype=np.bool_)
        """Where reasoning ran out of time."""
        self.unfamiliar: Mask = np.zeros(rows, dtype=np.bool_)
        """Where the current answer is the encoder's, on a text unlike those that it learned from."""

    def row(self, row: int) -> "CascadeState":
        """Return one row's state, to take that row on by itself."""
        state = CascadeState.__new__(CascadeState)
        vars(state).update({name: values[row : row + 1] for name, values in vars(self).items()})
        return state

    def advance(self, stop: float | Floats, top: Floats, late: Mask, unfamiliar: Mask) -> Mask:
        """Take the active rows through one stage, and return those that adopt its answer.

        A row whose reasoning was late keeps its earlier answer, if it has one.
        """
        has_no_answer = self.stage < 0
        adopted = self.active & (~late | has_no_answer)
        self.top = np.where(adopted, top, self.top)
        self.unfamiliar = np.where(adopted, unfamiliar, self.unfamiliar)
        self.late = self.late | (self.active & late)
        self.stage = self.stage + self.active
        self.active = self.active & ((self.top < stop) | self.unfamiliar)
        return adopted


def gate_scores(top: Floats, late: Mask, unfamiliar: Mask) -> Floats:
    """Return the scores that calibration compares with the threshold for `act`. They must agree with `gate()`."""
    return np.where(late | unfamiliar, _NEVER_ACTS, top)

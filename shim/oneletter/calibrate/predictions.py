"""The arrays that calibration works on: labelled rows, each step's reads of them, and a cascade's predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from oneletter.calibrate.embeddings import QuestionEmbeddings
from oneletter.calibrate.scaling import Ints
from oneletter.policy.cascade import CascadeState, EncoderPrediction, EncoderStage, Mask, Stage, gate_scores
from oneletter.policy.estimators import Floats
from oneletter.schemas.reply import ReadStep, Step
from oneletter.schemas.request import Options

SKIPPED = -1
"""The label of a row that its labeller passed over. No answer equals it, so any answer is wrong."""

Route = tuple[tuple[Step, float], ...]
"""A cascade's steps in order, each with the top probability at which an answer stops there."""


@dataclass(frozen=True)
class Reads:
    """What one step gave for one question. Each array has an entry for each row."""

    probabilities: Floats
    tokens: Floats
    reads: Floats
    late: Mask
    """Where the step gave no answer: reasoning ran out of time, or the row is too long for the model."""
    wide: Floats | None = None
    """A wide read's logprobs, with a column for each of its tokens. NaN where the engine gave none."""

    def __getitem__(self, rows: Mask | Ints) -> "Reads":
        wide = None
        if self.wide is not None:
            wide = self.wide[rows]
        return Reads(self.probabilities[rows], self.tokens[rows], self.reads[rows], self.late[rows], wide)

    def with_probabilities(self, probabilities: Floats) -> "Reads":
        return replace(self, probabilities=probabilities)


@dataclass(frozen=True)
class Predictions:
    """The answers of one step or of a whole cascade, beside the labels. Each array has an entry for each row."""

    top: Floats
    """The probability of the chosen outcome."""
    chosen: Ints
    labels: Ints
    tokens: Floats
    reads: Floats
    late: Mask
    stage: Ints
    """The index of the last stage that the row reached."""
    unfamiliar: Mask
    """Where the answer is the encoder's, on a text unlike those that it learned from."""
    refit: Mask | None = None
    """Where the answer is from the fit on all rows, which never gives `act`."""

    @classmethod
    def of(cls, reads: Reads, labels: Ints, outcomes: Sequence[str]) -> "Predictions":
        return cls(
            top=reads.probabilities.max(axis=1),
            chosen=most_probable(reads.probabilities, outcomes),
            labels=labels,
            tokens=reads.tokens,
            reads=reads.reads,
            late=reads.late,
            stage=np.zeros_like(labels),
            unfamiliar=np.zeros(len(labels), dtype=np.bool_),
        )

    @property
    def wrong(self) -> Mask:
        return np.asarray(self.chosen != self.labels)

    @property
    def gate_scores(self) -> Floats:
        """What is compared with the threshold for `act`."""
        uncovered = self.late
        if self.refit is not None:
            uncovered = uncovered | self.refit
        return gate_scores(self.top, uncovered, self.unfamiliar)

    @property
    def accuracy(self) -> float:
        return 1 - float(self.wrong.mean())

    def __getitem__(self, rows: Mask | Ints) -> "Predictions":
        arrays = {name: values[rows] for name, values in vars(self).items() if values is not None}
        return replace(self, **arrays)

    def with_refit(self, refit: Sequence["Predictions"], keep: Mask) -> "Predictions":
        """Replace the answers, but for `keep`, with the refit's from the stage where each row stopped."""
        rows = np.arange(len(self.top))
        top = np.stack([stage.top for stage in refit])[self.stage, rows]
        chosen = np.stack([stage.chosen for stage in refit])[self.stage, rows]
        replaced = ~keep & ~self.late
        return replace(
            self,
            top=np.where(replaced, top, self.top),
            chosen=np.where(replaced, chosen, self.chosen),
            refit=replaced,
        )


@dataclass(frozen=True)
class CalibrationData:
    """One question's labelled rows, in an order that has nothing to do with their labels or reads."""

    outcomes: tuple[str, ...]
    labels: Ints
    is_random: Mask
    """True for one row of each group that was drawn at random. A row that was picked for being hard never has it."""
    steps: Mapping[ReadStep, Reads]
    embedded: QuestionEmbeddings | None = None
    options: Mapping[ReadStep, Options] = field(default_factory=dict)
    """What each step was read with."""
    plain_read: float | None = None
    """The tokens of a plain read, where they are known without that step's reads."""
    certifying: Mask | None = None
    """The rows to test on, where they were fixed before they were labelled. Such a row's label may be SKIPPED."""
    groups: Ints | None = None
    """The same number for rows that are not independent. None if every row is alone."""
    wide_tokens: tuple[int, ...] = ()
    """The token of each column of a step's `wide`."""
    levels: Mapping[str, str] = field(default_factory=dict)
    """For a score, each outcome's words."""

    @property
    def names(self) -> list[str]:
        """What a message calls each outcome."""
        return [self.levels.get(outcome, outcome) for outcome in self.outcomes]

    def __getitem__(self, rows: Mask | Ints) -> "CalibrationData":
        embedded = certifying = None
        if self.embedded is not None:
            embedded = self.embedded[rows]
        if self.certifying is not None:
            certifying = self.certifying[rows]
        return replace(
            self,
            labels=self.labels[rows],
            is_random=self.is_random[rows],
            steps={step: reads[rows] for step, reads in self.steps.items()},
            embedded=embedded,
            certifying=certifying,
            groups=self.groups_at(rows),
        )

    def only(self, steps: Sequence[Step]) -> "CalibrationData":
        """The same rows, without the features of other steps."""
        reads = {step: reads for step, reads in self.steps.items() if step in steps}
        if "encoder" in steps:
            return replace(self, steps=reads)
        return replace(self, steps=reads, embedded=None)

    @property
    def one_hot(self) -> Mask:
        """The labels, with a column for each outcome."""
        return np.eye(len(self.outcomes), dtype=np.bool_)[self.labels]

    def groups_at(self, rows: Mask | Ints) -> Ints | None:
        if self.groups is None:
            return None
        return self.groups[rows]

    def outside_groups_of(self, rows: Mask) -> Mask:
        if self.groups is None:
            return ~rows
        return ~np.isin(self.groups, self.groups[rows])

    def without_groups_of(self, rows: Mask) -> "CalibrationData":
        """What may be learned from, if these rows are to be tested on."""
        return self[self.outside_groups_of(rows)]

    @property
    def baseline(self) -> ReadStep | None:
        """The step that a profile is compared with: the plain read, or else the first that asks the model."""
        if "read" in self.steps:
            return "read"
        return next(iter(self.steps), None)

    def uncorrected(self) -> Predictions | None:
        """The baseline's predictions, or None if no model was asked."""
        if self.baseline is None:
            return None
        return self.read_predictions(self.steps[self.baseline])

    def predict_stages(self, stages: Sequence[Stage]) -> dict[Step, Predictions]:
        """Each stage's answers to every row."""
        predictions: dict[Step, Predictions] = {}
        from_encoder = None
        for stage in stages:
            if isinstance(stage, EncoderStage):
                assert self.embedded is not None
                from_encoder = self.embedded.predict(stage)
                predictions[stage.step] = self.encoder_predictions(from_encoder)
            else:
                reads = self.steps[stage.step]
                corrected = stage.predict_proba(reads.probabilities, reads.wide, from_encoder)
                probabilities = np.where(reads.late[:, None], reads.probabilities, corrected)
                predictions[stage.step] = self.read_predictions(reads.with_probabilities(probabilities))
        return predictions

    def read_predictions(self, reads: Reads) -> Predictions:
        return Predictions.of(reads, self.labels, self.outcomes)

    def encoder_predictions(self, prediction: EncoderPrediction) -> Predictions:
        """The encoder costs no tokens and no reads, and is never late."""
        zeros = np.zeros(len(self.labels))
        reads = Reads(prediction.probabilities, tokens=zeros, reads=zeros, late=zeros.astype(np.bool_))
        return replace(self.read_predictions(reads), unfamiliar=prediction.unfamiliar)


def most_probable(probabilities: Floats, outcomes: Sequence[str]) -> Ints:
    """Each row's likeliest outcome. A tie goes to the first by name, as it does in a reply."""
    by_name = np.array(sorted(range(len(outcomes)), key=outcomes.__getitem__))
    return np.asarray(by_name[probabilities[:, by_name].argmax(axis=1)])


def run_cascade(route: Route, steps: Mapping[Step, Predictions]) -> Predictions:
    """What the server would answer, given each step's predictions for every row."""
    first = steps[route[0][0]]
    rows = len(first.top)
    state = CascadeState(rows)
    chosen = first.chosen
    tokens = np.zeros(rows)
    reads = np.zeros(rows)
    for step, stop in route:
        predictions = steps[step]
        tokens += state.active * predictions.tokens
        reads += state.active * predictions.reads
        answered_here = state.advance(stop, predictions.top, predictions.late, predictions.unfamiliar)
        chosen = np.where(answered_here, predictions.chosen, chosen)
    return Predictions(state.top, chosen, first.labels, tokens, reads, state.late, state.stage, state.unfamiliar)

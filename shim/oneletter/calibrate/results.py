"""What a calibration learned, and the notes that tell the user about their rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from oneletter.calibrate.breakdown import Breakdown
from oneletter.calibrate.cascade_search import CalibrationConfig
from oneletter.calibrate.certification import CertifiedFit
from oneletter.calibrate.collect import Recalled
from oneletter.calibrate.dataset import Dataset
from oneletter.calibrate.tries import Try
from oneletter.errors import Message, printable
from oneletter.policy.encoder import MAX_CHARACTERS
from oneletter.policy.profile import Profile, QuestionPolicy

_MAX_NAMED = 5
_LABELS_EQUAL_ANSWERS = Message(
    "The model's plain answer is the label on every row. If the labels came from it, this certificate is empty: "
    "have people label a sample, or use {match}."
)


@dataclass(frozen=True)
class QuestionResult:
    policy: QuestionPolicy
    fit: CertifiedFit
    notes: list[str]
    by: Breakdown | None = None


@dataclass(frozen=True)
class Result:
    profile: Profile
    config: CalibrationConfig
    questions: list[QuestionResult]
    tries: Sequence[Try] = ()
    """The tests that it made."""


def question_notes(dataset: Dataset, recalled: Recalled, fit: CertifiedFit) -> list[str]:
    notes = [*_group_notes(dataset), *_row_notes(dataset, recalled), *dataset.notes]
    if recalled.over_budget:
        notes.append(f"Not read, as too dear for the budget: {', '.join(recalled.over_budget)}.")
    uncorrected = recalled.data.uncorrected()
    if fit.certificate and uncorrected and uncorrected.accuracy == 1:
        notes.append(_LABELS_EQUAL_ANSWERS)
    return notes


def _group_notes(dataset: Dataset) -> list[str]:
    notes = []
    largest = dataset.largest_group
    if len(largest) > 1:
        notes.append(
            f"The {len(dataset.examples):,} rows form {len(dataset.representatives):,} groups of near-copies or of one "
            f"id. The test counts one row of each. The largest has {len(largest):,} rows, such as {largest[0].where}."
        )
    conflicts = dataset.conflicts
    if conflicts:
        notes.append(f"The same text has different labels, which are all kept: {_first_few(conflicts)}.")
    return notes


def _row_notes(dataset: Dataset, recalled: Recalled) -> list[str]:
    """On the rows that could not be used in full, and the options that have no row."""
    data = recalled.data
    notes = []

    picked = sum(not example.is_random for example in dataset.examples)
    if picked and not dataset.uncertifiable_reason:
        notes.append(f"Rows picked for review, which fed the correction and not the certificate: {picked}.")

    too_long = [example.where for example in recalled.too_long]
    if too_long and data.embedded:
        notes.append(f"Too long for the model: {_first_few(too_long)}.")
    elif too_long:
        notes.append(f"Left out as too long for the model: {_first_few(too_long)}.")

    if data.embedded:
        unembedded = int((~data.embedded.vectors.any(axis=1)).sum())
        if unembedded:
            notes.append(
                f"Rows past the encoder's {MAX_CHARACTERS:,} characters, which it never answers: {unembedded}."
            )

    labelled = set(data.labels.tolist())
    unlabelled = [name for index, name in enumerate(data.names) if index not in labelled]
    if unlabelled:
        notes.append(f"No row is labelled {_first_few(unlabelled)}; a correction learns to avoid what it never sees.")

    if "reason" in data.steps:
        late = int(data.steps["reason"].late.sum())
        if data.embedded:  # the rows that are too long were kept, and are marked as late too
            late -= len(too_long)
        if late:
            notes.append(f"Rows on which reasoning ran out of time: {late}.")
    return notes


def _first_few(names: Sequence[str]) -> str:
    text = ", ".join(printable(name) for name in names[:_MAX_NAMED])
    if len(names) > _MAX_NAMED:
        text += f" and {len(names) - _MAX_NAMED} more"
    return text

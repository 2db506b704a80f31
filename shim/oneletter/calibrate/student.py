"""Fitting an encoder, the student, to the model's answers, and testing how often the two agree.

The student learns from a random sample, and then from the rows that it is least sure of, which would go to the model
anyway. Only then is the model asked about a second random sample. Its size is fixed by the first, and it is used once.

Where the model's other answers are rare, a student that never gives them would agree often enough. So its misses of
those are bounded too, as they are in a certificate.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from oneletter.calibrate.embeddings import QuestionEmbeddings, fit_encoder
from oneletter.calibrate.misses import DEFAULT_MAX_MISS, miss_targets, rows_of
from oneletter.calibrate.predictions import SKIPPED, CalibrationData, Predictions, most_probable
from oneletter.calibrate.ridge import OnStep, ignore_step
from oneletter.calibrate.risk_control import CONFIDENCE, LossCount, fixed_sequence_test, rows_needed
from oneletter.calibrate.scaling import MIN_ROWS, Ints
from oneletter.calibrate.thresholds import (
    Goal,
    Thresholds,
    by_name,
    count_misses,
    expected_coverage,
    miss_bounds,
    plan_steps,
    protect_lost,
    reaches,
)
from oneletter.errors import printable
from oneletter.policy.cascade import EncoderPrediction, EncoderStage
from oneletter.policy.estimators import Floats
from oneletter.policy.profile import Match
from oneletter.schemas.reply import Agreement

_ROUNDS = 3
_ROWS_PER_OUTCOME = 8
_MIN_FIRST_ROWS = 200
_MAX_FIRST_ROWS = 3000
_DIFFERENCES_HELD = 40  # at the bound; a rate three quarters as high then passes about half of the time
_RARE_ROWS_HELD = 60  # a student that misses one in ten then passes three times in four
_MAX_HELD_FOR_RARE = 4000

Teacher = Callable[[Ints], Awaitable[Mapping[str, Floats]]]
"""The model's distributions on these rows, for each question. A row that it cannot answer has zeros."""


@dataclass(frozen=True)
class Sizes:
    first: int
    """The rows in the first sample, and the most in each later round."""
    held: int
    """The rows that are held out for the test."""
    most_held: int
    """How far the test may grow, to hold enough rows of a rare answer."""

    @classmethod
    def of(cls, rows: int, outcomes: int, agreement: float) -> "Sizes | None":
        """None for a table too small to show that agreement and still have rows left."""
        if rows < fewest_rows(agreement):
            return None
        first_wanted = max(_MIN_FIRST_ROWS, _ROWS_PER_OUTCOME * outcomes, rows // 50)
        held_wanted = max(rows // 12, 3 * rows_needed(1 - agreement))
        held = min(held_wanted, round(_DIFFERENCES_HELD / (1 - agreement)), rows // 3)
        return cls(
            first=min(first_wanted, _MAX_FIRST_ROWS, rows // 4),
            held=held,
            most_held=max(held, min(_MAX_HELD_FOR_RARE, rows // 3)),
        )

    @property
    def most_asked(self) -> int:
        return (1 + _ROUNDS) * self.first + self.most_held

    def within(self, rows: int) -> "Sizes":
        """These sizes, where only so many of the table's rows can be drawn."""
        return Sizes(min(self.first, rows // 4), min(self.held, rows // 3), min(self.most_held, rows // 3))

    def held_for_rare(self, share: float) -> int:
        """The size of a test that holds enough rows of answers of this share. It stays as it is if none could."""
        if share * self.most_held < rows_needed(DEFAULT_MAX_MISS):
            return self.held
        return max(self.held, min(round(_RARE_ROWS_HELD / share), self.most_held))


def fewest_rows(agreement: float) -> int:
    return max(4 * rows_needed(1 - agreement), 10 * MIN_ROWS)


@dataclass(frozen=True)
class Student:
    """One question's outcomes, and the embeddings of every row that was drawn."""

    outcomes: tuple[str, ...]
    embedded: QuestionEmbeddings
    names: tuple[str, ...] = ()
    """What a message calls each outcome, if not by the outcome itself."""


@dataclass(frozen=True)
class Draws:
    """Two independent random orders of the table's rows, or their beginnings."""

    to_learn: Ints
    to_test: Ints
    for_table: bool
    """Whether the promise is for the table's own remaining rows, or for new ones from the same source."""


@dataclass(frozen=True)
class DistillResult:
    """`stage` answers the rows that `match` covers. Both are None where the student did not pass the test."""

    stage: EncoderStage | None
    match: Match | None
    fitted_rows: int
    shortfall: str | None = None
    """Why it did not pass, where that was for too few rows of a rare answer."""


@dataclass(frozen=True)
class _Fit:
    stage: EncoderStage
    cross_validated: Predictions
    """On the first sample alone: the later rows were picked for being hard, so they are no fair measure."""


@dataclass(frozen=True)
class _Test:
    """The student's answers to the rows that it is tested on."""

    held_out: Predictions
    for_misses: Predictions
    remaining: Predictions
    """The rest of the table, where the promise is about that. The model has not answered these."""


async def fit_students(
    students: Mapping[str, Student],
    draws: Draws,
    sizes: Sizes,
    agreement: float,
    teacher: Teacher,
    on_step: OnStep = ignore_step,
) -> dict[str, DistillResult]:
    """Fit and test a student for each question. They all learn from the same rows."""
    pool = draws.to_learn
    if not draws.for_table:
        # New rows are like the table's before the hard ones were picked out, so the test's rows are set aside first.
        pool = _without(pool, draws.to_test[: sizes.held])

    fitted_rows = pool[: sizes.first]
    targets = await teacher(fitted_rows)
    labels = {name: _labels(student, targets[name]) for name, student in students.items()}
    misses = {name: miss_targets(labels[name], students[name].outcomes, 1 - agreement, {}) for name in students}
    shares = [float(target.rows(labels[name]).mean()) for name in students for target in misses[name]]
    held = max((sizes.held_for_rare(share) for share in shares), default=sizes.held)
    if not draws.for_table:
        pool = _without(pool, _without(draws.to_test, fitted_rows)[:held])
    goals = {
        name: Goal(len(student.outcomes), 1 - agreement, held, misses=misses[name])
        for name, student in students.items()
    }

    for rounds_left in range(_ROUNDS, -1, -1):
        fits = await _fit_all(students, fitted_rows, targets, sizes.first, on_step)
        if not rounds_left:
            break
        on_step("finding the hardest rows")
        unsure = await asyncio.to_thread(_least_sure, students, fits, _without(pool, fitted_rows), goals, sizes)
        if len(unsure) < MIN_ROWS:
            break
        more_targets = await teacher(unsure)
        fitted_rows = np.append(fitted_rows, unsure)
        targets = {name: np.concatenate([targets[name], more_targets[name]]) for name in students}

    held_rows = _without(draws.to_test, fitted_rows)[:held]
    held_targets = await teacher(held_rows)
    remaining_rows = pool[:0]
    if draws.for_table:
        remaining_rows = _without(_without(pool, fitted_rows), held_rows)

    asked_rows = np.append(fitted_rows, held_rows)
    is_held = np.arange(len(asked_rows)) >= len(fitted_rows)
    in_miss_sample = is_held
    if draws.for_table:
        # The picked rows took many of the rare ones with them, so misses are counted on a sample of the whole table.
        in_miss_sample = np.isin(asked_rows, draws.to_test[:held])

    results = dict.fromkeys(students, DistillResult(None, None, len(fitted_rows)))
    for name, fit in fits.items():
        on_step(f"{printable(name)}: testing it on the held-out rows")
        student = students[name]
        asked = _predict(student, fit.stage, asked_rows, np.concatenate([targets[name], held_targets[name]]))
        asked = replace(asked, late=~is_held)  # the model has answered the fitted rows, so the student never does
        no_targets = np.zeros((len(remaining_rows), len(student.outcomes)))
        test = _Test(asked[is_held], asked[in_miss_sample], _predict(student, fit.stage, remaining_rows, no_targets))
        goal, _ = protect_lost(fit.cross_validated, replace(goals[name], test_rows=len(held_rows)))
        results[name] = _run_test(student, fit, test, goal, agreement, len(fitted_rows))
    return results


async def _fit_all(
    students: Mapping[str, Student], rows: Ints, targets: Mapping[str, Floats], first_sample: int, on_step: OnStep
) -> dict[str, _Fit]:
    for name, student in students.items():
        answered = np.asarray(targets[name].any(axis=1))
        student.embedded[rows[answered]].expect_fit(targets[name][answered])
    fits = {}
    for name, student in students.items():
        on_step(f"{printable(name)}: fitting on {len(rows):,} rows")
        fit = await asyncio.to_thread(_fit, student, rows, targets[name], first_sample)
        if fit:
            fits[name] = fit
    return fits


def _fit(student: Student, rows: Ints, targets: Floats, first_sample: int) -> _Fit | None:
    """None if the model answered too few rows of the first sample."""
    answered = np.asarray(targets.any(axis=1))
    random_rows = int(answered[:first_sample].sum())
    if random_rows < MIN_ROWS:
        return None
    stage, predicted = fit_encoder(student.embedded[rows[answered]], targets[answered])
    on_random_rows = EncoderPrediction(predicted.probabilities[:random_rows], predicted.unfamiliar[:random_rows])
    return _Fit(stage, _compare(student, on_random_rows, targets[answered][:random_rows]))


def _least_sure(
    students: Mapping[str, Student], fits: Mapping[str, _Fit], rows: Ints, goals: Mapping[str, Goal], sizes: Sizes
) -> Ints:
    """Up to half of the rows that the student looks set to pass on, and never so many that too few are left to test."""
    if not fits:
        return rows[:0]
    coverage = {name: expected_coverage(fit.cross_validated, goals[name]) for name, fit in fits.items()}
    promising = [name for name in fits if coverage[name]] or list(fits)
    scores = [_gate_scores(students[name], fits[name].stage, rows) for name in promising]
    passed_on = (1 - min(coverage[name] for name in promising)) * len(rows)
    count = min(sizes.first, int(passed_on / 2), max(len(rows) - 2 * sizes.held, 0))
    return rows[np.argsort(np.min(scores, axis=0), kind="stable")[:count]]


def _run_test(
    student: Student, fit: _Fit, test: _Test, goal: Goal, agreement: float, fitted_rows: int
) -> DistillResult:
    """Find the thresholds above which the student agrees with the model. The loss is a different answer."""

    def count_differences(thresholds: Thresholds) -> list[LossCount]:
        answered = reaches(test.held_out, thresholds)
        remaining = int(reaches(test.remaining, thresholds).sum())
        differences = LossCount.of(loss=test.held_out.wrong, subset=answered, bound=goal.max_error, remaining=remaining)
        return [differences, *count_misses(test.for_misses, thresholds, goal)]

    passed = fixed_sequence_test(plan_steps(fit.cross_validated, goal), count_differences)
    if passed is None:
        return DistillResult(None, None, fitted_rows, _too_few_rare_rows(student, test, goal))
    differences, *misses = passed.counts
    promise = Agreement(
        min_agreement=agreement,
        confidence=CONFIDENCE,
        rows=goal.test_rows,
        miss_bounds=miss_bounds(goal, misses, student.outcomes) or None,
    )
    stop, stop_by_answer = by_name(passed.candidate, student.outcomes)
    match = Match(
        agreement=promise, answered=differences.rows, differed=differences.losses, stop_by_answer=stop_by_answer
    )
    return DistillResult(fit.stage.model_copy(update={"stop": stop}), match, fitted_rows)


def _too_few_rare_rows(student: Student, test: _Test, goal: Goal) -> str | None:
    for target in goal.misses:
        present = int(target.rows(test.for_misses.labels).sum())
        needed = rows_needed(target.max_miss)
        if present < needed:
            rows = rows_of(target.options(student.names or student.outcomes))
            return f"showing that it keeps {rows} takes {needed} of them in its test, which had {present}"
    return None


def _predict(student: Student, stage: EncoderStage, rows: Ints, targets: Floats) -> Predictions:
    return _compare(student, student.embedded[rows].predict(stage), targets)


def _compare(student: Student, predicted: EncoderPrediction, targets: Floats) -> Predictions:
    """The student's answers, with the model's as their labels."""
    labels = _labels(student, targets)
    is_random = np.ones(len(labels), dtype=np.bool_)
    return CalibrationData(student.outcomes, labels, is_random, {}).encoder_predictions(predicted)


def _labels(student: Student, targets: Floats) -> Ints:
    return np.where(targets.any(axis=1), most_probable(targets, student.outcomes), SKIPPED)


def _gate_scores(student: Student, stage: EncoderStage, rows: Ints) -> Floats:
    predicted = student.embedded[rows].predict(stage)
    return np.where(predicted.unfamiliar, 0, predicted.probabilities.max(axis=1))


def _without(rows: Ints, others: Ints) -> Ints:
    return rows[~np.isin(rows, others)]

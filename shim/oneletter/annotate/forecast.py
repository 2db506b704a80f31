"""What the labels so far would automate, and which other rows would teach most (active learning).

No certifying row is ever looked at, so a forecast cannot bias the certificate.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

import numpy as np

from oneletter.annotate.sample import Sample
from oneletter.annotate.sampling import SampledRow
from oneletter.calibrate.cascade_search import CalibrationConfig, fit_cascade
from oneletter.calibrate.embeddings import QuestionEmbeddings, fit_encoder
from oneletter.calibrate.misses import MissTarget, rows_of
from oneletter.calibrate.predictions import SKIPPED, CalibrationData, Predictions
from oneletter.calibrate.risk_control import LabelProgress, Round, alpha_spending, rows_needed
from oneletter.calibrate.thresholds import certify_steps, plan_steps
from oneletter.files import digest
from oneletter.policy.encoder import CachingEncoder, Encoder
from oneletter.report.blocks import as_percent
from oneletter.schemas.levels import outcome_names
from oneletter.schemas.request import Question, Text
from oneletter.tables.layouts import reached_marks

_MIN_LABELS = 20
_TESTS_AHEAD = 3
_TESTS_AHEAD_FOR_RARE_ROWS = 8
_BOOTSTRAP_DRAWS = 40
_MIN_GAIN = 0.05  # a later test is worth mentioning if it automates this much more

Labelled = Sequence[tuple[Text, str]]


@dataclass(frozen=True)
class LabelSnapshot:
    """One question's labels at one moment. A thread may work on this while more are given."""

    question: Question
    fitting: Labelled
    """The random fitting rows, in the order of the draw."""
    fitting_in_test: int
    """How many of those the largest complete test would learn from."""
    skipped: Sequence[Text]
    """Random fitting rows with no label. They stand for the certifying rows that will count as wrong."""
    picked: Labelled
    progress: LabelProgress
    total_certifying: int | None
    is_held_back: bool = False
    """Whether a larger test has its labels, but for a row that still waits."""
    done_beyond: int = 0
    """How many random rows are labelled or skipped after one that still waits."""

    @classmethod
    def of(cls, sample: Sample, name: str) -> Self:
        """It has the rows that `calibrate` would reach in the file."""
        labelled = {item.mark.place for item in sample.items if name in item.labels}
        marks = reached_marks(name, [item.mark for item in sample.items], labelled)
        progress = LabelProgress.of(marks)
        reached = [sample.items[mark.place - 1] for mark in marks]
        drawn_to_fit = [item for item in reached if item.mark.purpose == "fit"]
        fitting = [item for item in drawn_to_fit if name in item.labels]
        picked = [item for item in sample.items if item.mark.purpose == "picked" and name in item.labels]
        done = [item.mark for item in sample.items if item.is_done(name)]
        last_reached = max((mark.place for mark in marks), default=0)
        return cls(
            question=sample.questions[name],
            fitting=[(item.state, item.labels[name]) for item in fitting],
            fitting_in_test=sum(progress.uses(item.mark) for item in fitting),
            skipped=[item.state for item in drawn_to_fit if name not in item.labels],
            picked=[(item.state, item.labels[name]) for item in picked],
            progress=progress,
            total_certifying=sample.total_certifying,
            is_held_back=(LabelProgress.of(done).until or 0) > last_reached,
            done_beyond=sum(mark.place > last_reached and mark.purpose != "picked" for mark in done),
        )

    def labels_to(self, test: Round) -> int:
        """How many more labels fill a test. One row that is out with someone must not stop the count for all."""
        return max(1, self.progress.labels_to(test) - self.done_beyond)

    def coming_tests(self, count: int) -> list[Round]:
        if self.progress.ahead is None:
            return []
        tests = alpha_spending(self.total_certifying, self.progress.first)
        return list(islice((test for test in tests if test.rows > self.progress.certifying), count))

    @property
    def can_suggest(self) -> bool:
        return _is_enough([*self.fitting, *self.picked])


@dataclass(frozen=True)
class Forecast:
    """The share of rows automated by calibrating `now`, and `later`, after `more_labels`. None where it is unknown."""

    now: float | None
    later: float | None = None
    more_labels: int | None = None
    rare: str | None = None
    """How many rows a bound on misses has and needs, where the next test will have too few."""
    is_held_back: bool = False

    def describe(self, max_error: float) -> str:
        shares = self._describe_shares(max_error)
        if self.is_held_back:
            shares = "the next test waits for an earlier row that is still open"
        if self.rare:
            return f"{shares}. {self.rare}"
        return shares

    def _describe_shares(self, max_error: float) -> str:
        at_error = f"at {as_percent(max_error)} error"
        more = f"{self.more_labels or 0:,} more"
        if self.now and self.later and self.later > self.now:
            return f"about {self.now:.0%} automated {at_error}; about {self.later:.0%} with {more}"
        if self.now:
            return f"about {self.now:.0%} automated {at_error}"
        if self.later:
            return f"nothing certified yet; about {self.later:.0%} automated {at_error} with {more}"
        if not self.more_labels:
            return f"nothing automated {at_error} so far"
        if self.now is None and self.later is None:
            return f"too few labels for an estimate; the next test is after {more}"
        return f"nothing automated {at_error} so far; the next test is after {more}"


class Forecaster:
    """Forecasts for the encoder alone, so a cascade with a model may do better.

    It assumes that more labels make the test larger, and takes no credit for what they will teach.
    """

    def __init__(
        self, encoder: Encoder, max_error: float, max_miss: Mapping[str, Mapping[str, float]] | None = None
    ) -> None:
        self._encoder = CachingEncoder(encoder)
        self._max_error = max_error
        self._max_miss = max_miss or {}
        # Fitting is slow, so each call of `forecast` reuses what the one before it fitted.
        self._predictions: dict[str, Predictions] = {}
        self._previous_predictions: dict[str, Predictions] = {}

    def forecast(self, snapshots: Mapping[str, LabelSnapshot]) -> dict[str, Forecast]:
        self._previous_predictions = self._predictions
        self._predictions = {}
        forecasts = {}
        for name, snapshot in snapshots.items():
            config = CalibrationConfig(self._max_error, max_miss=self._max_miss.get(name, {}))
            forecast = self._forecast_question(snapshot, config)
            rare = _describe_rare_rows(snapshot, config)
            forecasts[name] = replace(forecast, rare=rare, is_held_back=snapshot.is_held_back)
        return forecasts

    def suggest(
        self, snapshots: Mapping[str, LabelSnapshot], rows: Sequence[SampledRow]
    ) -> list[tuple[SampledRow, dict[str, str]]]:
        """Each row with its likeliest label for every question that has enough labels, the least sure row first."""
        snapshots = {name: snapshot for name, snapshot in snapshots.items() if snapshot.can_suggest}
        if not rows or not snapshots:
            return []
        vectors = self._encoder.embed([row.state for row in rows])
        confidence = np.ones(len(rows))
        suggestions: list[dict[str, str]] = [{} for _ in rows]
        for name, snapshot in snapshots.items():
            outcomes = snapshot.question.outcomes
            embeddings, labels = self._embed_labelled(snapshot.question, [*snapshot.fitting, *snapshot.picked])
            stage, _ = fit_encoder(embeddings, np.eye(len(outcomes))[labels])
            probabilities = stage.head.predict_proba(vectors)
            confidence = np.minimum(confidence, probabilities.max(axis=1))
            for suggestion, likeliest in zip(suggestions, probabilities.argmax(axis=1), strict=True):
                suggestion[name] = outcomes[likeliest]
        return [(rows[index], suggestions[index]) for index in np.argsort(confidence, kind="stable")]

    def _forecast_question(self, snapshot: LabelSnapshot, config: CalibrationConfig) -> Forecast:
        """The later share is that of the first coming test with a clear gain, or else that of the next test."""
        progress = snapshot.progress
        now = None
        if progress.filled:
            now = self._share_automated(snapshot, snapshot.fitting[: snapshot.fitting_in_test], progress.filled, config)

        forecasts = []
        for test in snapshot.coming_tests(_TESTS_AHEAD):
            later = self._share_automated(snapshot, snapshot.fitting, test, config)
            forecasts.append(Forecast(now, later, snapshot.labels_to(test)))
            if later and later >= (now or 0) + _MIN_GAIN:
                return forecasts[-1]
        return forecasts[0] if forecasts else Forecast(now)

    def _share_automated(
        self, snapshot: LabelSnapshot, labelled: Labelled, test: Round, config: CalibrationConfig
    ) -> float | None:
        if not _is_enough(labelled) or not test.rows:
            return None
        key = digest([snapshot.question.model_dump(), labelled, snapshot.skipped])
        if key in self._previous_predictions:
            self._predictions[key] = self._previous_predictions[key]
        elif key not in self._predictions:
            self._predictions[key] = self._cross_validate(snapshot, labelled, test, config)
        return _bootstrap_share(self._predictions[key], snapshot.question.outcomes, test, config)

    def _cross_validate(
        self, snapshot: LabelSnapshot, labelled: Labelled, test: Round, config: CalibrationConfig
    ) -> Predictions:
        """Predictions for the labelled rows and the skipped ones, each by a model that has not seen the row."""
        embeddings, labels = self._embed_labelled(snapshot.question, labelled)
        is_random = np.full(len(labels), True)
        data = CalibrationData(snapshot.question.outcomes, np.array(labels), is_random, {}, embeddings)
        cascade = fit_cascade(data, replace(config, risk=test.risk), test.rows)
        if not snapshot.skipped:
            return cascade.cross_validated

        skipped = replace(
            data,
            labels=np.full(len(snapshot.skipped), SKIPPED),
            embedded=self._embeddings(snapshot.question, snapshot.skipped),
        )
        return _concatenate(cascade.cross_validated, cascade.predict(skipped))

    def _embed_labelled(self, question: Question, labelled: Labelled) -> tuple[QuestionEmbeddings, list[int]]:
        embeddings = self._embeddings(question, [state for state, _ in labelled])
        return embeddings, [question.outcomes.index(label) for _, label in labelled]

    def _embeddings(self, question: Question, states: Sequence[Text]) -> QuestionEmbeddings:
        return QuestionEmbeddings.of(self._encoder, question, states, self._encoder.embed(states))


def _bootstrap_share(
    predictions: Predictions, outcomes: Sequence[str], test: Round, config: CalibrationConfig
) -> float:
    """The share that the test certifies three times in four, on rows resampled from these predictions.

    The largest share that could be expected to pass is far too hopeful: a small test often fails at its first step.
    """
    goal, _ = replace(config, risk=test.risk).final_goal(outcomes, predictions, test.rows)
    steps = plan_steps(predictions, goal)
    size = len(predictions.top)
    random = np.random.default_rng(0)
    shares = []
    for _ in range(_BOOTSTRAP_DRAWS):
        population = random.integers(size, size=size)  # the predictions are only a sample too
        rows = random.choice(population, test.rows)
        passed = certify_steps(steps, predictions[rows], goal)
        shares.append(passed.counts[0].rows / test.rows if passed else 0)
    return int(np.quantile(shares, 0.25) * 20) / 20  # rounded down to 5%, since it is no more exact than that


def _describe_rare_rows(snapshot: LabelSnapshot, config: CalibrationConfig) -> str | None:
    """For each bound on misses that the next test looks set to have too few rows for, what it has and needs."""
    test = snapshot.progress.ahead or snapshot.progress.filled
    if test is None or len(snapshot.fitting) < _MIN_LABELS:
        return None
    outcomes = snapshot.question.outcomes
    names = list(outcome_names(snapshot.question).values())
    labels = np.array([outcomes.index(label) for _, label in snapshot.fitting])
    sentences = []
    for target in config.goal(outcomes, labels, test.rows).misses:
        found = int(target.rows(labels).sum())
        share = found / len(labels)
        needed = rows_needed(target.max_miss, test.risk)
        if share * test.rows >= needed:
            continue
        rows = rows_of(target.options(names))
        sentences.append(
            f"To miss at most {as_percent(target.max_miss)}, a test needs {needed} of {rows}. "
            f"This half has {found} in {len(labels):,}, so the test will have about {share * test.rows:.0f}."
        )
        if found:
            sentences.append(_describe_labels_to_go(snapshot, target, share))
    return " ".join(sentences) or None


def _describe_labels_to_go(snapshot: LabelSnapshot, target: MissTarget, share: float) -> str:
    """`share` is that of the target's rows among all."""
    for test in snapshot.coming_tests(_TESTS_AHEAD_FOR_RARE_ROWS):
        if share * test.rows >= rows_needed(target.max_miss, test.risk):
            return f"At that rate, it takes about {snapshot.labels_to(test):,} more labels."
    return "At that rate, this table has too few."


def _concatenate(first: Predictions, second: Predictions) -> Predictions:
    names = [name for name, values in vars(first).items() if values is not None]
    return Predictions(**{name: np.append(getattr(first, name), getattr(second, name)) for name in names})


def _is_enough(labelled: Labelled) -> bool:
    """Whether there is anything to learn from these labels."""
    return len(labelled) >= _MIN_LABELS and len({label for _, label in labelled}) > 1

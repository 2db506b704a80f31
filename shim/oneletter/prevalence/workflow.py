"""The counting workflow, which the command and the library both run."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
from scipy.stats import binomtest, kstest

from oneletter.calibrate.scaling import Ints
from oneletter.decide.questions import questions_by_id
from oneletter.errors import Message
from oneletter.policy.profile import QuestionPolicy, load_profile, question_digest
from oneletter.policy.row_hashes import OutOfFold, duplicate_key
from oneletter.prevalence.dataset import AnsweredTexts, Answers, Label, RandomLabels, shared_columns
from oneletter.prevalence.estimator import (
    NO_ANSWER,
    Count,
    Texts,
    confidence_bands,
    estimate_counts,
    size_classes,
    stratify,
)
from oneletter.progress import SILENT, Progress
from oneletter.report.blocks import shared_notes
from oneletter.schemas.request import Question
from oneletter.schemas.tags import TagSet, by_column
from oneletter.tables.cells import fold
from oneletter.tables.labels import answer_names, answer_words
from oneletter.tables.layouts import is_review, is_sample
from oneletter.tables.table import Table, some

Method = Literal["answers", "out_of_fold", "labels_alone"]

_METHODS_BY_PRECEDENCE: tuple[Method, ...] = ("out_of_fold", "answers", "labels_alone")
_SIGNIFICANCE = 0.001


@dataclass(frozen=True)
class CountOptions:
    columns: Sequence[str] = ()
    by: str | None = None
    profiles: Sequence[Path] = ()
    prefix: str = ""
    group: str | None = None


# The fields of these three are the keys of `count --json`.


@dataclass(frozen=True)
class OptionCount:
    count: int
    low: int
    high: int
    share: float
    share_low: float
    share_high: float
    answered: int
    """The rows that have this answer in the table."""
    labelled: int
    labels_to_halve: int | None = None
    """How many more labels would halve the interval. None for a part, and where the count is exact."""


@dataclass(frozen=True)
class PartCount:
    rows: int
    labels: int
    options: dict[str, OptionCount]


@dataclass(frozen=True)
class QuestionCount(PartCount):
    method: Method
    notes: list[str]
    by: dict[str, PartCount] = field(default_factory=dict)
    levels: dict[str, str] = field(default_factory=dict)
    """For a score, the words of each of its `options`."""


def count_table(
    table: Table,
    samples: Sequence[Table],
    questions: Mapping[str, Question],
    options: CountOptions,
    progress: Progress = SILENT,
) -> dict[str, QuestionCount]:
    """Estimate each option's true count in an answered table, from labelled random samples of it."""
    policies = {policy.digest: policy for path in options.profiles for policy in load_profile(path).questions}
    if not options.columns:
        options = replace(options, columns=_calibrated_column(policies.values(), [table, *samples]))
    columns = options.columns or shared_columns(table, samples, questions)
    answered = AnsweredTexts(table, questions, columns, options.prefix, options.by, progress)
    random = RandomLabels(answered, questions, options.columns)
    for sample in samples:
        random.read(sample)
    for name in questions:
        random.check_any(name)
    group_rows = answered.copies
    if options.group or any(map(is_sample, samples)):
        group_rows = answered.group_rows(options.group, progress)
    is_hand_drawn = not all(is_sample(sample) or is_review(sample) for sample in samples)

    counts = {}
    for name, question in questions.items():
        labels = random.labels[name]
        texts = _texts(answered, name, labels, group_rows)
        notes = _notes_on_rows(answered, random, name, texts)
        if is_hand_drawn and _is_from_one_stretch(texts):
            notes.append(
                "Warning: the labelled rows are not spread over the table as a random sample would be. "
                "If they were not drawn at random, these intervals do not hold."
            )

        policy = policies.get(question_digest(question))
        method, texts, remarks = _choose_answers(texts, answered, name, labels, policy, options)
        counts[name] = _count_question(question, texts, answered, name, method, notes + remarks)

    counts_by_column = {}
    for column, asked in by_column(questions).items():
        if isinstance(asked, TagSet):
            counts_by_column[column] = _join_tags({tag: counts[name] for tag, name in asked.ids.items()})
        else:
            counts_by_column[column] = counts[column]
    return counts_by_column


def _calibrated_column(policies: Iterable[QuestionPolicy], tables: Sequence[Table]) -> list[str]:
    """The one column that the profiles read, if there is one and all the tables have it."""
    names = {policy.state.column if policy.state else None for policy in policies}
    if len(names) != 1:
        return []
    (name,) = names
    if name is None or not all(table.find_all(name) for table in tables):
        return []
    return [name]


def _join_tags(counts: Mapping[str, QuestionCount]) -> QuestionCount:
    """One count with each tag as an option. A note names any tag for which the answers were not used."""

    def join(parts: Mapping[str, PartCount]) -> PartCount:
        options = {tag: part.options["yes"] for tag, part in parts.items()}
        return PartCount(
            max(part.rows for part in parts.values()), min(part.labels for part in parts.values()), options
        )

    methods = {count.method for count in counts.values()}
    method = next(method for method in _METHODS_BY_PRECEDENCE if method in methods)
    notes = shared_notes({tag: count.notes for tag, count in counts.items()})
    values = next(iter(counts.values())).by
    by = {value: join({tag: count.by[value] for tag, count in counts.items()}) for value in values}
    whole = join(counts)
    return QuestionCount(whole.rows, whole.labels, whole.options, method, notes, by)


def questions_in(profiles: Sequence[Path]) -> dict[str, Question]:
    """The questions to count when the user gives none."""
    return questions_by_id([policy.summary for path in profiles for policy in load_profile(path).questions])


def _texts(answered: AnsweredTexts, name: str, labels: Sequence[Label], group_rows: Ints) -> Texts:
    answers = answered.answers[name]
    return Texts(
        copies=answered.copies,
        size_class=size_classes(answered.copies, group_rows, len(labels)),
        answers=np.array(answers.chosen),
        confidence=np.array(answers.confidence),
        sampled=np.array([label.text for label in labels]),
        labels=np.array([label.outcome for label in labels]),
    )


# A classifier is right too often on the rows that it learned from. Those answers would hide its errors on the rest.


def _choose_answers(
    texts: Texts,
    answered: AnsweredTexts,
    name: str,
    labels: Sequence[Label],
    policy: QuestionPolicy | None,
    options: CountOptions,
) -> tuple[Method, Texts, list[str]]:
    """The texts with the answers that may be relied on, and any notes for the user."""
    answers = answered.answers[name]
    reason = _reason_to_ignore_answers(answers, labels, policy, options)
    if reason:
        return _labels_alone(texts, reason)

    method: Method = "answers"
    if policy:
        method, texts = _with_out_of_fold_answers(texts, policy, answered, labels)
    if not answers.has_confidence:
        texts = texts.without_confidence()
    if method == "out_of_fold" and _is_unlike_table(texts, confidence_bands(texts.confidence)):
        # Where a fit has learned little, leaving a row out moves its probability more than its text does.
        texts = texts.without_confidence()

    if not _is_unlike_table(texts, texts.answers):
        return method, texts, []
    if method == "out_of_fold":
        reason = "the profile's answers to the sample are unlike the table's. Is it the one that answered?"
        return _labels_alone(texts, reason)
    warning = (
        "Warning: the model answered the labelled rows unlike the rest of the table. The count allows "
        "for that, but it does not hold if the rows were picked by their text or their label."
    )
    return method, texts, [warning]


def _labels_alone(texts: Texts, reason: str) -> tuple[Method, Texts, list[str]]:
    note = Message("The model's answers are not used, so the intervals are wider: {why}", why=reason)
    return "labels_alone", texts.without_answers(), [note]


def _reason_to_ignore_answers(
    answers: Answers, labels: Sequence[Label], policy: QuestionPolicy | None, options: CountOptions
) -> str | None:
    """Why the sample's answers may have been shaped by its labels, with no way to undo that."""
    if any(label.text in answers.merged for label in labels):
        return "`merge` has put people's labels in place of the sample's answers. Give the table that `batch` wrote."
    if policy is None and not answers.is_gated:
        return None
    if not options.profiles:
        return Message("they are a profile's, which may have learned from these labels. Give it as {profile}.")
    if policy is None:
        return "they are a profile's, and the one given does not have this question."
    if policy.match:  # it learned from the model, and from no labels
        return None
    if not answers.is_gated:
        return Message("the table has no gates. If no profile answered it, leave out {profile}.")
    if policy.out_of_fold is None:
        return "the profile does not record how it answers the rows that it learned from. Calibrate again."
    if not _reads_same_state(policy, labels, options.columns):
        return Message("the profile cannot recognise its rows. Name the columns that it read, with {column}.")
    return None


def _reads_same_state(policy: QuestionPolicy, labels: Sequence[Label], columns: Sequence[str]) -> bool:
    """Only then can the profile recognise the rows that it learned from."""
    assert policy.labelled_rows is not None
    if any(policy.labelled_rows.has(label.state) for label in labels):
        return True
    if policy.state is None or policy.state.departure(labels[0].state):
        return False
    return policy.state.column is None or [fold(policy.state.column)] == list(map(fold, columns))


def _with_out_of_fold_answers(
    texts: Texts, policy: QuestionPolicy, answered: AnsweredTexts, labels: Sequence[Label]
) -> tuple[Method, Texts]:
    """Give each text that the profile learned from the answer of a fit that left it out."""
    if policy.labelled_rows is None or policy.out_of_fold is None:
        return "answers", texts
    keys = answered.indexes | {duplicate_key(label.state): label.text for label in labels}
    answers, confidence = texts.answers.copy(), texts.confidence.copy()
    method: Method = "answers"
    for key, text in keys.items():
        position = policy.labelled_rows.position(key)
        if position is None or answers[text] == NO_ANSWER:
            continue
        if policy.out_of_fold.answers[position] != OutOfFold.NOT_FITTED:
            answers[text] = policy.out_of_fold.answers[position]
            confidence[text] = policy.out_of_fold.probabilities[position]
            method = "out_of_fold"
    return method, replace(texts, answers=answers, confidence=confidence)


# Signs that a sample is not random. Only texts of the commonest class are compared, since those had equal chances.


def _comparable(texts: Texts) -> tuple[Ints, Ints]:
    """The indexes of those texts, and of the sampled ones among them."""
    commonest = np.bincount(texts.size_class).argmax()
    population = np.flatnonzero(texts.size_class == commonest)
    return population, np.intersect1d(population, texts.sampled)


def _is_from_one_stretch(texts: Texts) -> bool:
    population, sampled = _comparable(texts)
    if not len(sampled):
        return False
    places = (np.searchsorted(population, sampled) + 0.5) / len(population)
    return bool(kstest(places, "uniform").pvalue < _SIGNIFICANCE)


def _is_unlike_table(texts: Texts, kinds: Ints) -> bool:
    """Whether the sample has more or fewer texts of some kind than chance explains."""
    population, sampled = _comparable(texts)
    if not len(sampled):
        return False
    values, in_table = np.unique(kinds[population], return_counts=True)
    for value, total in zip(values, in_table, strict=True):
        in_sample = int((kinds[sampled] == value).sum())
        if binomtest(in_sample, len(sampled), total / len(population)).pvalue < _SIGNIFICANCE / len(values):
            return True
    return False


# The result


def _notes_on_rows(answered: AnsweredTexts, random: RandomLabels, name: str, texts: Texts) -> list[str]:
    counts = {
        "Rows with no text, which are not counted": answered.empty_rows,
        "Labels on review or least-sure rows, which are no random sample and are left out": random.not_random[name],
        "Labelled rows that are not in the table, and are left out": random.not_in_table[name],
        "Skipped rows, for which the intervals allow any label": int((texts.labels == NO_ANSWER).sum()),
    }
    notes = [f"{what}: {count:,}." for what, count in counts.items() if count]
    notes += random.held_back[name]

    # One label on a text that fills more rows than a label stands for is worth more than a random one.
    unlabelled = np.flatnonzero((texts.tally(texts.labels != NO_ANSWER) == 0) & (texts.copies > 1))
    repeated = unlabelled[texts.copies[unlabelled] >= 2 * texts.copies.sum() / len(texts.labels)]
    if len(repeated):
        repeated = repeated[np.argsort(-texts.copies[repeated], kind="stable")]
        notes.append(
            Message(
                "Texts that are often repeated and have no label fill {rows} rows. To narrow the intervals, "
                "label these in a further {labels} table: {places}.",
                rows=f"{texts.copies[repeated].sum():,}",
                places=some([f"{answered.table.path}:{answered.first_rows[text]}" for text in repeated]),
            )
        )
    return notes


def _count_question(
    question: Question, texts: Texts, answered: AnsweredTexts, name: str, method: Method, notes: list[str]
) -> QuestionCount:
    names = list(answer_names(question).values())
    table_answers = np.array(answered.answers[name].chosen)

    def count_part(copies: Ints) -> PartCount:
        part = texts.within(copies)
        rows = int(copies.sum())
        options = {}
        for outcome, count in enumerate(estimate_counts(part, len(names), whole=texts)):
            with_answer = int(copies[table_answers == outcome].sum())
            options[names[outcome]] = _option_count(count, rows, with_answer, int((part.labels == outcome).sum()))
        return PartCount(rows, int((part.labels != NO_ANSWER).sum()), options)

    whole = count_part(texts.copies)
    to_halve = [_labels_to_halve(texts, outcome) for outcome in range(len(names))]
    if len(names) == 2:  # they share one interval
        to_halve[1] = to_halve[0]
    options = {}
    for outcome, (option, count) in enumerate(whole.options.items()):
        with_answer = answered.answers[name].rows[outcome]
        options[option] = replace(count, answered=with_answer, labels_to_halve=to_halve[outcome])
    parts = {value: count_part(copies) for value, copies in answered.parts()}
    return QuestionCount(whole.rows, whole.labels, options, method, notes, parts, answer_words(question))


def _option_count(count: Count, rows: int, answered: int, labelled: int) -> OptionCount:
    """The interval is rounded outwards, apart from the error of floating point."""
    low = max(0, math.floor(count.low + 1e-6))
    high = min(rows, math.ceil(count.high - 1e-6))
    shares = [round(value / rows, 6) for value in (max(0.0, count.estimate), low, high)]
    return OptionCount(round(count.estimate), low, high, shares[0], shares[1], shares[2], answered, labelled)


def _labels_to_halve(texts: Texts, outcome: int) -> int | None:
    """To two digits. None if every text has a label."""
    unlabelled = int((texts.tally(texts.labels != NO_ANSWER) == 0).sum())
    if not unlabelled:
        return None
    labels = math.ceil(stratify(texts, outcome).share_to_halve() * unlabelled)
    return min(unlabelled, int(float(f"{labels:.2g}")))

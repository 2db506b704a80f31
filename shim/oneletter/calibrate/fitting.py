"""From each question's rows to its policy. All the tests are planned first, so that questions can share their fits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import compress

import numpy as np

from oneletter.calibrate.breakdown import ByColumn
from oneletter.calibrate.cascade_search import CalibrationConfig
from oneletter.calibrate.certification import CertifiedFit, Holdout, choose_holdout, expect_fits, fit_and_certify
from oneletter.calibrate.collect import Recalled, StepConfig
from oneletter.calibrate.dataset import Dataset
from oneletter.calibrate.embeddings import QuestionEmbeddings, TableEmbeddings
from oneletter.calibrate.encoder_choice import Unreadable
from oneletter.calibrate.out_of_fold import out_of_fold_answers
from oneletter.calibrate.results import QuestionResult, question_notes
from oneletter.calibrate.ridge import OnStep
from oneletter.calibrate.risk_control import Round
from oneletter.calibrate.tries import Try, TryLog, risk_of_try, round_rows
from oneletter.errors import Message, Stopped, printable
from oneletter.files import digest
from oneletter.policy.encoder import Encoder, Vectors
from oneletter.policy.profile import QuestionPolicy, confirm_threshold, instructions_digest, question_digest
from oneletter.policy.row_hashes import RowHashes
from oneletter.schemas.request import Question, Text
from oneletter.schemas.tags import tag_of


class StepReporter:
    """Tells a job's progress which question and step a thread is on. `begin` is from `Progress.steps`."""

    def __init__(self, begin: Callable[[int, str], None]) -> None:
        self._begin = begin
        self._done = 0
        self._prefix = ""
        self._closed = False

    def question(self, done: int, name: str) -> None:
        self._done = done
        self._prefix = f"{printable(name)}: "

    def step(self, step: str) -> None:
        if self._closed:
            raise Stopped("nobody is waiting for this calibration")
        self._begin(self._done, self._prefix + step)

    def close(self) -> None:
        """End the thread at its next step. Cancelling its task, as Ctrl-C does, would leave it running."""
        self._closed = True


@dataclass(frozen=True)
class EmbeddedStates:
    """The distinct states of all the questions, by their keys, with a vector for each."""

    encoder: Encoder
    states: Mapping[str, Text]
    vectors: Vectors

    def by_question(
        self, questions: Mapping[str, Question], datasets: Mapping[str, Dataset], on_step: OnStep
    ) -> dict[str, QuestionEmbeddings]:
        """Each question's embeddings, in the order of its examples."""
        table = TableEmbeddings.of(self.encoder, list(self.states.values()), self.vectors, on_step)
        positions = {key: position for position, key in enumerate(self.states)}
        embeddings = {}
        for name, question in questions.items():
            rows = np.array([positions[example.key] for example in datasets[name].examples])
            embeddings[name] = table.for_question(question)[rows]
        return embeddings


@dataclass(frozen=True)
class QuestionTask:
    name: str
    question: Question
    dataset: Dataset
    recalled: Recalled


@dataclass(frozen=True)
class Plan:
    """How one question is to be tested."""

    task: QuestionTask
    config: CalibrationConfig
    """With this test's part of the risk."""
    holdout: Holdout
    this_try: Try | None
    """What to record, if there is a test."""


def plan_test(
    task: QuestionTask, asked: CalibrationConfig, steps: StepConfig, log: TryLog, models: Sequence[str | None]
) -> Plan:
    """`models` has the fingerprints of the model and the encoder."""
    dataset = task.dataset
    data = task.recalled.data
    test = None
    examples = dataset.examples
    if dataset.label_progress:
        test = dataset.label_progress.filled
        if test is None:
            return Plan(task, asked, choose_holdout(data, asked, dataset.uncertifiable_reason), None)
        examples = [example for example in examples if example.certifying]
        asked = replace(asked, holdout=None)  # a sample ignores it, so it makes no other try

    question = question_digest(task.question)
    inputs = _digest_inputs(task, asked, steps, models)
    number = log.number_of(question, inputs, {example.duplicate_key for example in examples}, test)
    config = replace(asked, risk=_risk(number, test))
    if number > 1:
        dataset.notes.append(_describe_try(number, config.risk, test))

    holdout = choose_holdout(data, config, dataset.uncertifiable_reason)
    if holdout.shortfall:
        return Plan(task, config, holdout, None)
    keys = [example.duplicate_key for example in compress(task.recalled.examples, holdout.rows)]
    certifying = RowHashes.of_keys(keys, question)
    this_try = Try(question=question, inputs=inputs, number=number, certifying=certifying, round_rows=round_rows(test))
    return Plan(task, config, holdout, this_try)


def _digest_inputs(
    task: QuestionTask, asked: CalibrationConfig, steps: StepConfig, models: Sequence[str | None]
) -> str:
    """A hash of all that decides the result of a test."""
    rows = [(example.key, example.label, example.group, example.is_random) for example in task.dataset.examples]
    settings = [repr(replace(asked, suspends=True)), repr(replace(steps, encoder=""))]
    wide_steps = [step for step, reads in task.recalled.data.steps.items() if reads.wide is not None]
    return digest([rows, settings, models, wide_steps])


def _risk(number: int, test: Round | None) -> float:
    """What try `number` may take. `test` is the round, if it is on a sample."""
    if test is None:
        return risk_of_try(number)
    if number == 1:
        return test.risk
    return min(test.risk, risk_of_try(number))


def _describe_try(number: int, risk: float, test: Round | None) -> str:
    if test:
        return (
            "These rows have been tested before, with other labels or settings. "
            f"So this try may take only a {risk:.2%} chance of a false certificate."
        )
    return (
        f"This is try {number} on these rows, so it may take only {risk:.2%} of the 5% chance of a "
        "false certificate. Fresh rows start anew, and a sample from `oneletter label` may grow."
    )


def fit_questions(plans: Sequence[Plan], by: ByColumn | None, reporter: StepReporter) -> list[QuestionResult]:
    for plan in plans:
        expect_fits(plan.task.recalled.data, plan.holdout)
    count_unreadable = lru_cache(maxsize=1)(Unreadable.of)  # most questions are labelled on the same rows

    results = []
    for done, plan in enumerate(plans):
        reporter.question(done, plan.task.name)
        data = plan.task.recalled.data
        fit = fit_and_certify(data, plan.config, plan.holdout, reporter.step)

        notes: list[str] = []
        texts = data.embedded.texts if data.embedded else None
        if texts:
            unreadable = count_unreadable(texts.inspector.encoder, tuple(sorted(texts.texts)))
            if unreadable.is_most and not data.steps and not fit.certificate:  # more labels would not help
                fit = replace(fit, shortfall=unreadable.message)
            elif unreadable.count:
                notes.append(Message("The encoder {problem}.", problem=unreadable.message))
        results.append(_result(plan.task, fit, notes, by))
    return results


def _result(task: QuestionTask, fit: CertifiedFit, notes: Sequence[str], by: ByColumn | None) -> QuestionResult:
    question = task.question
    keys = [example.duplicate_key for example in task.dataset.examples]
    labelled_rows = RowHashes.of_keys(keys, question_digest(question))
    policy = QuestionPolicy(
        id=task.name,
        digest=question_digest(question),
        outcomes=question.outcomes,
        confirm=confirm_threshold(question),
        certificate=fit.certificate,
        stages=fit.cascade.stages,
        refit=fit.refit,
        instructions=instructions_digest(question),
        question=question,
        tag_of=tag_of(question),
        state=task.dataset.state_schema,
        labelled_rows=labelled_rows,
        out_of_fold=out_of_fold_answers(task.recalled, fit.cascade.out_of_fold, labelled_rows),
    )
    breakdown = None
    if by:
        places = [task.recalled.examples[row].where for row in fit.measured_rows]
        breakdown = by.breakdown(places, fit.acts_on(fit.after), fit.after.wrong)
    return QuestionResult(policy, fit, [*notes, *question_notes(task.dataset, task.recalled, fit)], breakdown)

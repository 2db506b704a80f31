"""Auditing: checking a certificate, served or in a file, on fresh labelled rows."""

import math
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

from oneletter.calibrate.audit_report import AuditResult, MissAudit, QuestionAudit
from oneletter.calibrate.breakdown import Breakdown, ByColumn
from oneletter.calibrate.by_option import Judged, OptionFigures, count_missed, option_figures
from oneletter.calibrate.dataset import NO_LABEL, Example, read_datasets
from oneletter.calibrate.risk_control import AuditVerdict, LossCount, answers_needed, audit_verdict, confidence_sequence
from oneletter.concurrency import for_each
from oneletter.decide.factory import ProfileWatcher, Server, Target
from oneletter.decide.protocol import Decider
from oneletter.decide.remote import RETRY_FOR_S, Remote, Retrying
from oneletter.errors import ContextOverflow, InvalidRequest, Message, OneletterError, SetupError, UsageError, printable
from oneletter.policy.drift import DriftMonitor, drift_baseline
from oneletter.policy.profile import load_profile, question_digest
from oneletter.progress import Progress
from oneletter.prompts.answers import top_outcome
from oneletter.schemas.levels import level_words
from oneletter.schemas.reply import (
    MAX_KNOWN_ROWS,
    Alarm,
    Answer,
    ClearAlarmsRequest,
    DriftBaseline,
    KnownRowsRequest,
    MissBound,
    ModelStatus,
    RaiseAlarmsRequest,
)
from oneletter.schemas.request import Options, Question, Request
from oneletter.schemas.tags import tag_sets
from oneletter.tables.table import Table

CONCURRENCY = 16

_BULK = Options(priority="bulk")  # bulk requests never feed the drift alarm

Keeper = Remote | ProfileWatcher
"""What holds a profile's alarms, and knows its rows."""
_AnswersByState = dict[str, dict[str, Answer]]
"""By a state's key, and then by a question's id."""


class Audit:
    """An audit on a labelled table. Making one reads the table. `by` and `group` name columns."""

    def __init__(
        self,
        table: Table,
        questions: dict[str, Question],
        columns: Sequence[str] = (),
        *,
        by: str | None = None,
        group: str | None = None,
        model: str | None = None,
        concurrency: int = CONCURRENCY,
        retry_for: float = RETRY_FOR_S,
    ) -> None:
        self._questions = questions
        self._by = ByColumn(table, by) if by else None
        self._samples = read_datasets(table, [], questions, columns, for_audit=True, group=group)
        self._model = model
        self._concurrency = concurrency
        self._retry_for_s = retry_for

    async def run(self, decider: Decider, keeper: Keeper, progress: Progress) -> AuditResult:
        """Judge each question. A verdict of `holds` ends its alarm, and `broken` suspends its certificate."""
        with progress.steps("Auditing"):
            return await self._run(decider, keeper, progress)

    async def _run(self, decider: Decider, keeper: Keeper, progress: Progress) -> AuditResult:
        self._check_samples(progress)
        decider = Retrying(decider, self._retry_for_s, progress)
        status = await decider.describe(self._model)
        profile = str(status.settings.get("profile") or "")
        if not profile:
            raise UsageError("this model has no profile, so no certificate", Message("give or serve one: {profile}"))
        fresh = {name: await self._fresh_examples(name, status, keeper, progress) for name in self._questions}
        answers = await self._ask(decider, fresh, profile, progress)

        audits = {}
        baselines = {}
        for name, question in self._questions.items():
            given = {example.key: answers[example.key][name] for example in fresh[name] if example.key in answers}
            audits[name] = replace(
                _audit_question(question, fresh[name], given),
                left_out=len(self._samples[name].examples) - len(fresh[name]),
                by=self._breakdown(fresh[name], given),
            )
            if audits[name].verdict == "holds":
                baselines[question_digest(question)] = _drift_baseline(list(given.values()))
        if all(audit.max_error is None for audit in audits.values()):
            raise _nothing_certified(answers)

        broken = [name for name, audit in audits.items() if audit.verdict == "broken"]
        suspended = await self._suspend(broken, profile, keeper, progress)
        cleared = []
        if baselines:
            cleared = await keeper.clear_alarms(ClearAlarmsRequest(profile=profile, audited=baselines))
        tags = {column: found.ids for column, found in tag_sets(self._questions).items()}
        return AuditResult(profile, audits, [alarm.question for alarm in cleared], suspended, tags)

    def _check_samples(self, progress: Progress) -> None:
        for name, sample in self._samples.items():
            if not all(example.is_random for example in sample.examples):
                raise UsageError(
                    sample.uncertifiable_reason or "rows picked for review are not a random sample, so cannot audit"
                )
            for note in sample.notes:
                progress.say(Message("{name}: {note}", name=printable(name), note=note))

    async def _fresh_examples(
        self, name: str, status: ModelStatus, keeper: Keeper, progress: Progress
    ) -> list[Example]:
        """One example for each group of near-copies, without the groups that have a row of the calibration."""
        sample = self._samples[name]
        known = await _known_rows(sample.examples, self._questions[name], status, keeper)
        if known is None:
            progress.say(
                f"{printable(name)}: the profile cannot recognise the rows that it was calibrated on. "
                "This audit is sound only if it has none of them."
            )
            return sample.representatives

        used_groups = {example.group for example in sample.examples if example.duplicate_key in known}
        used_rows = sum(example.group in used_groups for example in sample.examples)
        if 2 * used_rows > len(sample.examples):
            raise UsageError(
                f"{name!r} was calibrated on {used_rows:,} of these {len(sample.examples):,} rows, or on others of "
                "their groups, so they cannot audit it",
                "label fresh rows: `oneletter label --exclude` draws them",
            )
        return [example for example in sample.representatives if example.group not in used_groups]

    def _breakdown(self, examples: Sequence[Example], answers: Mapping[str, Answer]) -> Breakdown | None:
        if self._by is None:
            return None
        judged = [_judge(example, answers.get(example.key)) for example in examples]
        acted = [row.automated for row in judged]
        wrong = [not row.right for row in judged]
        return self._by.breakdown([example.where for example in examples], acted, wrong)

    async def _suspend(self, names: Sequence[str], profile: str, keeper: Keeper, progress: Progress) -> list[str]:
        """Return the questions that are now suspended. A failure must not cost the user the verdict."""
        if not names:
            return []
        digests = {name: question_digest(self._questions[name]) for name in names}
        try:
            alarms = await keeper.raise_alarms(RaiseAlarmsRequest(profile=profile, broken=list(digests.values())))
        except OneletterError as error:
            progress.say(Message("Could not suspend what is broken: {problem}.", problem=error.message))
            return []
        raised = {alarm.digest for alarm in alarms}
        return [name for name in names if digests[name] in raised]

    async def _ask(
        self, decider: Decider, samples: Mapping[str, Sequence[Example]], profile: str, progress: Progress
    ) -> _AnswersByState:
        """Ask about each state once. One that is too long gets no answers, and counts as not automated."""
        examples = {example.key: example for sample in samples.values() for example in sample}
        answers: _AnswersByState = {}

        async def ask(example: Example) -> None:
            request = Request(state=example.state, model=self._model, questions=self._questions, x_options=_BULK)
            try:
                reply = await decider.decide(request)
            except InvalidRequest as error:
                if error.problems[0].type != ContextOverflow.kind:
                    raise UsageError(f"{example.where}: {error.message}") from None
            else:
                if reply.x_profile != profile:
                    raise SetupError("the server changed its profile during the audit", "run it again")
                answers[example.key] = reply.answers
            advance()

        with progress.counting("Asking", len(examples)) as advance:
            await for_each(examples.values(), ask, self._concurrency, gradually=True)
        return answers


@asynccontextmanager
async def open_keeper(target: Target, files: ProfileWatcher) -> AsyncIterator[Keeper]:
    """Whoever follows the profile: the server, or else this process, whose decider was opened with `files`."""
    if isinstance(target, Server) and not target.profile:
        async with aclosing(Remote(target.url, key=target.key, timeout_s=target.timeout_s)) as remote:
            yield remote
    else:
        yield files


async def clear_alarms(target: Target) -> list[Alarm]:
    """End all the alarms of a server, or of some profiles' files, and return them. No model is needed."""
    if target.profile:
        return DriftMonitor({path: load_profile(path) for path in target.profile}).clear(None)
    async with open_keeper(target, ProfileWatcher()) as keeper:
        return await keeper.clear_alarms(ClearAlarmsRequest())


async def _known_rows(
    examples: Sequence[Example], question: Question, status: ModelStatus, keeper: Keeper
) -> set[str] | None:
    """The duplicate keys of the examples that the question was calibrated on. None if that cannot be told."""
    digest = question_digest(question)
    known: set[str] = set()
    if digest not in (status.certificates or {}):
        return known
    keys = sorted({example.duplicate_key for example in examples})
    for start in range(0, len(keys), MAX_KNOWN_ROWS):
        rows = keys[start : start + MAX_KNOWN_ROWS]
        request = KnownRowsRequest(profile=str(status.settings["profile"]), question=digest, rows=rows)
        found = await keeper.known_rows(request)
        if found is None:
            return None
        known.update(found)
    return known


def _audit_question(question: Question, examples: Sequence[Example], answers: Mapping[str, Answer]) -> QuestionAudit:
    """Judge one question. `answers` are by each state's key."""
    judged = [_judge(example, answers.get(example.key)) for example in examples]
    acted = [row for row in judged if row.automated]
    wrong = sum(not row.right for row in acted)
    options = option_figures(question.outcomes, judged)

    certified = next((answer for answer in answers.values() if answer.x_bound), None)
    bound = None
    misses = []
    verdict: AuditVerdict = "undecided"
    interval: tuple[float, float] = (0, 1)
    labels_needed = None
    if certified and certified.x_bound:
        bound = certified.x_bound.max_error
        interval = confidence_sequence(wrong, len(acted), bound)
        misses = [_audit_misses(miss_bound, options) for miss_bound in certified.x_miss_bounds or ()]
        evidence = [LossCount(bound, len(acted), wrong)]
        evidence += [LossCount(audit.max_miss, audit.rows, audit.missed) for audit in misses]
        verdict = _joint_verdict(evidence)
        if verdict == "undecided" and acted:
            labels_needed = _labels_needed(evidence, len(examples))

    return QuestionAudit(
        verdict=verdict,
        max_error=bound,
        rows=len(examples),
        automated=len(acted) / len(examples),
        automated_rows=len(acted),
        wrong=wrong,
        error=wrong / len(acted) if acted else None,
        interval=interval,
        labels_needed=labels_needed,
        unknown_labels=sorted({example.label for example in examples} - {*question.outcomes, NO_LABEL}),
        miss_bounds=misses,
        options=options,
        levels=level_words(question),
    )


def _judge(example: Example, answer: Answer | None) -> Judged:
    if answer is None:
        return Judged(example.label, right=False, automated=False)
    return Judged(example.label, top_outcome(answer.probabilities) == example.label, _reaches_threshold(answer))


def _audit_misses(bound: MissBound, options: Sequence[OptionFigures]) -> MissAudit:
    missed, rows = count_missed(options, bound.options)
    verdict = audit_verdict(missed, rows, bound.max_miss)
    interval = confidence_sequence(missed, rows, bound.max_miss)
    return MissAudit(verdict, bound.options, bound.max_miss, rows, missed, interval)


def _joint_verdict(evidence: Sequence[LossCount]) -> AuditVerdict:
    verdicts = {audit_verdict(count.losses, count.rows, count.bound) for count in evidence}
    if "broken" in verdicts:
        return "broken"
    if "undecided" in verdicts:
        return "undecided"
    return "holds"


def _reaches_threshold(answer: Answer) -> bool:
    """Whether a certificate gates the answer `act`, or would do so if it were not suspended."""
    return answer.x_bound is not None and (answer.x_gate == "act" or bool(answer.x_suspended))


def _labels_needed(evidence: Sequence[LossCount], rows: int) -> int | None:
    """About how many more labelled rows would settle every bound. Only a share of them counts toward each one."""
    most = 0
    for count in evidence:
        if audit_verdict(count.losses, count.rows, count.bound) != "undecided":
            continue
        needed = answers_needed(count.losses, count.rows, count.bound)
        if needed is None:
            return None
        most = max(most, math.ceil((needed - count.rows) * rows / max(count.rows, 1)))
    return most


def _drift_baseline(answers: Sequence[Answer]) -> DriftBaseline:
    tops = [max(answer.probabilities.values()) for answer in answers]
    unfamiliar = sum(bool(answer.x_unfamiliar) for answer in answers)
    return drift_baseline(tops, unfamiliar, [top_outcome(answer.probabilities) for answer in answers])


def _nothing_certified(answers: _AnswersByState) -> UsageError:
    cause = "the profile certifies none of these questions"
    reasons = [answer.x_uncertified for row in answers.values() for answer in row.values() if answer.x_uncertified]
    if reasons:
        cause += f" ({reasons[0]})"
    return UsageError(cause, "give the questions and columns that it was calibrated with, or calibrate again")

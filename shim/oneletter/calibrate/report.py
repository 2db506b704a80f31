"""What calibration found: as figures for `--json`, and as a summary for the terminal."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from oneletter.calibrate.breakdown import Breakdown
from oneletter.calibrate.by_option import (
    Judged,
    OptionFigures,
    count_missed,
    option_figures,
    renamed,
    worst_and_commonest,
)
from oneletter.calibrate.certification import CertifiedFit
from oneletter.calibrate.misses import rows_of
from oneletter.calibrate.predictions import SKIPPED, Predictions
from oneletter.calibrate.results import QuestionResult, Result
from oneletter.calibrate.tag_report import TagLine, tags_section, without_variants
from oneletter.errors import Message, printable
from oneletter.policy.cascade import EncoderStage, Stage
from oneletter.policy.estimators import Kind
from oneletter.report import stats
from oneletter.report.blocks import Block, Grid, Section, as_percent, percent
from oneletter.schemas.levels import outcome_names
from oneletter.schemas.reply import Step
from oneletter.tables.table import listed

EstimatorKind = Kind | Literal["head", "probe", "blend"]

_ONLY_OVERALL = Message("The bound is on all rows together, not on each option. {max_miss} bounds one option.")
_WHO_ANSWERS: dict[Step, str] = {
    "encoder": "the encoder, with no model",
    "options-first": "the model, reading only the text anew",
    "read": "the model, reading text and options",
    "reread": "the model, with the options in several orders",
    "reason": "the model, after reasoning",
}
OPTIONS_SHOWN = 12
_OPTIONS_WARNED_OF = 5


# Figures. Their field names are the keys of `--json`.


@dataclass(frozen=True)
class StageReport:
    """One stage of the cascade."""

    step: Step
    correction: EstimatorKind
    stop: float
    share_stopping: float


@dataclass(frozen=True)
class MissFigures:
    """A certified bound on misses, with its evidence: `missed` of the options' `rows` were automated wrongly."""

    options: tuple[str, ...]
    max_miss: float
    rows: int
    missed: int


@dataclass(frozen=True)
class Figures:
    """One question's results. No figure is measured on rows that were fitted to.

    A figure `before` is that of the baseline step, uncorrected. It is None if no model was asked.
    """

    certified: bool
    shortfall: str | None
    automated: float
    wrong_among_automated: float | None
    miss_bounds: list[MissFigures]
    unbounded: list[str]
    """The options that are mostly missed, and have too few rows for a bound."""
    fitted_rows: int
    measured_rows: int
    baseline: Step | None
    accuracy_before: float | None
    accuracy_after: float
    ece_before: float | None
    ece_after: float | None
    tokens_before: float | None
    tokens_after: float
    reads_per_row: float
    policy: list[StageReport]
    options: list[OptionFigures]
    by: Breakdown | None


def figures(fit: CertifiedFit, by: Breakdown | None = None) -> Figures:
    automated = 0.0
    wrong_among_automated = None
    options = _option_figures(fit)
    miss_bounds = []
    if fit.certificate:
        for bound in fit.certificate.miss_bounds:
            missed, rows = count_missed(options, bound.options)
            miss_bounds.append(MissFigures(bound.options, bound.max_miss, rows, missed))
        automated = fit.certificate.acted / fit.certificate.bound.rows
        wrong_among_automated = fit.certificate.wrong / fit.certificate.acted

    accuracy_before = ece_before = tokens_before = None
    if fit.before:
        accuracy_before = fit.before.accuracy
        ece_before = ece(fit.before)
        tokens_before = float(fit.before.tokens.mean())

    stages = [
        StageReport(stage.step, _estimator_kind(stage), stage.stop, float((fit.after.stage == index).mean()))
        for index, stage in enumerate(fit.cascade.stages)
    ]
    return Figures(
        certified=fit.certificate is not None,
        shortfall=fit.shortfall,
        automated=automated,
        wrong_among_automated=wrong_among_automated,
        miss_bounds=miss_bounds,
        unbounded=list(fit.unbounded) if fit.certificate else [],
        fitted_rows=fit.cascade.rows,
        measured_rows=len(fit.after.top),
        baseline=fit.baseline,
        accuracy_before=accuracy_before,
        accuracy_after=fit.after.accuracy,
        ece_before=ece_before,
        ece_after=ece(fit.after),
        tokens_before=tokens_before,
        tokens_after=float(fit.after.tokens.mean()),
        reads_per_row=float(fit.after.reads.mean()),
        policy=stages,
        options=options,
        by=by,
    )


def ece(predictions: Predictions) -> float | None:
    """The expected calibration error."""
    return stats.ece(stats.reliability(calls(predictions)))


def calls(predictions: Predictions) -> list[stats.Call]:
    """Each answer's probability, and whether it was right."""
    return list(zip(predictions.top.tolist(), (~predictions.wrong).tolist(), strict=True))


def _estimator_kind(stage: Stage) -> EstimatorKind:
    if isinstance(stage, EncoderStage):
        return "head"
    if stage.blend:
        return "blend"
    if stage.probe:
        return "probe"
    return stage.correction.kind


def _option_figures(fit: CertifiedFit) -> list[OptionFigures]:
    after = fit.after
    rows = Counter(zip(after.labels.tolist(), after.wrong.tolist(), fit.acts_on(after).tolist(), strict=True))
    judged = {
        Judged(fit.outcomes[label], not wrong, acted): count
        for (label, wrong, acted), count in rows.items()
        if label != SKIPPED
    }
    return option_figures(fit.outcomes, Counter(judged))


# The summary


def summaries(result: Result) -> list[Section]:
    """A section for each question. The tags of one question share theirs, with a line for each."""
    sections = []
    for column, questions in questions_by_column(result).items():
        if questions[0].policy.tag_of is None:
            sections.append(summary(questions[0], result.config.max_error))
        else:
            sections.append(tags_summary(column, questions, result.config.max_error))
    return sections


def questions_by_column(result: Result) -> dict[str, list[QuestionResult]]:
    columns: dict[str, list[QuestionResult]] = {}
    for question in result.questions:
        columns.setdefault(question.policy.tag_of or question.policy.id, []).append(question)
    return columns


def tags_summary(
    column: str, questions: Sequence[QuestionResult], max_error: float, *, with_notes: bool = True
) -> Section:
    lines = []
    all_notes = without_variants([question.notes for question in questions])
    for question, notes in zip(questions, all_notes, strict=True):
        measured = figures(question.fit)
        bounds = [bound.max_miss for bound in measured.miss_bounds if "yes" in bound.options]
        if not measured.certified:
            notes.append(Message("Not certified: {why}.", why=measured.shortfall))
        verdict = "yes" if measured.certified else "no"
        name = question.policy.id.removeprefix(f"{column}.")
        lines.append(TagLine(name, verdict, measured.options, min(bounds, default=None), notes if with_notes else []))
    certified = sum(question.fit.certificate is not None for question in questions)
    headline = (
        f"{certified} of {len(questions)} tags are certified, each on its own, at no more than "
        f"{as_percent(max_error)} error. The figures of the others are cross-validated."
    )
    if certified == len(questions):
        headline = f"Every tag is certified, each on its own, at no more than {as_percent(max_error)} error."
    return tags_section(column, headline, "Certified", lines)


def summary(question: QuestionResult, max_error: float) -> Section:
    """One question's summary. Of a long list of options it shows the worst."""
    measured = shown_figures(question)
    options = options_table(measured, max_error)
    blocks: list[Block] = [
        _headline(measured, max_error),
        *findings(question, measured),
        stages_table(measured.policy),
        replace(options, rows=options.rows[:OPTIONS_SHOWN]),
    ]
    if len(options.rows) > OPTIONS_SHOWN:
        blocks.append(f"These fare worst. The report has all {len(options.rows)} options.")
    blocks += option_warnings(measured, max_error)
    if question.by:
        blocks += question.by.blocks(max_error)
    return Section(question.policy.id, blocks)


def names_of(question: QuestionResult) -> dict[str, str]:
    assert question.policy.question is not None  # only an old profile lacks the wording
    return outcome_names(question.policy.question)


def shown_figures(question: QuestionResult) -> Figures:
    """The figures as a person reads them, with a score's levels in words."""
    measured = figures(question.fit)
    names = names_of(question)
    bounds = [replace(bound, options=tuple(names[name] for name in bound.options)) for bound in measured.miss_bounds]
    return replace(
        measured,
        options=renamed(measured.options, names),
        miss_bounds=bounds,
        unbounded=[names[name] for name in measured.unbounded],
    )


def findings(question: QuestionResult, measured: Figures) -> list[str]:
    """The paragraphs that follow the headline."""
    certificate = question.fit.certificate
    options = worst_and_commonest(measured.options, measured.measured_rows)
    if certificate:
        evidence = (
            f"It learned from {measured.fitted_rows:,} rows, and was tested on {measured.measured_rows:,} others. "
            f"It was sure enough to act on {certificate.acted:,} of them, "
            f"and got {certificate.wrong:,} of those wrong. The rest would go to a person."
        )
        lines = [*_miss_lines(measured), *options, evidence]
    else:
        template = "Not certified: {why}. Figures are cross-validated on {rows:,} rows."
        lines = [Message(template, why=measured.shortfall, rows=measured.measured_rows), *options]
    skipped = measured.measured_rows - sum(option.rows for option in measured.options)
    if skipped:
        lines.append(f"Rows that were skipped in labelling, on which any answer counts as wrong: {skipped:,}.")
    return [*lines, *question.notes]


def _headline(measured: Figures, max_error: float) -> str:
    promise = "nothing is certified"
    if measured.certified:
        promise = f"automates {measured.automated:.0%} of rows at no more than {as_percent(max_error)} error"
    accuracy = f"{measured.accuracy_after:.0%}"
    if measured.accuracy_before is not None:
        accuracy = f"{measured.accuracy_before:.0%} -> {accuracy}"
    return f"{promise}; {measured.reads_per_row:.1f} reads a row; accuracy {accuracy}"


def _miss_lines(measured: Figures) -> list[str]:
    lines = [
        f"At most {as_percent(bound.max_miss)} of {rows_of(bound.options)} are automated as something else; "
        f"in the test, {bound.missed:,} of {bound.rows:,} were."
        for bound in measured.miss_bounds
    ]
    if measured.unbounded:
        lines.append(
            f"Mostly automated as something else, with too few rows for a bound: {listed(measured.unbounded)}."
        )
    return lines


def stages_table(stages: Sequence[StageReport]) -> Grid:
    rows = []
    for stage in stages:
        who = _WHO_ANSWERS[stage.step]
        if stage.correction == "blend":
            who += ", and the encoder"
        rows.append((stage.step, who, percent(stage.share_stopping)))
    return Grid(("Step", "Who answers", "Share of rows"), rows, text_columns=2)


def options_table(measured: Figures, max_error: float) -> Grid:
    header = ("True label", "Rows", "Answered right", "Automated", "Wrong there")
    return Grid(header, [_option_row(option) for option in _worst_first(measured, max_error)])


def _worst_first(measured: Figures, max_error: float) -> list[OptionFigures]:
    """The options that have rows."""
    present = [option for option in measured.options if option.rows]
    return sorted(present, key=lambda option: (not option.is_missed(max_error), option.right / option.rows))


def option_warnings(measured: Figures, max_error: float) -> list[str]:
    """On the options that are often missed, and have no bound of their own."""
    present = _worst_first(measured, max_error)
    lines = []
    bounded = {bound.options for bound in measured.miss_bounds}
    missed = [option for option in present if option.is_missed(max_error) and (option.option,) not in bounded]
    for option in missed[:_OPTIONS_WARNED_OF]:
        name = printable(option.option)
        warning = f"Look out for {name}: {option.rows - option.right} of its {option.rows} rows got another answer"
        if measured.certified:
            warning += f", and {option.wrong} of those would have been acted on"
        lines.append(f"{warning}.")
    if missed and measured.certified:
        lines.append(_ONLY_OVERALL)
    return lines


def _option_row(option: OptionFigures) -> tuple[object, ...]:
    right = percent(option.right / option.rows)
    automated = percent(option.automated / option.rows)
    wrong = f"{option.wrong} of {option.automated}" if option.automated else "-"
    return option.option, option.rows, right, automated, wrong

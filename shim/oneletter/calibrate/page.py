"""A calibration's report, as a page."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from oneletter.calibrate import report
from oneletter.calibrate.cascade_search import CascadeEstimate
from oneletter.calibrate.glossary import GLOSSARY
from oneletter.calibrate.panels import risk_panel, trust_panel, trust_verdict
from oneletter.calibrate.report import OPTIONS_SHOWN, Figures
from oneletter.calibrate.results import QuestionResult, Result
from oneletter.calibrate.risk_control import CONFIDENCE
from oneletter.errors import Message
from oneletter.policy.profile import Certificate
from oneletter.report.blocks import Block, Details, Grid, Link, Section, Terms, as_percent, number, percent
from oneletter.report.page import write_page

_PROMISE = (
    "With {confidence} confidence, at most {error} of the automated answers are wrong, on average over new texts that "
    "come from the same source as the labelled rows and are judged by the same standard. Any bounds on misses "
    "hold together with it. It says nothing of one answer, or of an option that has no bound of its own. It stops "
    "holding when the traffic changes: watch the share that is automated, and label a fresh sample now and then."
)
# Every release's report has this header.
_HEADER = re.compile(rb"<header><h1>Calibration</h1><p>.*, fingerprint \S+; profile [0-9a-f]{16}</p></header>")
_HEADER_WITHIN_BYTES = 1 << 16


def write_report(result: Result, path: Path, notes: Sequence[str] = ()) -> None:
    """Write the report as one HTML file. `notes` say what became of the earlier profile."""
    max_error = result.config.max_error
    sections = []
    if len(result.questions) > 1:
        sections.append(_overview(result.questions, max_error))
    for column, questions in report.questions_by_column(result).items():
        if questions[0].policy.tag_of is not None:
            sections.append(report.tags_summary(column, questions, max_error, with_notes=False))
        sections += [_question_section(question, max_error) for question in questions]
    if notes:
        sections.append(Section("The earlier profile", notes))
    promise = _PROMISE.format(confidence=as_percent(CONFIDENCE), error=as_percent(max_error))
    sections.append(Section("What a certificate promises", [promise, Terms(["Profile", "Fingerprint"])]))

    profile = result.profile
    subtitle = f"{profile.model}, fingerprint {profile.fingerprint}; profile {profile.hash}"
    write_page(path, "Calibration", sections, subtitle=subtitle, glossary=GLOSSARY)


def is_our_report(path: Path) -> bool:
    """Whether the file is a calibration report, of this release or an earlier one."""
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return _HEADER.search(file.read(_HEADER_WITHIN_BYTES)) is not None


def _overview(questions: Sequence[QuestionResult], max_error: float) -> Section:
    rows = []
    for question in questions:
        fit = question.fit
        automated = "not certified"
        if fit.certificate:
            automated = percent(fit.certificate.acted / fit.certificate.bound.rows)
        link = Link(question.policy.id, section=question.policy.id)
        rows.append((link, trust_verdict(question), automated, percent(fit.after.accuracy)))
    certified = sum(question.fit.certificate is not None for question in questions)
    lead = f"Certified at no more than {as_percent(max_error)} error, each on its own: {certified} of {len(questions)}."
    table = Grid(
        ("Question", "Probabilities trusted", "Automated", "Accuracy"),
        rows,
        text_columns=2,
        terms=["Certified", "Held out"],
    )
    return Section("The questions", [lead, table])


def _question_section(question: QuestionResult, max_error: float) -> Section:
    fit = question.fit
    measured = report.shown_figures(question)
    terms = ["Certified", "Held out", "Automated", "Accuracy"]
    if fit.before:
        terms.append("Uncorrected")
    if not fit.certificate:
        terms.append("Cross-validated")

    blocks: list[Block] = [
        _headline(measured, max_error),
        *report.findings(question, measured),
        Terms(terms),
        *_options(report.options_table(measured, max_error)),
        *report.option_warnings(measured, max_error),
    ]
    if question.by:
        blocks += question.by.blocks(max_error)
    method = [
        *_step_tables(measured),
        *_thresholds_table(fit.certificate, report.names_of(question)),
        *_alternatives(fit.cascade.estimates),
    ]
    blocks += [risk_panel(fit, max_error), trust_panel(question)]
    blocks.append(Details("How it answers, and what that costs", method))
    return Section(question.policy.id, blocks)


def _headline(measured: Figures, max_error: float) -> str:
    promise = "Nothing is certified, so no row is automated."
    if measured.certified:
        automated = percent(measured.automated)
        promise = f"Certified: it automates {automated} of rows, at no more than {as_percent(max_error)} error."
    accuracy = f"Its accuracy on all rows is {percent(measured.accuracy_after)}"
    if measured.accuracy_before is not None:
        accuracy += f", against {percent(measured.accuracy_before)} uncorrected"
    return f"{promise} {accuracy}."


def _options(table: Grid) -> list[Block]:
    if len(table.rows) <= OPTIONS_SHOWN:
        return [table]
    worst = replace(table, rows=table.rows[:OPTIONS_SHOWN])
    others = replace(table, rows=table.rows[OPTIONS_SHOWN:])
    return ["The options that fare worst:", worst, Details(f"The other options ({len(others.rows)})", [others])]


def _step_tables(measured: Figures) -> list[Block]:
    steps = [stage.step for stage in measured.policy]
    corrections = [stage.correction for stage in measured.policy]
    learned = [(stage.step, stage.correction, number(stage.stop or None)) for stage in measured.policy]
    compared = [
        (f"{measured.baseline}, uncorrected", measured.accuracy_before, measured.ece_before, measured.tokens_before),
        ("with the profile", measured.accuracy_after, measured.ece_after, measured.tokens_after),
    ]
    before_and_after = [
        (name, percent(accuracy), number(calibration_error), number(tokens, 0))
        for name, accuracy, calibration_error, tokens in compared
        if accuracy is not None
    ]
    return [
        replace(report.stages_table(measured.policy), terms=steps),
        Grid(("Step", "What was learned", "Passes on below"), learned, text_columns=2, terms=corrections),
        Grid(("", "Accuracy", "Calibration error (ECE)", "Tokens a row"), before_and_after),
    ]


def _thresholds_table(certificate: Certificate | None, names: Mapping[str, str]) -> list[Block]:
    if certificate is None:
        return []
    rows = []
    for answer, threshold in certificate.act_by_answer.items():
        rows.append((names[answer], "never" if threshold is None else number(threshold, 4)))
    rows.append(("any other" if rows else "any", number(certificate.act, 4)))
    return [Grid(("Answer", "Automated from"), rows)]


def _alternatives(estimates: Sequence[CascadeEstimate]) -> list[Block]:
    """The candidates that automate more than every cheaper one."""
    if len(estimates) == 1:
        return []
    rows = []
    terms = []
    most_automated = -1.0
    for estimate in estimates:
        if estimate.automated > most_automated:
            most_automated = estimate.automated
            steps = [step for step, _ in estimate.route]
            figures = (number(estimate.cost, 2), percent(estimate.automated), percent(estimate.accuracy))
            rows.append((", then ".join(steps), *figures))
            terms += steps
    caption = Message(
        "What more tokens would buy. These were estimated before the test, on the rows that it learned from, so they "
        "differ from the figures above. {person_cost} and {budget} choose among them."
    )
    return [caption, Grid(("Steps", "Cost in plain reads", "Automated", "Accuracy"), rows, terms=terms)]

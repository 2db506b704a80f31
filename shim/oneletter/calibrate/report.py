"""What calibration found, in a line, as figures, and as a page."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from oneletter.calibrate.certificate import CONFIDENCE
from oneletter.calibrate.job import Lesson, Result
from oneletter.calibrate.policy import Answers, Forecast
from oneletter.calibrate.procedure import Outcome, as_given
from oneletter.decide.gates.correction import Kind
from oneletter.report import stats
from oneletter.report.blocks import Block, Grid, Section, number, percent, write_page
from oneletter.wire.reply import Step

_PROMISE = (
    "With {confidence} confidence, at most {error} of the answers gated act are wrong, on average over new texts that "
    "come from the same source as the labelled rows and are judged by the same standard. It says nothing of one "
    "answer, or of one option. It stops holding when the traffic changes: watch the share of each gate, and label a "
    "fresh sample now and then."
)


@dataclass(frozen=True)
class Rung:
    step: Step
    correction: Kind
    stop: float
    share_stopping: float


@dataclass(frozen=True)
class Figures:
    """`before` is the baseline step, uncorrected. All are measured on rows that the correction was not fitted to."""

    certified: bool
    shortfall: str | None
    automated: float
    wrong_among_automated: float | None
    fitted_rows: int
    measured_rows: int
    baseline: Step
    accuracy_before: float
    accuracy_after: float
    ece_before: float | None
    ece_after: float | None
    tokens_before: float
    tokens_after: float
    reads_per_row: float
    policy: list[Rung]


def calls(answers: Answers) -> list[stats.Call]:
    return list(zip(answers.top.tolist(), (~answers.wrong).tolist(), strict=True))


def ece(answers: Answers) -> float | None:
    return stats.ece(stats.reliability(calls(answers)))


def figures(outcome: Outcome) -> Figures:
    before, after, certificate, learned = outcome.before, outcome.after, outcome.certificate, outcome.learned
    return Figures(
        certified=certificate is not None,
        shortfall=outcome.shortfall,
        automated=certificate.acted / certificate.bound.rows if certificate else 0.0,
        wrong_among_automated=certificate.wrong / certificate.acted if certificate else None,
        fitted_rows=learned.rows,
        measured_rows=len(after.top),
        baseline=outcome.baseline,
        accuracy_before=before.accuracy,
        accuracy_after=after.accuracy,
        ece_before=ece(before),
        ece_after=ece(after),
        tokens_before=float(before.tokens.mean()),
        tokens_after=float(after.tokens.mean()),
        reads_per_row=float(after.reads.mean()),
        policy=[
            Rung(step, learned.fits[step].correction.kind, stop, float((after.stage == index).mean()))
            for index, (step, stop) in enumerate(learned.policy)
        ],
    )


def headline(found: Figures, max_error: float) -> str:
    promise = f"automates {found.automated:.0%} of rows at no more than {as_given(max_error)} error"
    return (
        f"{promise if found.certified else 'nothing is certified'}; {found.reads_per_row:.1f} reads a row; "
        f"accuracy {found.accuracy_before:.0%} -> {found.accuracy_after:.0%}"
    )


def summary(finding: Lesson, max_error: float) -> Section:
    found, certificate = figures(finding.outcome), finding.outcome.certificate
    if certificate:
        evidence = (
            f"Fitted on {found.fitted_rows:,} rows. Of {found.measured_rows:,} others, {certificate.acted:,} reached a "
            f"probability of {certificate.act:.3f}, and {certificate.wrong:,} of those were wrong."
        )
    else:
        evidence = f"Not certified: {found.shortfall}. Figures are cross-validated on {found.measured_rows:,} rows."
    change = Grid(
        ("", "Accuracy", "ECE", "Tokens a row"),
        [
            (
                f"{found.baseline}, uncorrected",
                percent(found.accuracy_before),
                number(found.ece_before),
                number(found.tokens_before, 0),
            ),
            ("with the profile", percent(found.accuracy_after), number(found.ece_after), number(found.tokens_after, 0)),
        ],
    )
    ladder = Grid(
        ("Step", "Correction", "Climbs below", "Rows that stop here"),
        [(r.step, r.correction, number(r.stop or None), percent(r.share_stopping)) for r in found.policy],
        text_columns=2,
    )
    blocks: list[Block] = [headline(found, max_error), evidence, *finding.notes, change, ladder]
    return Section(finding.calibrated.id, blocks)


def write_report(result: Result, path: Path) -> None:
    from oneletter.report.charts import reliability_chart, risk_chart  # matplotlib takes a second to load

    max_error, sections = result.goal.max_error, []
    for finding in result.findings:
        outcome, top = finding.outcome, summary(finding, max_error)
        series = {"uncorrected": calls(outcome.before), "with the profile": calls(outcome.after)}
        charts = [reliability_chart(series), risk_chart(series, max_error=max_error)]
        sections.append(Section(top.title, [*top.blocks, *charts, *_alternatives(outcome.learned.estimates)]))
    promise = _PROMISE.format(confidence=as_given(CONFIDENCE), error=as_given(max_error))
    profile = result.profile
    subtitle = f"{profile.model}, fingerprint {profile.fingerprint}; profile {profile.hash}"
    write_page(path, "Calibration", [*sections, Section("What a certificate promises", [promise])], subtitle=subtitle)


def _alternatives(estimates: Sequence[Forecast]) -> list[Block]:
    """The policies that automate more than any cheaper one."""
    frontier: list[Forecast] = []
    for estimate in estimates:
        if not frontier or estimate.automated > frontier[-1].automated:
            frontier.append(estimate)
    if len(estimates) == 1:
        return []
    rows = [
        (
            ", then ".join(step for step, _ in each.policy),
            number(each.cost, 2),
            percent(each.automated),
            percent(each.accuracy),
        )
        for each in frontier
    ]
    return [
        "What more tokens would buy, as estimated on the fitting rows. --person-cost and --budget choose among them.",
        Grid(("Policy", "Cost in plain reads", "Automated", "Accuracy"), rows),
    ]

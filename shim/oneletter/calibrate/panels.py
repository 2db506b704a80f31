"""A question's two charts, each with the text that reads it. Both come from the rows of the summary's figures."""

from oneletter.calibrate.certification import CertifiedFit
from oneletter.calibrate.predictions import Predictions
from oneletter.calibrate.report import calls, names_of
from oneletter.calibrate.results import QuestionResult
from oneletter.jsonl import in_bulk
from oneletter.report.blocks import Panel, percent
from oneletter.report.stats import Cut, risk_coverage
from oneletter.report.trust import TRUST_TITLE, trust, verdict

_AFTER = "with the profile"
_BEFORE = "uncorrected"


def trust_verdict(question: QuestionResult) -> str:
    after = question.fit.after
    return verdict(calls(after), _answers(question, after))


@in_bulk()
def trust_panel(question: QuestionResult) -> Panel:
    from oneletter.report.charts import reliability_chart  # matplotlib takes a second to load

    fit = question.fit
    series = {_AFTER: calls(fit.after)}
    paragraphs = [trust(series[_AFTER], _answers(question, fit.after))]
    if fit.before:
        series[_BEFORE] = calls(fit.before)
        paragraphs.append(f"And uncorrected? {trust(series[_BEFORE], _answers(question, fit.before))}")
    return Panel(TRUST_TITLE, paragraphs, reliability_chart(series))


def _answers(question: QuestionResult, predictions: Predictions) -> list[str]:
    names = list(names_of(question).values())
    return [names[index] for index in predictions.chosen.tolist()]


@in_bulk()
def risk_panel(fit: CertifiedFit, max_error: float) -> Panel:
    """The curve takes the automated rows first, so that it passes through the certificate's own counts.

    In the order of their probabilities alone it would not. Each answer may have its own threshold, and some rows are
    never automated, however sure: the refit's, unfamiliar texts, and those whose step gave no answer.
    """
    from oneletter.report.charts import risk_chart  # matplotlib takes a second to load

    after = fit.after
    automated = fit.acts_on(after)
    barred = after.late | after.unfamiliar
    cuts = risk_coverage(calls(after[automated]), calls(after[~automated & ~barred]), calls(after[barred]))
    curves = {_AFTER: cuts}
    rows = cuts[-1].accepted

    mark = next((cut for cut in cuts if cut.accepted == automated.sum()), None)
    if mark:
        paragraphs = _certified_text(fit, mark, rows)
    else:
        paragraphs = [
            f"Nothing, since nothing is certified. The line is cross-validated on {rows:,} rows. It promises nothing, "
            "even where it runs under the dashed line. That takes a test on the held-out rows alone, "
            "whose figures differ from the line's."
        ]

    everything = f"If every answer were accepted, {percent(cuts[-1].risk)} would be wrong"
    if fit.before:
        curves[_BEFORE] = risk_coverage(calls(fit.before))
        everything += f", or {percent(curves[_BEFORE][-1].risk)} uncorrected"
    paragraphs.append(f"{everything}.")
    if barred.any():
        paragraphs.append(_never_automated(after))
    return Panel("How much can be automated?", paragraphs, risk_chart(curves, mark=mark, max_error=max_error))


def _certified_text(fit: CertifiedFit, mark: Cut, rows: int) -> list[str]:
    paragraphs = [
        f"The dot is the test: {mark.accepted:,} of {rows:,} rows ({percent(mark.accepted / rows)}) were automated, "
        f"and {mark.wrong:,} of those ({percent(mark.risk)}) were wrong."
    ]
    if mark.accepted < rows:
        paragraphs.append(
            "The rows to its right go to a person. It keeps some room under the dashed line, because the bound must "
            "hold on new rows too, and a test can be lucky. With more labels, it needs less room."
        )
    if fit.certificate and fit.certificate.act_by_answer:
        paragraphs.append("A bound on misses also holds it back: some answers must be surer than others.")
    return paragraphs


def _never_automated(predictions: Predictions) -> str:
    counts = {
        "unlike the texts that it learned from": int((predictions.unfamiliar & ~predictions.late).sum()),
        "too long or out of time": int(predictions.late.sum()),
    }
    kinds = ", and ".join(f"{count:,} {why}" for why, count in counts.items() if count)
    return f"Some of the chart's rows are never automated, however sure, and come last: {kinds}."

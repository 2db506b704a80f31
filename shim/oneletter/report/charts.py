"""The charts of a report, as SVG."""

import io
from collections.abc import Mapping, Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from oneletter.report.blocks import Chart
from oneletter.report.stats import Call, reliability, risk_coverage, wilson

COLOURS = ("#2563a8", "#d1701c", "#2e8b57", "#8a4fb0")
GUIDE = "#8893a2"
_MAX_POINTS = 1000


def new_axes(x_label: str, y_label: str) -> Axes:
    """Axes on which both values are shares."""
    axes = Figure(figsize=(5.2, 4), layout="constrained").add_subplot(xlabel=x_label, ylabel=y_label)
    axes.set_prop_cycle(color=COLOURS)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8ecf1")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return axes


def finish(axes: Axes, caption: str) -> Chart:
    if len(axes.get_legend_handles_labels()[1]) > 1:
        for text in axes.legend(frameon=False).get_texts():
            text.set_parse_math(False)  # a name may hold a $
    figure, svg = axes.get_figure(root=True), io.BytesIO()
    assert figure is not None
    with matplotlib.rc_context({"svg.hashsalt": "oneletter"}):  # the same rows give the same bytes
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return Chart(svg.getvalue(), caption)


def reliability_chart(series: Mapping[str, Sequence[Call]]) -> Chart:
    axes = new_axes("Probability given to the answer", "Share of answers that were right")
    axes.plot([0, 1], [0, 1], "--", color=GUIDE, linewidth=1)
    for name, calls in series.items():
        bins = reliability(calls)
        x, y = [each.mean_confidence for each in bins], [each.accuracy for each in bins]
        ends = [wilson(each.correct, each.n) for each in bins]
        (line,) = axes.plot(x, y, "o-", label=name)
        axes.vlines(x, [lo for lo, _ in ends], [hi for _, hi in ends], color=line.get_color(), alpha=0.35)
        for each, point in zip(bins, zip(x, y, strict=True), strict=True) if len(series) == 1 else ():
            axes.annotate(f"{each.n:,}", point, xytext=(5, -11), textcoords="offset points", fontsize=8)
    axes.set(xlim=(0, 1.04), ylim=(-0.05, 1.04))
    counts = "; numbers count the answers" if len(series) == 1 else ""
    return finish(axes, f"Reliability. Below the diagonal, the model is overconfident. Bars are 95% intervals{counts}.")


def risk_chart(series: Mapping[str, Sequence[Call]], *, max_error: float | None = None) -> Chart:
    axes = new_axes("Coverage: share of answers accepted, surest first", "Risk: errors among the accepted")
    for name, calls in series.items():
        cuts = risk_coverage(calls)[::-1]
        cuts = cuts[:: len(cuts) // _MAX_POINTS + 1]
        x, y = [cut.accepted / len(calls) for cut in cuts], [cut.wrong / cut.accepted for cut in cuts]
        axes.plot(x, y, ".-" if len(cuts) < 30 else "-", label=name, clip_on=False)
    if max_error is not None:
        axes.axhline(max_error, linestyle="--", color=GUIDE, linewidth=1, label="most error allowed")
    axes.set(xlim=(0, 1.02), ylim=(0, max(0.05, axes.get_ylim()[1])))
    return finish(axes, "Risk against coverage: the error rate if only the surest answers are acted on.")

"""The charts of a report, as SVG."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from oneletter.errors import printable
from oneletter.report.blocks import Chart, as_percent
from oneletter.report.stats import Call, Cut, reliability, wilson

_COLOURS = ("#2563a8", "#d1701c")
_GUIDE_COLOUR = "#8893a2"
_MARK_COLOUR = "#1c2430"
_MAX_POINTS = 120  # from 128, matplotlib leaves out points of its own choosing
_MAX_MARKERS = 30
_MAX_NAME_CHARACTERS = 24
_MAX_LINES_IN_VIEW = 15
_SETTLED_COVERAGE = 0.05  # before this, one error among a few answers would set the scale of the whole chart

# In inches. At this width, the words of a chart can be read on a phone.
_WIDTH = 4.3
_HEIGHT = 3.6
_MARGINS = {"left": 0.17, "right": 0.96, "bottom": 0.13, "top": 0.87}


def reliability_chart(series: Mapping[str, Sequence[Call]]) -> Chart:
    """A reliability diagram, with a line for each named series."""
    axes = _new_axes("Probability given to the answer", "Share of answers that were right")
    axes.plot([0, 1], [0, 1], "--", color=_GUIDE_COLOUR, linewidth=1)
    for name, calls in series.items():
        bins = reliability(calls)
        x = [group.mean_confidence for group in bins]
        y = [group.accuracy for group in bins]
        (line,) = axes.plot(x, y, "o-", label=name, markersize=5)

        intervals = [wilson(group.correct, group.n) for group in bins]
        lows = [low for low, _ in intervals]
        highs = [high for _, high in intervals]
        axes.vlines(x, lows, highs, color=line.get_color(), alpha=0.35)
    axes.set(xlim=(0, 1.03), ylim=(-0.03, 1.03))
    caption = (
        "Each dot is a group of answers of like probability. Below the diagonal, they were too sure. "
        "Bars are 95% intervals, so a long bar means few answers."
    )
    return _as_chart(axes, caption)


def risk_chart(curves: Mapping[str, Sequence[Cut]], *, mark: Cut | None, max_error: float | None = None) -> Chart:
    """Risk-coverage curves on the same rows. `mark` is the point of the first curve that the text quotes."""
    axes = _new_axes("Share of answers accepted", "Wrong among those accepted")
    highest = max_error or 0.05
    for number, (name, cuts) in enumerate(curves.items()):
        rows = cuts[-1].accepted
        shown = {*cuts[:: len(cuts) // _MAX_POINTS + 1], cuts[-1]}
        if mark and number == 0:
            shown.add(mark)
            axes.plot(mark.accepted / rows, mark.risk, "o", color=_MARK_COLOUR, clip_on=False, zorder=3, gid="mark")
            highest = max(highest, mark.risk)
        points = sorted((cut.accepted / rows, cut.risk) for cut in shown)
        style = ".-" if len(points) < _MAX_MARKERS else "-"
        axes.plot(*zip(*points, strict=True), style, label=name, gid=f"curve-{number}")
        highest = max(highest, *(risk for coverage, risk in points if coverage >= _SETTLED_COVERAGE))
    if max_error is not None:
        axes.axhline(max_error, linestyle="--", color=_GUIDE_COLOUR, linewidth=1, label="most error allowed")
    axes.set(xlim=(0, 1.03), ylim=(-0.03 * highest, min(1.03, 1.1 * highest)))
    return _as_chart(axes, "From left to right, more answers are accepted. The line is their error rate so far.")


def share_chart(shares: Mapping[str, tuple[float, float, float, float]], title: str) -> Chart:
    """A line for each name, given its estimated share, its interval's ends, and its share of the model's answers."""
    estimates, lows, highs, answered = zip(*shares.values(), strict=True)
    places = range(len(shares))
    figure = Figure(figsize=(_WIDTH, 1.2 + 0.24 * len(shares)), layout="constrained")
    axes = _styled(figure.add_subplot(xlabel="Share of rows"))
    axes.hlines(places, lows, highs, color=_COLOURS[0], linewidth=6, alpha=0.3)
    axes.plot(estimates, places, "o", label="estimate", clip_on=False)
    axes.plot(answered, places, "x", label="model said", clip_on=False)
    axes.set_yticks(places, [_short_name(name) for name in shares], parse_math=False, size=9)
    axes.tick_params(labeltop=len(shares) > _MAX_LINES_IN_VIEW)
    axes.set(xlim=(0, min(1, axes.get_xlim()[1])), ylim=(len(shares) - 0.5, -0.5))
    axes.locator_params(axis="x", nbins=4)
    return _as_chart(axes, f"{title}. Bars are 95% intervals.", legend_at="outside upper right")


def _short_name(name: str) -> str:
    """Without its middle, since the names of options often start alike."""
    if len(name) > _MAX_NAME_CHARACTERS:
        half = _MAX_NAME_CHARACTERS // 2
        name = f"{name[:half]}…{name[-half:]}"
    return printable(name)


def _new_axes(x_label: str, y_label: str) -> Axes:
    """Axes on which both values are shares. Their layout is fixed, since working it out costs as much as drawing."""
    axes = Figure(figsize=(_WIDTH, _HEIGHT)).subplots(gridspec_kw=_MARGINS)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_label_coords(0.5, -0.11)
    axes.yaxis.set_label_coords(-0.16, 0.5)
    return _styled(axes)


def _styled(axes: Axes) -> Axes:
    axes.set_prop_cycle(color=_COLOURS)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8ecf1")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(lambda share, _: as_percent(share))
    return axes


def _as_chart(axes: Axes, caption: str, legend_at: Any = "upper right") -> Chart:
    _, labels = axes.get_legend_handles_labels()
    figure = axes.get_figure(root=True)
    assert figure is not None
    if len(labels) > 1:
        # Among the lines, the legend's markers would pass for data.
        figure.legend(frameon=False, loc=legend_at, ncols=2, borderaxespad=0.2, fontsize=9)

    svg = io.BytesIO()
    # The salt makes the same rows give the same bytes. Names stay text, so that a browser can show any script.
    with matplotlib.rc_context({"svg.hashsalt": "oneletter", "svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return Chart(svg.getvalue(), caption)

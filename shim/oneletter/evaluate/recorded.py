"""Tables that set several recorded runs side by side. The docs' figures are these."""

from collections.abc import Mapping

from oneletter.evaluate.blocks import Table, number, percent
from oneletter.evaluate.compare import compare, mean_of
from oneletter.evaluate.items import Run
from oneletter.evaluate.report import interval, scores_table
from oneletter.evaluate.summary import Cost, Scores, Spread


def accuracy_table(runs: Mapping[str, Run]) -> Table:
    scores = scores_table("Sample", {name: Scores.of(run.items) for name, run in runs.items()})
    masses = [Spread.of(item.label_mass for item in run.items) for run in runs.values()]
    rows = [
        [*row, number(mass.mean if mass else None), number(mass.min if mass else None)]
        for row, mass in zip(scores.rows, masses, strict=True)
    ]
    return Table([*scores.header, "Label mass, mean", "Label mass, least"], rows)


def tokens_table(runs: Mapping[str, Run]) -> Table:
    """Tokens are a mean over every attempt: one that was cut off cost its tokens all the same."""
    header = ["Method", "Tokens generated", "Hit the cap", "Other unusable", "Correct", "Accuracy", "95% interval"]
    rows = []
    for name, run in runs.items():
        scores, cost = Scores.of(run.items), Cost.of(run.items)
        unusable = sum(item.outcome != "answered" and not item.hit_cap for item in run.items)
        latency = (cost.latency_s.p50, cost.latency_s.p95) if cost.latency_s else (None, None)
        rows.append(
            [
                *(name, mean_of(cost.output_tokens), cost.hit_cap, unusable),
                *(f"{scores.correct}/{scores.n}", percent(scores.accuracy), interval(scores)),
                *(*(number(seconds, 1) for seconds in latency), cost.concurrency or "-"),
            ]
        )
    return Table([*header, "p50, s", "p95, s", "In flight"], rows)


def pairs_table(runs: Mapping[str, Run]) -> Table:
    """Each run against the first."""
    first, rows = next(iter(runs.values())), []
    for name, run in runs.items():
        pair = compare(first, run)
        scores, cost = pair.b.scores, pair.b.cost
        change = ["-"] * 4 if run is first else [str(pair.fixed), str(pair.broken), pair.gap, f"{pair.p_value:.2f}"]
        tokens = map(mean_of, (cost.input_tokens, cost.output_tokens))
        rows.append([name, f"{scores.correct}/{scores.n}", *change, number(scores.brier), *tokens])
    header = ["Run", "Correct", "Fixed", "Broken", "Points gained (95% interval)", "p", "Brier"]
    return Table([*header, "Input tokens", "Output tokens"], rows)

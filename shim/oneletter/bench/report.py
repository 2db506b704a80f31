"""A run's summary in words and tables."""

from collections.abc import Iterator, Mapping

from oneletter.bench.scoring import NOTE, RULES, Board
from oneletter.bench.summary import Cost, Distribution, Retrieval, Scores, Summary
from oneletter.report.blocks import Block, Grid, Section, number, percent

_ENDINGS = {"budget": "out of tokens", "deadline": "out of time"}


def interval(scores: Scores) -> str:
    return " to ".join(map(percent, scores.interval)) if scores.interval else "-"


def endings(cost: Cost) -> str:
    return ", ".join(f"{count} {_ENDINGS.get(how, how)}" for how, count in cost.reasoning.items())


def scores_table(what: str, groups: Mapping[str, Scores]) -> Grid:
    """A row for each group. Columns that would hold nothing but zeros or dashes are left out."""
    rows = list(groups.values())
    columns: dict[str, list[object]] = {
        what: list(groups),
        "Correct": [f"{row.correct}/{row.n}" for row in rows],
        "Accuracy": [percent(row.accuracy) for row in rows],
        "95% interval": [interval(row) for row in rows],
        "Wrong": [row.wrong for row in rows],
        "Invalid": [row.invalid for row in rows],
        "Refused": [row.refused for row in rows],
        "Failed": [row.failed for row in rows],
        "Brier": [number(row.brier) for row in rows],
        "ECE": [number(row.ece) for row in rows],
        "TVD": [number(row.tvd) for row in rows],
        "Ordinal error": [number(row.ordinal_mae) for row in rows],
    }
    shown = {name: cells for name, cells in columns.items() if name == what or not set(cells) <= {0, "-"}}
    terms = list(groups) if what == "Type" else []
    return Grid(list(shown), list(zip(*shown.values(), strict=True)), terms=terms)


def _headline(summary: Summary) -> Iterator[str]:
    overall = summary.overall
    if summary.models:
        line = f"Model: {', '.join(summary.models)}"
        if summary.fingerprints:
            line += f" (fingerprint {', '.join(summary.fingerprints)})"
        yield line
    if summary.dataset:
        yield f"Data: {summary.dataset}, recognised by its hash"
    if overall.n:
        yield f"Correct: {overall.correct}/{overall.n}, {percent(overall.accuracy)} (95% interval {interval(overall)})"
        yield (
            f"The rest: {overall.wrong} wrong, {overall.invalid} invalid, {overall.refused} refused,"
            f" {overall.failed} failed"
        )
    unscored = summary.rows - overall.n
    if unscored:
        yield f"Not scored: {unscored} rows that have no gold answer or are excluded"
    if summary.rows < summary.planned:
        yield f"Incomplete: only {summary.rows} of {summary.planned} items have a row"
        if not (summary.board or summary.competence):
            yield "No axes or competence: finish the run, or give all of its --tasks to count the rest as wrong"
    if len(summary.fingerprints) > 1 or len(summary.models) > 1:
        yield "Mixed: more than one model or prompt answered these rows"


def _per_decision(cost: Cost, label_mass: Distribution | None) -> Iterator[Block]:
    measures = {
        "Latency, s": (cost.latency_s, 3),
        "Input tokens": (cost.input_tokens, 1),
        "Computed tokens": (cost.computed_tokens, 1),
        "Output tokens": (cost.output_tokens, 1),
        "Reads": (cost.reads, 1),
        "Label mass": (label_mass, 3),
    }
    rows = []
    for name, (measure, digits) in measures.items():
        if measure:
            values = (measure.mean, measure.min, measure.p50, measure.p95, measure.p99, measure.max)
            rows.append([name, measure.n, *(number(value, digits) for value in values)])
    yield Grid(
        ["Measure", "Rows", "Mean", "Least", "p50", "p95", "p99", "Most"], rows, terms=[str(row[0]) for row in rows]
    )
    if (cost.concurrency or 1) > 1:
        yield f"Up to {cost.concurrency} requests were in flight, so latency includes waiting for the others."
    if cost.reasoning:
        yield f"Reasoning: {endings(cost)}."
    if cost.hit_cap:
        yield f"{cost.hit_cap} answers were cut off at the token cap, and count as failed."


def retrieval_table(retrieval: Retrieval) -> Grid:
    header = ["Characters", "Facts found", "Absences noticed", "Refused", "Failed"]
    has_x_none = any(size.none_present is not None or size.none_missing is not None for size in retrieval.by_size)
    if has_x_none:
        header += ["x_none, present", "x_none, missing"]
    rows = []
    for size in retrieval.by_size:
        found = _fraction(size.found, size.present)
        noticed = _fraction(size.noticed, size.missing)
        row = [f"{size.size:,}", found, noticed, size.refused, size.failed]
        if has_x_none:
            row += [number(size.none_present), number(size.none_missing)]
        rows.append(row)
    return Grid(header, rows, text_columns=0)


def _fraction(count: int, total: int) -> str:
    return f"{count}/{total}" if total else "-"


def _retrieval(retrieval: Retrieval) -> Iterator[Block]:
    yield retrieval_table(retrieval)
    if retrieval.none_auroc is not None:
        yield (
            f"x_none ranks missing evidence above present with AUROC {retrieval.none_auroc:.2f} (0.5 is chance)."
            " Above 0.5, it counts as saying that the evidence is missing."
        )


def _board(board: Board) -> Iterator[Block]:
    axes = [board.calibration, board.speed, board.cost]
    versions = {
        "v1.2": [board.intelligence_v12, *axes, board.score_v12],
        "v1.3": [board.intelligence_v13, *axes, board.score_v13],
    }
    header = ["Version", "Intelligence", "Calibration", "Speed", "Cost", "Composite"]
    yield Grid(header, [[name, *map(number, values)] for name, values in versions.items()], terms=["JevBench"])
    yield (
        f"From: hard-tier ECE {number(board.ece, 4)} and TVD {number(board.mean_tvd, 4)}; standard and judge latency,"
        f" p50 {number(board.p50_s)} s and p95 {number(board.p95_s)} s; USD {number(board.usd_per_1000, 5)} per 1,000."
    )
    yield from (f"Assumed: {assumption}." for assumption in board.assumptions)


def sections(summary: Summary) -> list[Section]:
    """The summary as text and tables. The first section is the headline."""
    parts = [Section("Result", list(_headline(summary)))]
    if summary.retrieval:
        parts.append(Section("Retrieval, by size", list(_retrieval(summary.retrieval))))
    if summary.overall.n:
        by_type = dict(summary.by_type)
        if len(by_type) > 1:
            by_type["all"] = summary.overall
        for what, groups in {"Type": by_type, "Tier": summary.by_tier, "Family": summary.by_family}.items():
            if groups:
                parts.append(Section(f"By {what.lower()}", [scores_table(what, groups)]))
    parts.append(Section("Per decision", list(_per_decision(summary.cost, summary.label_mass))))
    if summary.board:
        parts.append(Section("JevBench axes", list(_board(summary.board))))
    if summary.competence:
        parts.append(Section("Competence (an estimate; 0 is chance, 100 is perfect)", _competence(summary)))
    return parts


def _competence(summary: Summary) -> list[Block]:
    rows = [
        [kind, score.n, number(score.v15, 1), number(score.v16, 1), number(score.v17, 1)]
        for kind, score in summary.competence.items()
    ]
    note = NOTE if summary.board else "An estimate by JevBench's method, on items that are not JevBench's."
    table = Grid(["Type", "Items", "v1.5", "v1.6", "v1.7"], rows, terms=["Competence", *summary.competence])
    return [table, note, RULES]

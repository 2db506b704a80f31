"""The page that `rescore --html` writes: the summary, and where the mistakes are."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from oneletter.bench import report
from oneletter.bench.items import Run, ScoredItem
from oneletter.bench.summary import Scorecard, calls
from oneletter.bench.tasks import Task
from oneletter.errors import printable
from oneletter.letters.wording import as_text
from oneletter.report.blocks import Block, Grid, Section, percent, write_page
from oneletter.report.charts import reliability_chart, risk_chart
from oneletter.report.words import trust

_MOST_ROWS = 25
_EXCERPT = 300


def _confusions(items: Sequence[ScoredItem], wrong: Sequence[ScoredItem]) -> list[Block]:
    asked = Counter((item.family, item.gold) for item in items)
    pairs = Counter((item.family, item.gold, item.predicted) for item in wrong)
    rows = [[*pair, count, asked[pair[:2]]] for pair, count in pairs.most_common(_MOST_ROWS)]
    table = Grid(["Family", "Gold answer", "Answered", "Times", "Items with that gold answer"], rows, text_columns=3)
    return [f"The {len(rows)} most frequent of {len(pairs)}.", table] if len(rows) < len(pairs) else [table]


def _excerpts(task: Task) -> list[str]:
    texts = (task.state, task.question.get("instructions") or "")
    return [printable(" ".join(as_text(text).split()), _EXCERPT) for text in texts]


def _confidently_wrong(wrong: Sequence[ScoredItem], tasks: Mapping[str, Task] | None) -> list[Block]:
    surest = sorted(wrong, key=lambda item: -(item.top or 0))[:_MOST_ROWS]
    header = ["Item", *(["Text", "Question"] if tasks else []), "Gold answer", "Answered", "Probability"]
    rows = [
        [item.id, *(_excerpts(tasks[item.id]) if tasks else []), item.gold, item.predicted, percent(item.top)]
        for item in surest
    ]
    hint = "" if tasks else " Rescore with --tasks to see their text."
    lead = f"{len(rows)} of the {len(wrong)} wrong answers, surest first. Some may be wrong labels.{hint}"
    return [lead, Grid(header, rows, text_columns=len(header) - 1)]


def write_report(path: Path, run: Run, summary: Scorecard, tasks: Mapping[str, Task] | None) -> None:
    headline, *details = report.sections(summary)
    series = {"answers": calls(run.items)}
    wrong = [item for item in run.items if item.gold is not None and item.predicted is not None and not item.correct]
    evidence: list[Block] = [trust(series["answers"]), reliability_chart(series), risk_chart(series)]
    charts = [Section("Can the probabilities be trusted?", evidence)]
    mistakes = [
        Section("Confusions", _confusions(run.items, wrong) if wrong else ["No answer was wrong."]),
        Section("Confidently wrong", _confidently_wrong(wrong, tasks) if wrong else ["No answer was wrong."]),
    ]
    sections = [headline, *(charts if series["answers"] else []), *details, *mistakes]
    recorded = f"Recorded from {run.manifest.started_utc}. " if run.manifest else ""
    write_page(path, run.path.name, sections, subtitle=f"{recorded}Scored by oneletter rescore.")

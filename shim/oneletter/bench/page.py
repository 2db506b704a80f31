"""A run's page: its summary, whether each question's probabilities can be trusted, and where its mistakes are."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from oneletter.bench.glossary import GLOSSARY
from oneletter.bench.report import sections
from oneletter.bench.scoring import Run, ScoredItem
from oneletter.bench.summary import Summary, calls
from oneletter.bench.tasks import Task
from oneletter.errors import printable
from oneletter.prompts.format import as_text
from oneletter.report.blocks import Block, Grid, Link, Panel, Section, Terms, percent
from oneletter.report.charts import reliability_chart, risk_chart
from oneletter.report.page import write_page
from oneletter.report.stats import risk_coverage
from oneletter.report.trust import MIN_ANSWERS, TRUST_TITLE, trust, verdict

_MOST_ROWS = 25
_MOST_CHARTED = 30
_EXCERPT = 300
_POOLED = "The other families together"

_Questions = Mapping[str, Sequence[ScoredItem]]


def write_report(path: Path, run: Run, summary: Summary, tasks: Mapping[str, Task] | None) -> None:
    headline, *details = sections(summary)
    terms = ["Invalid", "Refused", "Failed"]
    if summary.fingerprints:
        terms.insert(0, "Fingerprint")
    headline = Section(headline.title, [*headline.blocks, Terms(terms)])
    questions = _by_question(run.items)
    if len(questions) > 1:
        overview, *charted = _trust_sections(questions)
        page = [headline, overview, *details, *charted]
    else:
        page = [headline, *(Section(name, _panels(items)) for name, items in questions.items()), *details]

    wrong = [item for item in run.items if item.gold is not None and item.predicted is not None and not item.correct]
    if wrong:
        page.append(Section("Confusions", _confusions(run.items, wrong)))
        page.append(Section("Confidently wrong", _confidently_wrong(wrong, tasks)))
    else:
        page += [Section(title, ["No answer was wrong."]) for title in ("Confusions", "Confidently wrong")]

    subtitle = "Scored by oneletter rescore."
    if run.manifest:
        subtitle = f"Recorded from {run.manifest.started_utc}. {subtitle}"
    write_page(path, run.path.name, page, subtitle=subtitle, glossary=GLOSSARY)


# The probabilities


def _by_question(items: Sequence[ScoredItem]) -> _Questions:
    """The scored items of each family that has an answer. A family of several types is that many questions."""
    groups: dict[tuple[str, str], list[ScoredItem]] = {}
    for item in items:
        if item.gold is not None:
            groups.setdefault((item.family, item.type or ""), []).append(item)
    types = Counter(family for family, _ in groups)
    questions = {}
    for (family, kind), group in sorted(groups.items()):
        name = f"{family} ({kind})" if types[family] > 1 else family
        if calls(group):
            questions[name] = group
    return questions


def _trust_sections(questions: _Questions) -> list[Section]:
    """A table of verdicts, and then the charts. Those with too few answers for a verdict share a pair of charts."""
    answers = {name: calls(items) for name, items in questions.items()}
    largest = sorted(answers, key=lambda name: -len(answers[name]))[:_MOST_CHARTED]
    rows = []
    charted = []
    pooled: list[ScoredItem] = []
    for name, items in questions.items():
        if name in largest and len(answers[name]) >= MIN_ANSWERS:
            title = f"Family: {name}"
            charted.append(Section(title, _panels(items)))
        else:
            title = _POOLED
            pooled += items
        rows.append((Link(name, title), verdict(answers[name], _given(items)), f"{len(answers[name]):,}"))
    if pooled:
        charted.append(Section(_POOLED, _panels(pooled, is_pooled=True)))

    lead = "Each family is judged on its own answers, since one that is too sure can hide among the others."
    table = Grid(("Family", "Probabilities trusted", "Answers"), rows, text_columns=2)
    return [Section(TRUST_TITLE, [lead, table]), *charted]


def _panels(items: Sequence[ScoredItem], *, is_pooled: bool = False) -> list[Block]:
    answers = calls(items)
    trusted = trust(answers, _given(items))
    if is_pooled:
        trusted = (
            "The table has a verdict for each. These charts pool those that have none of their own, "
            f"so they hold for no one of them. A verdict takes at least {MIN_ANSWERS} answers."
        )

    cuts = risk_coverage(answers)
    every = cuts[-1]
    half = min(cuts, key=lambda cut: abs(2 * cut.accepted - every.accepted))
    risks = [f"Of all {every.accepted:,} answers, {every.wrong:,} ({percent(every.risk)}) were wrong."]
    if half != every:
        risks.append(
            f"The dot is the surest {half.accepted:,} ({percent(half.accepted / every.accepted)}), "
            f"of which {half.wrong:,} ({percent(half.risk)}) were wrong."
        )
    if len(answers) < len(items):
        risks.append(
            f"Items with no usable answer, which the accuracy counts as wrong and the charts leave out: "
            f"{len(items) - len(answers):,}."
        )
    chart = risk_chart({"answers": cuts}, mark=half if half != every else None)
    return [
        Panel(TRUST_TITLE, [trusted], reliability_chart({"answers": answers})),
        Panel("How often are the surer answers wrong?", risks, chart),
    ]


def _given(items: Sequence[ScoredItem]) -> list[str]:
    """The answer of each of the items' calls."""
    return [_name(item, item.predicted) for item in items if item.predicted is not None]


# The mistakes


def _confusions(items: Sequence[ScoredItem], wrong: Sequence[ScoredItem]) -> list[Block]:
    asked = Counter((item.family, _name(item, item.gold)) for item in items if item.gold is not None)
    pairs = Counter((item.family, _name(item, item.gold), _name(item, item.predicted)) for item in wrong)
    rows = [[*pair, f"{count:,} of {asked[pair[:2]]:,}"] for pair, count in pairs.most_common(_MOST_ROWS)]
    lead = "What each gold answer was mistaken for, and on how many of its items."
    if len(rows) < len(pairs):
        lead += f" These are the {len(rows)} most frequent of {len(pairs):,} pairs."
    return [lead, Grid(["Family", "Gold answer", "Answered", "Times"], rows, text_columns=3)]


def _confidently_wrong(wrong: Sequence[ScoredItem], tasks: Mapping[str, Task] | None) -> list[Block]:
    surest = sorted(wrong, key=lambda item: -(item.top or 0))[:_MOST_ROWS]
    lead = f"{len(surest)} of the {len(wrong):,} wrong answers, surest first. Some may be wrong labels."
    header = ["Item", "Text", "Question", "Gold answer", "Answered", "Probability"]
    if not tasks:
        lead += " Rescore with --tasks to see their text."
        header = ["Item", "Gold answer", "Answered", "Probability"]
    rows = []
    for item in surest:
        excerpts = _excerpts(tasks[item.id]) if tasks else []
        rows.append([item.id, *excerpts, _name(item, item.gold), _name(item, item.predicted), percent(item.top)])
    return [lead, Grid(header, rows, text_columns=len(header) - 1)]


def _excerpts(task: Task) -> list[str]:
    texts = (task.state, task.question.get("instructions") or "")
    return [printable(" ".join(as_text(text).split()), _EXCERPT) for text in texts]


def _name(item: ScoredItem, label: str | None) -> str:
    """A level goes by its words. Rows that lack them, such as the harness's, need their tasks for that."""
    if item.type != "score":
        return str(label)
    return (item.levels or {}).get(str(label), f"level {label}")

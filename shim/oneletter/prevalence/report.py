"""Showing counts: as text with bars, as JSON, and as a page with charts."""

import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from oneletter.errors import Message, Speller, UsageError, command_line_spelling, spell
from oneletter.files import check_outputs
from oneletter.prevalence.workflow import OptionCount, QuestionCount
from oneletter.report.blocks import Block, Details, Grid, Section, as_text, percent
from oneletter.report.page import write_page

Counts = Mapping[str, QuestionCount]

_TITLE = "Estimated counts"
_BAR_CELLS = 24
_MAX_OPTIONS_CHARTED_BY_PART = 12
_MAX_ROWS_UNFOLDED = 12
_PARTS = "By {by}, each from its own labels:"
_HEADER = ["Count", "Low", "High", "Share", "Range", "Model said"]
_GLOSSARY = {
    "Count": "The estimate of how many rows truly have this option.",
    "Low": "With High, a 95% interval: the true count very likely lies between the two.",
    "Share": "The count as a share of the rows.",
    "Range": "Low and High as shares.",
    "Model said": "How many rows got this answer. It has the model's mistakes in it, which the labels correct.",
    "Labels": "How many of those rows a person labelled. Fewer labels make the interval wider.",
    "Out of fold": "The profile learned from some of these labels. A fit that left such a row out answered it.",
}
_METHODS = {
    "answers": "the model's answers and {labels:,} random labels",
    "out_of_fold": "the profile's answers and {labels:,} random labels (out of fold, where it learned from them)",
    "labels_alone": "{labels:,} random labels alone",
}


def as_data(counts: Counts, speller: Speller = command_line_spelling) -> dict[str, Any]:
    """What `--json` has under `questions`."""
    return {
        name: asdict(question) | {"notes": [str(spell(note, speller)) for note in question.notes]}
        for name, question in counts.items()
    }


def summary(counts: Counts, by: str | None, speller: Speller = command_line_spelling) -> str:
    sections = []
    for name, question in counts.items():
        question = _in_words(question)
        blocks = _totals(question, with_bars=True)
        if by:
            blocks += [_PARTS.format(by=by), _parts_table(question, by, with_bars=True)]
        blocks += [spell(note, speller) for note in question.notes]
        sections.append(Section(_title(name, question), blocks))
    return as_text(sections)


def check_report_path(path: Path, inputs: list[Path]) -> None:
    """A report replaces only an earlier one."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(Message("{report} must name a file that ends in .html"))
    check_outputs([path], inputs)
    if not path.exists() or not path.stat().st_size:
        return
    if not os.access(path, os.R_OK) or f"<h1>{_TITLE}</h1>".encode() not in path.read_bytes():
        raise UsageError(f"{path} exists and is not a report of counts", Message("give another {report}"))


def write_report(counts: Counts, by: str | None, path: Path, speller: Speller = command_line_spelling) -> None:
    from oneletter.report.charts import share_chart  # matplotlib takes a second to load

    sections = []
    for name, question in counts.items():
        question = _in_words(question)
        blocks = [*_totals(question, with_bars=False), *(spell(note, speller) for note in question.notes)]
        blocks.append(share_chart(_shares(question.options, question.rows), f"Each option's share of {name}"))
        if by:
            blocks.append(_PARTS.format(by=by))
            commonest = sorted(_options_by_part(question), key=lambda option: -question.options[option].count)
            for option in commonest[:_MAX_OPTIONS_CHARTED_BY_PART]:
                shares: dict[str, tuple[float, float, float, float]] = {}
                for value, part in question.by.items():
                    shares |= _shares({_part_name(value): part.options[option]}, part.rows)
                blocks.append(share_chart(shares, f"{name}: {option}, by {by}"))
            blocks.append(_folded_if_long(_parts_table(question, by, with_bars=False), f"The figures by {by}"))
        sections.append(Section(_title(name, question), blocks))
    write_page(path, _TITLE, sections, subtitle="Each option's true count, with a 95% interval", glossary=_GLOSSARY)


def _folded_if_long(table: Grid, title: str) -> Block:
    if len(table.rows) > _MAX_ROWS_UNFOLDED:
        return Details(title, [table])
    return table


def _in_words(question: QuestionCount) -> QuestionCount:
    """The same counts, with a score's levels named by their words."""

    def renamed(options: Mapping[str, OptionCount]) -> dict[str, OptionCount]:
        return {question.levels.get(option, option): count for option, count in options.items()}

    parts = {value: replace(part, options=renamed(part.options)) for value, part in question.by.items()}
    return replace(question, options=renamed(question.options), by=parts, levels={})


def _title(name: str, question: QuestionCount) -> str:
    return f"{name}: {question.rows:,} rows"


def _totals(question: QuestionCount, *, with_bars: bool) -> list[Block]:
    longest = max(count.share_high for count in question.options.values())
    rows = [[option, *_cells(count, longest, with_bars)] for option, count in question.options.items()]
    source = _METHODS[question.method].format(labels=question.labels)
    terms = ["Out of fold"] if question.method == "out_of_fold" else []
    table = Grid(["Option", *_header(with_bars)], rows, terms=terms)
    return [f"From {source}. Low to high is a 95% interval.", table, *_advice_on_labels(question)]


def _parts_table(question: QuestionCount, by: str, *, with_bars: bool) -> Grid:
    rows = []
    for option in _options_by_part(question):
        longest = max(part.options[option].share_high for part in question.by.values())
        for value, part in question.by.items():
            sizes = [f"{part.rows:,}", f"{part.labels:,}"]
            rows.append([option, _part_name(value), *sizes, *_cells(part.options[option], longest, with_bars)])
    return Grid(["Option", by, "Rows", "Labels", *_header(with_bars)], rows, text_columns=2)


def _header(with_bars: bool) -> list[str]:
    if with_bars:
        return [*_HEADER, ""]
    return _HEADER


def _cells(count: OptionCount, longest: float, with_bars: bool) -> list[str]:
    cells = [f"{value:,}" for value in (count.count, count.low, count.high)]
    cells += [percent(count.share), f"{percent(count.share_low)} to {percent(count.share_high)}"]
    cells.append(f"{count.answered:,}")
    if with_bars:
        cells.append(_bar(count, longest))
    return cells


def _options_by_part(question: QuestionCount) -> list[str]:
    """A part's count of no is only the rest of its rows."""
    if list(question.options) == ["yes", "no"]:
        return ["yes"]
    return list(question.options)


def _advice_on_labels(question: QuestionCount) -> list[str]:
    option, widest = max(question.options.items(), key=lambda item: item[1].high - item[1].low)
    if widest.labels_to_halve is None:
        return []
    interval = "the interval"
    if len(question.options) > 2:
        interval = f"the widest interval, that of {option}"
    return [f"About {widest.labels_to_halve:,} more random labels would halve {interval}."]


def _bar(count: OptionCount, longest: float) -> str:
    """Solid up to the interval's low end, and shaded across the interval."""
    scale = _BAR_CELLS / (longest or 1)
    solid = round(count.share_low * scale)
    shaded = round(count.share_high * scale) - solid
    return ("█" * solid + "░" * shaded).ljust(_BAR_CELLS)


def _part_name(value: str) -> str:
    return value or "(empty)"


def _shares(counts: Mapping[str, OptionCount], rows: int) -> dict[str, tuple[float, float, float, float]]:
    return {
        name: (count.share, count.share_low, count.share_high, count.answered / rows) for name, count in counts.items()
    }

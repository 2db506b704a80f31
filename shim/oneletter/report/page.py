"""A report as one HTML file, which needs no other file and no script."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from oneletter.files import replacing
from oneletter.report.blocks import Grid, Link, Section

_MOST_PLAIN_COLUMNS = 3
_MOST_STACKED_COLUMNS = 5


class Explanation(NamedTuple):
    """Terms with their meanings. The page folds away those that it has explained above."""

    new: dict[str, str]
    repeated: dict[str, str]


class _Explainer:
    """Explains terms in the order in which the page shows them."""

    def __init__(self, glossary: Mapping[str, str]) -> None:
        self._glossary = glossary
        self._explained: set[str] = set()

    def __call__(self, names: Sequence[str]) -> Explanation:
        explanation = Explanation({}, {})
        for name in dict.fromkeys(names):
            if name in self._explained:
                explanation.repeated[name] = self._glossary[name]
            elif name in self._glossary:
                explanation.new[name] = self._glossary[name]
                self._explained.add(name)
        return explanation


def write_page(
    path: Path, title: str, sections: Sequence[Section], *, subtitle: str, glossary: Mapping[str, str]
) -> None:
    """Write the page. Under each table stand the meanings that `glossary` has for its columns and its terms."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.tests["link"] = lambda cell: isinstance(cell, Link)
    environment.filters["phone_layout"] = _phone_layout
    environment.filters["kind"] = lambda block: type(block).__name__
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    html = template.render(
        title=title,
        subtitle=subtitle,
        sections=sections,
        section_numbers={section.title: number for number, section in enumerate(sections, start=1)},
        explain=_Explainer(glossary),
    )
    with replacing(path) as draft:
        draft.write_text(html, encoding="utf-8", errors="replace")


def _phone_layout(table: Grid) -> str:
    """How a narrow screen shows the table. The page's style sheet describes each way."""
    if len(table.header) <= _MOST_PLAIN_COLUMNS:
        return "plain"
    if len(table.header) <= _MOST_STACKED_COLUMNS and table.text_columns <= 2:
        return "stacked"
    return "cards"

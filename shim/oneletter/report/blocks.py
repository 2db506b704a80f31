"""What a report is made of. The same blocks are printed to a terminal, or laid out as a page that loads nothing."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from oneletter.errors import printable
from oneletter.files import replacing
from oneletter.report.words import MEANINGS


@dataclass(frozen=True)
class Grid:
    """The first `text_columns` are set to the left, and the rest, which hold numbers, to the right."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    text_columns: int = 1


@dataclass(frozen=True)
class Chart:
    svg: bytes
    caption: str


Block = str | Grid | Chart


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:,.{digits}f}"


def _aligned(table: Grid) -> list[str]:
    rows = [[printable(str(cell), 60) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if column < table.text_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def as_text(sections: Sequence[Section]) -> str:
    """For a terminal, where charts are left out."""
    parts = []
    for section in sections:
        lines = [printable(section.title)]
        for block in section.blocks:
            if not isinstance(block, Chart):
                lines += [
                    f"  {line}" for line in (_aligned(block) if isinstance(block, Grid) else [printable(block, 2000)])
                ]
        parts.append("\n".join(lines))
    return "\n\n".join(parts)


def render_page(title: str, sections: Sequence[Section], *, subtitle: str = "") -> str:
    unexplained = dict(MEANINGS)

    def explain(table: Grid) -> list[tuple[str, str]]:
        # A row's name is one of ours only under "Measure". Elsewhere it may be a user's option.
        named_rows = [str(row[0]) for row in table.rows] if table.header[0] == "Measure" else []
        return [(name, unexplained.pop(name)) for name in (*table.header, *named_rows) if name in unexplained]

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.tests["table"] = lambda block: isinstance(block, Grid)
    environment.tests["chart"] = lambda block: isinstance(block, Chart)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    return template.render(title=title, subtitle=subtitle, sections=sections, explain=explain)


def write_page(path: Path, title: str, sections: Sequence[Section], *, subtitle: str = "") -> None:
    with replacing(path) as draft:
        draft.write_text(render_page(title, sections, subtitle=subtitle), encoding="utf-8", errors="replace")

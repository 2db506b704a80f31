"""What a report is made of. The same blocks are printed to a terminal, set as Markdown or laid out as a page."""

from collections.abc import Sequence
from dataclasses import dataclass

from oneletter.errors import printable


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

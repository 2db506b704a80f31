"""What a report is made of. The same blocks are printed to a terminal, or laid out as a page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from oneletter.errors import Message, printable


@dataclass(frozen=True)
class Grid:
    """A table. The first `text_columns` are aligned to the left, and the rest, which hold numbers, to the right."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    text_columns: int = 1
    terms: Sequence[str] = ()
    """Words in its cells that a page explains, as it does those in the header."""


@dataclass(frozen=True)
class Link:
    """A cell that leads to the section with this title."""

    text: str
    section: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Terms:
    """Words of the paragraphs above, for a page to explain."""

    names: Sequence[str]


@dataclass(frozen=True)
class Chart:
    svg: bytes
    caption: str


@dataclass(frozen=True)
class Panel:
    """A question, its answer in words, and beside them the chart of the same figures."""

    title: str
    paragraphs: Sequence[str]
    chart: Chart


@dataclass(frozen=True)
class Details:
    """Blocks that a page keeps folded under a title."""

    title: str
    blocks: Sequence["Block"]


Block = str | Grid | Terms | Chart | Panel | Details
"""A string is a paragraph."""


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


def percent(share: float | None) -> str:
    """A measured share, to one decimal place."""
    if share is None:
        return "-"
    return f"{share:.1%}"


def as_percent(share: float) -> str:
    """A bound as the user gave it: 5%, 2.5%."""
    return f"{100 * share:g}%"


def number(value: float | None, digits: int = 3) -> str:
    if value is None:
        return "-"
    return f"{value:,.{digits}f}"


def shared_notes(notes: Mapping[str, Sequence[str]]) -> list[str]:
    """Each different note once. One that is not about everything starts with the names that it is about."""
    names_by_note: dict[str, list[str]] = {}
    for name, own_notes in notes.items():
        for note in dict.fromkeys(own_notes):
            names_by_note.setdefault(note, []).append(name)
    general = [note for note, names in names_by_note.items() if len(names) == len(notes)]
    particular = [
        Message("{names}: {note}", names=", ".join(names), note=note)
        for note, names in names_by_note.items()
        if len(names) < len(notes)
    ]
    return [*general, *particular]


# For a terminal


def as_text(sections: Sequence[Section]) -> str:
    """The sections as plain text, which has only their paragraphs and tables."""
    parts = []
    for section in sections:
        lines = [printable(section.title)]
        for block in section.blocks:
            if isinstance(block, Grid):
                lines += [f"  {line}" for line in _table_lines(block)]
            elif isinstance(block, str):
                lines.append(f"  {printable(block, 2000)}")
        parts.append("\n".join(lines))
    return "\n\n".join(parts)


def _table_lines(table: Grid) -> list[str]:
    rows = [[printable(str(cell), 60) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for column, cell in enumerate(row):
            align = str.ljust if column < table.text_columns else str.rjust
            cells.append(align(cell, widths[column]))
        lines.append("  ".join(cells).rstrip())
    return lines

"""The columns that a run adds to the output."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from oneletter.batch.verdict import Verdict
from oneletter.errors import UsageError
from oneletter.tables.cells import Cell, fold
from oneletter.tables.review import GATE, PROBABILITY
from oneletter.tables.table import Table


@dataclass(frozen=True)
class AnswerColumns:
    """For each question: its answer, that answer's probability and, if `gated`, its gate. Then the error."""

    stems: Sequence[str]
    error: str
    gated: bool = True

    @classmethod
    def beside(cls, table: Table, ids: Iterable[str], prefix: str) -> "AnswerColumns":
        """Raises where a name is taken, even that of a gate: whether there will be any is not known yet."""
        stems = [prefix + name for name in ids]
        taken = {fold(name) for name in (*table.columns, *stems)}
        columns = cls(stems, prefix + ("oneletter_error" if fold(f"{prefix}error") in taken else "error"))
        if clash := first_clash(table.columns, columns.names):
            if fold(clash) in map(fold, table.columns):
                raise UsageError(
                    f"{table.path} already has a column {clash!r}",
                    "give the new ones a --prefix, such as ai_, or rename the question",
                )
            raise UsageError(f"two questions would both add a column {clash!r}", "rename one")
        return columns

    @property
    def names(self) -> list[str]:
        suffixes = ("", PROBABILITY, GATE) if self.gated else ("", PROBABILITY)
        return [*(stem + suffix for stem in self.stems for suffix in suffixes), self.error]

    def cells(self, verdict: Verdict) -> list[Cell]:
        width = 3 if self.gated else 2
        if verdict.error:
            return [*[None] * (width * len(self.stems)), verdict.error]
        return [*(cell for decision in verdict.decisions for cell in decision[:width]), None]


def first_clash(existing: Iterable[str], added: Iterable[str]) -> str | None:
    """The first added name that a reader could not tell from an earlier one."""
    seen = set(map(fold, existing))
    for name in added:
        if fold(name) in seen:
            return name
        seen.add(fold(name))
    return None

"""A row's result, and the new columns that it fills."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

from oneletter.batch.job import Job
from oneletter.batch.tags import Doubt, TagAnswer
from oneletter.errors import Message, UsageError
from oneletter.prompts.answers import top_outcome, top_probability
from oneletter.schemas.reply import Answer
from oneletter.schemas.request import Question, Score, Text
from oneletter.schemas.tags import TagSet, by_column
from oneletter.store import Decision
from oneletter.tables.cells import Cell, as_text, fold
from oneletter.tables.labels import answer_names, level_numbers
from oneletter.tables.layouts import BY, EXPECTED, GATE, OPTION, PROBABILITY, RUNNER_UP, UNSURE
from oneletter.tables.state import is_blank

T = TypeVar("T")

_DISTRIBUTION_DIGITS = 10  # a model is often so sure that six places would tie the rows at the top of a ranking


class RowResult(NamedTuple):
    """A decision for each question, in order, or the reason why there is none."""

    decisions: tuple[Decision, ...] = ()
    error: str | None = None
    retry: bool = False
    """The server failed, not the row, so the next run asks again."""
    omitted: int = 0
    """The most tokens of the state that any question did not see."""
    distributions: tuple[Sequence[float], ...] = ()
    """For a job that asks for probabilities, each question's, in the order of its outcomes."""

    def with_level_names(self, levels: Sequence[Mapping[int, str]]) -> "RowResult":
        """Put a name in place of each level that has one. `levels` has an entry for each question."""
        if self.error or not any(levels):
            return self
        decisions = []
        for decision, names in zip(self.decisions, levels, strict=True):
            answer = _level_name(decision.answer, names)
            runner_up = _level_name(decision.runner_up, names)
            decisions.append(decision._replace(answer=answer, runner_up=runner_up))
        return self._replace(decisions=tuple(decisions))


BLANK = RowResult(error="nothing to decide: the state is empty")
NOT_TEXT = RowResult(error="the state holds half of a surrogate pair, which is not text")


def result_without_asking(state: Text) -> RowResult | None:
    """The result for a state that cannot be sent at all. None for any other."""
    if is_blank(state):
        return BLANK
    text = state if isinstance(state, str) else as_text(state)
    try:
        text.encode()
    except UnicodeEncodeError:
        return NOT_TEXT
    return None


def decision_of(answer: Answer, *, with_gate: bool = True) -> Decision:
    probabilities = answer.probabilities
    top = answer.choice if answer.type == "choice" else top_outcome(probabilities)
    others = dict(probabilities)
    del others[top]
    runner_up = None
    if others:
        runner_up = _cell_value(answer, top_outcome(others))
    return Decision(
        answer=_cell_value(answer, top),
        probability=round(top_probability(answer), 6),
        gate=answer.x_gate if with_gate else None,
        by="encoder" if answer.x_steps == ["encoder"] else None,
        runner_up=runner_up,
        unfamiliar=bool(answer.x_unfamiliar),
    )


class DistributionColumns:
    """One question's columns for `--probabilities`: one for each option, and a score's expected level."""

    def __init__(self, question: Question) -> None:
        self.suffixes = [OPTION + name for name in answer_names(question).values()]
        self._levels: list[float] = []
        if isinstance(question, Score):
            self._levels = level_numbers(question)
            self.suffixes.append(EXPECTED)

    def cells(self, probabilities: Sequence[float]) -> list[Cell]:
        values = list(probabilities)
        if self._levels:
            values.append(math.fsum(level * p for level, p in zip(self._levels, probabilities, strict=True)))
        return [round(value, _DISTRIBUTION_DIGITS) for value in values]


@dataclass(frozen=True)
class AnswerColumns:
    """For each question: its answer, that answer's probability and, if `gated`, its gate; if `matched`, who gave it.

    The tags of one question share those columns, and have one more, for the tags that need a person.
    """

    questions: Mapping[str, Question]
    prefix: str
    error: str
    gated: bool = True
    matched: bool = False
    runner_up: bool = False
    omitted: str | None = None
    """The column for the tokens that were left out, in a run that truncates."""
    probabilities: bool = False
    doubt: Doubt = field(default_factory=Doubt)

    @classmethod
    def beside(cls, job: Job, prefix: str, *, matched: bool = False, runner_up: bool = False) -> "AnswerColumns":
        """Refuses a name that is taken, even one that only a gate, another flag or a later `merge` would write to."""
        table = job.table
        stems = [prefix + name for name in by_column(job.questions)]
        error = f"{prefix}error"
        if fold(error) in {fold(name) for name in (*table.columns, *stems)}:
            error = f"{prefix}oneletter_error"
        omitted = f"{prefix}omitted_tokens" if job.truncate else None
        columns = cls(
            job.questions,
            prefix,
            error,
            matched=matched,
            runner_up=runner_up,
            omitted=omitted,
            probabilities=job.probabilities,
        )

        clash = first_clash(table.columns, replace(columns, matched=True, runner_up=True).names)
        if not clash:
            return columns
        if fold(clash) in map(fold, table.columns):
            raise UsageError(
                f"{table.path} already has a column {clash!r}",
                Message("give the new ones a {prefix}, such as ai_, or rename the question"),
            )
        raise UsageError(f"two questions or options would both add a column {clash!r}", "rename one")

    @property
    def names(self) -> list[str]:
        suffixes = ["", PROBABILITY]
        if self.gated:
            suffixes.append(GATE)
        if self.matched:
            suffixes.append(BY)
        if self.runner_up:
            suffixes.append(RUNNER_UP)
        names = []
        for column, question in self._by_column.items():
            own_suffixes = list(suffixes)
            if isinstance(question, TagSet):
                own_suffixes.append(UNSURE)
                if self.probabilities:
                    own_suffixes += [OPTION + name for name in question.ids]
            elif self.probabilities:
                own_suffixes += self._distributions[column].suffixes
            names += [self.prefix + column + suffix for suffix in own_suffixes]
        if self.omitted:
            names.append(self.omitted)
        return [*names, self.error]

    def cells(self, result: RowResult) -> list[Cell]:
        if result.error:
            empty = [None] * (len(self.names) - 1)
            return [*empty, result.error]
        decisions = dict(zip(self.questions, result.decisions, strict=True))
        distributions = dict(zip(self.questions, result.distributions, strict=self.probabilities))
        cells: list[Cell] = []
        for column, question in self._by_column.items():
            if isinstance(question, TagSet):
                tagged = TagAnswer(question, decisions, self.doubt)
                cells += [tagged.present, *self._details(tagged), tagged.unsure]
                if self.probabilities:
                    cells += [round(distributions[tag][0], _DISTRIBUTION_DIGITS) for tag in question.ids.values()]
            else:
                cells += [decisions[column].answer, *self._details(decisions[column])]
                if self.probabilities:
                    cells += self._distributions[column].cells(distributions[column])
        if self.omitted:
            cells.append(result.omitted)
        return [*cells, None]

    def _details(self, decision: Decision | TagAnswer) -> list[Cell]:
        cells: list[Cell] = [decision.probability]
        if self.gated:
            cells.append(decision.gate)
        if self.matched:
            cells.append(decision.by or "model")
        if self.runner_up:
            cells.append(decision.runner_up)
        return cells

    @cached_property
    def _by_column(self) -> dict[str, Question | TagSet]:
        return by_column(self.questions)

    @cached_property
    def _distributions(self) -> dict[str, DistributionColumns]:
        return {name: DistributionColumns(question) for name, question in self.questions.items()}


def first_clash(existing: Iterable[str], added: Iterable[str]) -> str | None:
    """The first added name that a reader could not tell from an earlier one."""
    seen = set(map(fold, existing))
    for name in added:
        if fold(name) in seen:
            return name
        seen.add(fold(name))
    return None


def _cell_value(answer: Answer, outcome: str) -> str | int:
    """A score's level is written as a number."""
    if answer.type == "score":
        return int(outcome)
    return outcome


def _level_name(answer: T, names: Mapping[int, str]) -> T | str:
    if isinstance(answer, int):
        return names.get(answer, answer)
    return answer

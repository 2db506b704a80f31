"""What an audit found: as figures for `--json`, and as a summary for the terminal."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from oneletter.calibrate.breakdown import Breakdown
from oneletter.calibrate.by_option import OptionFigures, renamed, worst_and_commonest
from oneletter.calibrate.misses import rows_of
from oneletter.calibrate.risk_control import AuditVerdict
from oneletter.calibrate.tag_report import TagLine, tags_section
from oneletter.report.blocks import Block, Section, as_percent, as_text
from oneletter.tables.table import listed

_LABELS_NAMED = 5
_IF_BROKEN = "Stop acting on these answers, and calibrate again on new labels."


@dataclass(frozen=True)
class MissAudit:
    """One bound on misses: `missed` of the options' `rows` were automated as something else."""

    verdict: AuditVerdict
    options: tuple[str, ...]
    max_miss: float
    rows: int
    missed: int
    interval: tuple[float, float]


@dataclass(frozen=True)
class QuestionAudit:
    """One question's part of `--json`."""

    verdict: AuditVerdict
    """It is `broken` if any bound is, and `holds` only if every bound does."""
    max_error: float | None
    """None where the server has no certificate for this question."""
    rows: int
    automated: float
    automated_rows: int
    wrong: int
    error: float | None
    """Among the automated rows."""
    interval: tuple[float, float]
    labels_needed: int | None
    unknown_labels: list[str]
    miss_bounds: list[MissAudit]
    options: list[OptionFigures]
    left_out: int = 0
    """The table's rows that are not among `rows`: the calibration's own, and all but one of each group."""
    by: Breakdown | None = None
    levels: dict[str, str] = field(default_factory=dict)
    """For a score, each level's words."""


@dataclass(frozen=True)
class AuditResult:
    """Printed, it is the command's summary."""

    profile: str
    """The hash of the profile that answered."""
    questions: dict[str, QuestionAudit]
    cleared: list[str]
    """The questions whose alarm has ended."""
    suspended: list[str]
    """The questions whose certificate this audit has suspended."""

    tags: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each question of tags, each tag's id in `questions`."""

    def __str__(self) -> str:
        tag_ids = {question_id for ids in self.tags.values() for question_id in ids.values()}
        sections = [audit_section(name, audit) for name, audit in self.questions.items() if name not in tag_ids]
        for column, ids in self.tags.items():
            sections.append(_tags_section(column, {tag: self.questions[name] for tag, name in ids.items()}))
        return as_text(sections)


def audit_section(name: str, audit: QuestionAudit) -> Section:
    """One question's verdict in words, with what to do next."""
    if audit.max_error is None:
        return Section(f"{name}: undecided", ["The profile has no certificate for this question as it is worded here."])

    lines: list[Block] = [f"Automated {audit.automated:.0%} of {audit.rows:,} rows."]
    if audit.error is not None:
        low, high = audit.interval
        lines.append(
            f"Wrong there: {audit.wrong:,} of {audit.automated_rows:,}, or {audit.error:.1%} "
            f"(95% interval {low:.1%} to {high:.1%}). The certificate allows {as_percent(audit.max_error)}."
        )
    lines += [_describe_misses(misses, audit.levels) for misses in audit.miss_bounds]
    lines += worst_and_commonest(renamed(audit.options, audit.levels), audit.rows)
    if audit.left_out:
        lines.append(f"Rows left out, as the calibration's own or as further rows of one group: {audit.left_out:,}.")
    if audit.by:
        lines += audit.by.blocks(audit.max_error)
    if audit.unknown_labels:
        lines.append(f"Labels that the question lacks count as wrong: {listed(audit.unknown_labels, _LABELS_NAMED)}.")

    if audit.verdict == "broken":
        lines.append(_IF_BROKEN)
    elif audit.labels_needed:
        lines.append(f"Add about {audit.labels_needed:,} more labelled rows to this file, and audit again.")
    elif audit.verdict == "undecided" and audit.error is not None:
        lines.append("A rate is too near its bound for more labels to settle it; calibrate again.")
    return Section(f"{name}: {audit.verdict}", lines)


def _tags_section(column: str, audits: Mapping[str, QuestionAudit]) -> Section:
    lines = []
    for name, audit in audits.items():
        verdict = "no certificate" if audit.max_error is None else audit.verdict
        bounds = [misses.max_miss for misses in audit.miss_bounds if "yes" in misses.options]
        notes = []
        if audit.verdict == "broken":
            notes.append(_IF_BROKEN)
        lines.append(TagLine(name, verdict, audit.options, min(bounds, default=None), notes))
    verdicts = Counter(line.verdict for line in lines)
    headline = f"Tags by verdict: {', '.join(f'{verdict} {count}' for verdict, count in verdicts.items())}."
    needed = [audit.labels_needed for audit in audits.values() if audit.labels_needed]
    if needed:
        headline += f" About {min(needed):,} more labelled rows would settle the next one."
    return tags_section(column, headline, "Verdict", lines)


def _describe_misses(audit: MissAudit, levels: Mapping[str, str]) -> str:
    rows = rows_of([levels.get(option, option) for option in audit.options])
    allows = f"The certificate allows {as_percent(audit.max_miss)}."
    if not audit.rows:
        return f"None of {rows} is here, so their misses cannot be checked. {allows}"
    low, high = audit.interval
    return (
        f"Automated as something else: {audit.missed:,} of {audit.rows:,}, or {audit.missed / audit.rows:.1%}, of "
        f"{rows} (95% interval {low:.1%} to {high:.1%}). {allows}"
    )

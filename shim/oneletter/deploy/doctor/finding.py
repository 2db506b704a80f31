"""What a check found."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from oneletter.errors import SetupError, UsageError

Status = Literal["ok", "warn", "fail", "skip"]
Check = Literal[
    "exposure",
    "memory-budget",
    "table-offload",
    "compiler-jobs",
    "gpu",
    "gpu-memory",
    "gpu-free",
    "host-memory",
    "docker",
    "ports",
    "image-architecture",
    "image-files",
    "weights-access",
    "weights-pinned",
    "weights-complete",
    "disk",
    "config-names",
    "ple-table",
    "draft-vocab",
    "model",
    "decision",
    "context",
    "exact-reads",
    "thinking-off",
    "control-tokens",
    "opposites",
    "long-lists",
    "prefix-cache",
    "repeatability",
    "raw-logprobs",
    "cached-reads",
    "preview-cache",
]
CHECKS: tuple[str, ...] = get_args(Check)


@dataclass(frozen=True)
class Finding:
    check: Check
    status: Status
    detail: str
    fix: str | None = None

    def __str__(self) -> str:
        return f"{self.status:<4}  {self.check:<18}  {self.detail}" + (f"\n{'':<26}fix: {self.fix}" if self.fix else "")


class CheckFailed(SetupError):
    def __init__(self, finding: Finding) -> None:
        super().__init__(f"{finding.check}: {finding.detail}" + (f"; {finding.fix}" if finding.fix else ""))
        self.check = finding.check


def judged(check: Check, good: bool, detail: str, fix: str, otherwise: Status = "fail") -> Finding:
    """`detail` states the fact in words that fit either outcome."""
    return Finding(check, "ok", detail) if good else Finding(check, otherwise, detail, fix)


def known_checks(names: Iterable[str]) -> frozenset[str]:
    if unknown := set(names) - set(CHECKS):
        raise UsageError(f"there is no check {min(unknown)!r}; the checks are {', '.join(CHECKS)}")
    return frozenset(names)


def require(findings: Iterable[Finding], ignored: frozenset[str] = frozenset()) -> None:
    for finding in findings:
        if finding.status == "fail" and finding.check not in ignored:
            raise CheckFailed(finding)

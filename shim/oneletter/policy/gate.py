"""The gate: whether an answer is to be acted on and why, and whether a certificate covers it.

No other module sets `x_gate`, `x_gate_reason` or `x_certified`. Everything here is pure, and loads no NumPy.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from oneletter.prompts.answers import top_outcome, top_probability
from oneletter.schemas.reply import Agreement, Answer, Bound, Bypass, Gate, GateReason, MissBound, Reply
from oneletter.schemas.request import Gates

if TYPE_CHECKING:
    from oneletter.policy.profile import Certificate, QuestionPolicy


@dataclass(frozen=True)
class Evidence:
    """What happened on the way to an answer, as far as it bears on the gate."""

    by_encoder: bool = False
    """The cascade stopped at the encoder."""
    unfamiliar: bool = False
    """The answer is the encoder's, on a text unlike those that it learned from."""
    late: bool = False
    """Reasoning ran out of time."""
    truncated: bool = False
    """Part of the state was left out. Calibration did not use such rows."""
    halted: str | None = None
    """Why the cascade stopped where its policy would have gone on."""
    departure: str | None = None
    """How the request differs from what was calibrated."""
    refit: bool = False
    """The answer is from the fit on all rows, which no held-out row has tested."""
    bypass: Bypass | None = None
    """Why the answer followed no policy."""


_NO_EVIDENCE = Evidence()


def gate(
    answer: Answer,
    policy: "QuestionPolicy | None" = None,
    evidence: Evidence = _NO_EVIDENCE,
    *,
    suspended: bool = False,
    thresholds: Gates | None = None,
) -> Answer:
    """Return the answer with its gate, and with whatever is promised of it.

    `policy` is the one that the answer followed, if any. `suspended` says that a drift alarm has suspended its
    certificate. `thresholds` are the caller's own: they take the place of the policy's, and are never certified.
    """
    if policy:
        verdict = _by_policy(answer, policy, evidence)
    else:
        verdict = _Verdict(x_gate_reason=evidence.bypass)
    if evidence.departure:
        verdict = _withdrawn(_level_of(verdict), evidence.departure)
    if thresholds:
        level = _compare(answer, thresholds.act, thresholds.confirm)
        verdict = _Verdict(*level, x_uncertified=verdict.x_uncertified, x_agreement=verdict.x_agreement)
    if evidence.refit and verdict.x_gate == "act":
        verdict = replace(verdict, x_gate="confirm", x_gate_reason="refit")
    if suspended and verdict.x_certified:
        verdict = _suspended(verdict)
    return verdict.applied_to(answer)


def earns_act(answer: Answer, policy: "QuestionPolicy", evidence: Evidence) -> bool:
    """Whether the policy's own threshold gives `act`, before any suspension or departure takes that back."""
    return _by_policy(answer, policy, evidence).x_gate == "act"


def is_covered(policy: "QuestionPolicy", evidence: Evidence) -> bool:
    """Whether the policy's certificate, unless it is suspended, covers an answer that came about in this way."""
    return _certificate(policy, evidence) is not None and not evidence.departure


def gate_by_thresholds(reply: Reply, thresholds: Gates) -> Reply:
    """Gate a reply that followed no profile on the caller's own thresholds."""
    return reply.with_answers({name: gate(answer, thresholds=thresholds) for name, answer in reply.answers.items()})


def withdraw(answer: Answer, why: str) -> Answer:
    """Take back every promise of a gated answer. This is for a client that sees a departure which the server cannot."""
    verdict = replace(_withdrawn(_level_of(answer), why), x_suspended=answer.x_suspended)
    return verdict.applied_to(answer)


def withdrawn_gate(level: Gate | None) -> Gate | None:
    """The gate that is left when a certificate is withdrawn. This is for a table, which keeps only gates."""
    if level == "act":
        return "confirm"
    return level


class _Level(NamedTuple):
    """A gate, the reason for it, and the threshold that the reason speaks of."""

    gate: Gate | None
    reason: GateReason | None
    threshold: float | None = None


@dataclass(frozen=True)
class _Verdict:
    """The fields of an answer that this module decides. The first three are a `_Level`."""

    x_gate: Gate | None = None
    x_gate_reason: GateReason | None = None
    x_gate_threshold: float | None = None
    x_certified: bool = False
    x_uncertified: str | None = None
    x_bound: Bound | None = None
    x_miss_bounds: tuple[MissBound, ...] | None = None
    x_suspended: bool | None = None
    x_agreement: Agreement | None = None

    def applied_to(self, answer: Answer) -> Answer:
        return answer.model_copy(update=vars(self))


def _level_of(gated: Answer | _Verdict) -> _Level:
    return _Level(gated.x_gate, gated.x_gate_reason, gated.x_gate_threshold)


def _by_policy(answer: Answer, policy: "QuestionPolicy", evidence: Evidence) -> _Verdict:
    if policy.match:
        # No label has shown any of its answers to be right, so there is nothing to gate on.
        agreement = policy.match.agreement if evidence.by_encoder else None
        return _Verdict(x_gate_reason="distilled", x_agreement=agreement)

    certificate = _certificate(policy, evidence)
    if evidence.unfamiliar:
        level = _Level("escalate", "unfamiliar")
    elif certificate:
        level = _compare(answer, _threshold(answer, certificate), policy.confirm)
    else:
        level = _compare(answer, None, policy.confirm, why_no_act=_why_uncovered(policy, evidence))

    if certificate:
        miss_bounds = certificate.miss_bounds or None
        return _Verdict(*level, x_certified=True, x_bound=certificate.bound, x_miss_bounds=miss_bounds)
    return _Verdict(*level, x_uncertified=evidence.halted if policy.certificate else None)


def _certificate(policy: "QuestionPolicy", evidence: Evidence) -> "Certificate | None":
    """Return the policy's certificate, if the cascade ran as it did in calibration."""
    if evidence.late or evidence.truncated or evidence.halted:
        return None
    return policy.certificate


def _why_uncovered(policy: "QuestionPolicy", evidence: Evidence) -> GateReason:
    if policy.certificate is None:
        return "no_certificate"
    if evidence.halted:
        return "halted"
    if evidence.late:
        return "late"
    return "truncated"


def _threshold(answer: Answer, certificate: "Certificate") -> float | None:
    if not certificate.act_by_answer:
        return certificate.act
    return certificate.threshold(top_outcome(answer.probabilities))


def _compare(answer: Answer, act: float | None, confirm: float | None, why_no_act: GateReason = "never_acts") -> _Level:
    top = top_probability(answer)
    if act is not None and top >= act:
        return _Level("act", "reaches_act", act)
    if confirm is None:
        return _Level("escalate", "below_act", act)
    if top < confirm:
        return _Level("escalate", "below_confirm", confirm)
    if act is None:
        return _Level("confirm", why_no_act)
    return _Level("confirm", "below_act", act)


def _withdrawn(level: _Level, why: str) -> _Verdict:
    """An answer that is escalated would be so anyway, and keeps its reason."""
    if level.gate != "escalate":
        level = _Level(withdrawn_gate(level.gate), "departure")
    return _Verdict(*level, x_uncertified=why)


def _suspended(verdict: _Verdict) -> _Verdict:
    """The bound stays, so that an audit can tell which answers would have been `act`."""
    if verdict.x_gate == "act":
        return replace(verdict, x_gate="confirm", x_gate_reason="suspended", x_certified=False, x_suspended=True)
    return replace(verdict, x_certified=False)

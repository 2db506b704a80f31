"""`act` is earned: the gate, on every combination of what can happen to an answer."""

from itertools import product

import pytest

from oneletter.policy.cascade import ReadStage
from oneletter.policy.gate import Evidence, gate, is_covered, withdraw
from oneletter.schemas.reply import NoulAnswer
from oneletter.schemas.request import Gates
from tests.calibrate.clerk import URGENT
from tests.policy.test_decider import BOUND, CERTIFICATE, PLAIN, policy

POLICY = policy()  # it acts from 0.9, and confirms from 0.6
SURE = NoulAnswer(noul=0.95)
FAULTS = {"late": True, "truncated": True, "halted": "no room", "departure": "another column"}


def every_evidence():
    for present in product([False, True], repeat=len(FAULTS)):
        yield Evidence(**{name: FAULTS[name] for name, is_present in zip(FAULTS, present, strict=True) if is_present})


@pytest.mark.parametrize(("top", "level"), [(0.9, "act"), (0.89, "confirm"), (0.6, "confirm"), (0.59, "escalate")])
def test_a_threshold_is_reached_at_its_own_value(top, level):
    answer = gate(NoulAnswer(noul=top), POLICY)
    assert (answer.x_gate, answer.x_certified, answer.x_bound, answer.noul) == (level, True, BOUND, top)


@pytest.mark.parametrize("suspended", [False, True])
def test_any_fault_ends_the_promise(suspended):
    for evidence in every_evidence():
        answer = gate(SURE, POLICY, evidence, suspended=suspended)
        faultless = evidence == Evidence()
        earned = faultless and not suspended
        assert is_covered(POLICY, evidence) == faultless
        assert (answer.x_gate, answer.x_certified) == ("act" if earned else "confirm", earned)
        assert (answer.x_bound is not None) == faultless
        assert bool(answer.x_suspended) == (faultless and suspended)
        assert answer.x_uncertified == (evidence.departure or evidence.halted)


def test_the_encoders_word_on_an_unfamiliar_text_is_escalated():
    assert gate(SURE, POLICY, Evidence(by_encoder=True, unfamiliar=True)).x_gate == "escalate"


@pytest.mark.parametrize("followed", [None, POLICY])
def test_the_callers_thresholds_decide_and_are_never_certified(followed):
    for evidence, suspended in product(every_evidence(), [False, True]):
        answer = gate(SURE, followed, evidence, suspended=suspended, thresholds=Gates(act=0.5))
        assert (answer.x_gate, answer.x_certified, answer.x_bound, answer.x_suspended) == ("act", False, None, None)


def test_a_client_withdraws_what_the_server_would_have():
    for answer in (SURE, NoulAnswer(noul=0.5)):
        assert withdraw(gate(answer, POLICY), "why") == gate(answer, POLICY, Evidence(departure="why"))


NEVER_ON_YES = policy(
    URGENT, [ReadStage(step="read", options=PLAIN)], CERTIFICATE.model_copy(update={"act_by_answer": {"yes": None}})
)


@pytest.mark.parametrize(
    ("top", "given", "expected"),
    [
        (0.95, {}, ("act", "reaches_act", 0.9)),
        (0.7, {}, ("confirm", "below_act", 0.9)),
        (0.55, {}, ("escalate", "below_confirm", 0.6)),
        (0.984, {"evidence": Evidence(unfamiliar=True)}, ("escalate", "unfamiliar", None)),
        (0.984, {"evidence": Evidence(unfamiliar=True, departure="why")}, ("escalate", "unfamiliar", None)),
        (0.95, {"evidence": Evidence(refit=True)}, ("confirm", "refit", 0.9)),
        (0.7, {"evidence": Evidence(refit=True)}, ("confirm", "below_act", 0.9)),
        (0.95, {"evidence": Evidence(late=True)}, ("confirm", "late", None)),
        (0.95, {"evidence": Evidence(truncated=True)}, ("confirm", "truncated", None)),
        (0.95, {"evidence": Evidence(halted="no room")}, ("confirm", "halted", None)),
        (0.95, {"evidence": Evidence(departure="why")}, ("confirm", "departure", None)),
        (0.95, {"suspended": True}, ("confirm", "suspended", 0.9)),
        (0.95, {"policy": policy(certificate=None)}, ("confirm", "no_certificate", None)),
        (0.95, {"policy": NEVER_ON_YES}, ("confirm", "never_acts", None)),
        (0.95, {"policy": None, "evidence": Evidence(bypass="other_steps")}, (None, "other_steps", None)),
        (0.95, {"thresholds": Gates(act=0.99, confirm=0.8)}, ("confirm", "below_act", 0.99)),
        (0.95, {"thresholds": Gates(act=0.99)}, ("escalate", "below_act", 0.99)),
    ],
)
def test_a_gate_comes_with_its_reason(top, given, expected):
    answer = gate(NoulAnswer(noul=top), **{"policy": POLICY} | given)
    assert (answer.x_gate, answer.x_gate_reason, answer.x_gate_threshold) == expected

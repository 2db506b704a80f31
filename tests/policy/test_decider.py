import pytest

from oneletter.decide.factory import WithoutProfile
from oneletter.errors import SetupError
from oneletter.policy.cascade import ReadStage
from oneletter.policy.decider import PolicyDecider
from oneletter.policy.estimators import Correction
from oneletter.policy.profile import Profile, QuestionPolicy, question_digest
from oneletter.prompts.answers import choice_confidence
from oneletter.schemas.reply import Bound
from oneletter.schemas.request import Choice, Gates, Options, Reason, Request, Score
from tests.calibrate.clerk import TEAM, URGENT, Clerk, step_of, ticket
from tests.support.profiles import make_certificate

BOUND = Bound(max_error=0.1, confidence=0.95, rows=200)
CERTIFICATE = make_certificate(act=0.9)
QUICK = Options(raw=True, layout="options-first")
PLAIN = Options(raw=True, layout="state-first")
THINK = Options(raw=True, layout="state-first", reason=Reason(max_tokens=64, deadline_s=5.0))
FIX = Correction(temperature=2, bias=(-2, 0, 0, 0))
CASCADE = (
    ReadStage(step="options-first", options=QUICK, correction=FIX, stop=0.8),
    ReadStage(step="read", options=PLAIN, correction=FIX),
)


def policy(question=TEAM, stages=CASCADE, certificate=CERTIFICATE):
    return QuestionPolicy(
        id="team",
        digest=question_digest(question),
        outcomes=question.outcomes,
        confirm=0.6,
        certificate=certificate,
        stages=stages,
    )


def profile(*policies, **fields):
    return Profile(**{"model": "clerk", "fingerprint": "f1"} | fields, questions=policies or [policy()])


def ask(number=1, questions=None, **fields):
    return Request(state=ticket(number), questions=questions or {"q": TEAM}, **fields)


def top(answer):
    return max(answer.probabilities.values())


async def test_without_a_profile_everything_passes_straight_through():
    clerk, request = Clerk(), ask()
    decider = WithoutProfile(clerk)
    assert await decider.decide(request) == await Clerk().decide(request)
    assert clerk.requests[0] is request
    assert await decider.describe() is clerk.card
    assert await decider.inspect(request) == await clerk.inspect(request)
    await decider.aclose()
    assert clerk.closed


@pytest.mark.parametrize("with_profile", [False, True])
async def test_a_callers_own_gates_are_never_certified(with_profile):
    decider, seen = PolicyDecider(Clerk(), [profile()]) if with_profile else WithoutProfile(Clerk()), set()
    for number in range(100):
        reply = await decider.decide(ask(number, x_options=Options(gates=Gates(act=0.9999, confirm=0.95))))
        answer = reply.answers["q"]
        assert answer.x_gate == ("act" if top(answer) >= 0.9999 else "confirm" if top(answer) >= 0.95 else "escalate")
        assert (answer.x_certified, answer.x_bound) == (False, None)
        seen.add(answer.x_gate)
    assert len(seen) == 3


async def test_only_unsure_answers_go_on_and_each_is_corrected_counted_and_gated():
    decider, seen = PolicyDecider(Clerk(), [profile()]), set()
    for number in range(300):
        reply = await decider.decide(ask(number))
        quick, plain = [
            FIX.predict_proba(
                list((await Clerk().decide(ask(number, x_options=options))).answers["q"].probabilities.values())
            )
            for options in (QUICK, PLAIN)
        ]
        answer, goes_on = reply.answers["q"], quick.max() < 0.8
        final = (plain if goes_on else quick).tolist()
        assert list(answer.probabilities.values()) == final
        assert (answer.choice, answer.confidence) == (TEAM.outcomes[final.index(max(final))], choice_confidence(final))
        assert answer.x_steps == (["options-first", "read"] if goes_on else ["options-first"])
        assert (reply.usage.x_reads, reply.usage.x_computed_tokens) == ((2, 220) if goes_on else (1, 20))
        assert answer.x_gate == ("act" if max(final) >= 0.9 else "confirm" if max(final) >= 0.6 else "escalate")
        assert (answer.x_certified, answer.x_bound, answer.x_label_mass) == (True, BOUND, 0.5)
        seen |= {answer.x_gate, bool(goes_on)}
    assert seen == {"act", "confirm", "escalate", True, False}


async def test_a_question_is_known_by_content_and_a_changed_one_is_served_as_usual():
    questions = {
        "team": TEAM.model_copy(update={"instructions": "Which team ?"}),
        "renamed": TEAM,
        "reordered": Choice(instructions=TEAM.instructions, criteria=dict.fromkeys(reversed(TEAM.outcomes))),
        "described": Choice(instructions=TEAM.instructions, criteria=TEAM.criteria | {"loans": "Mortgages too"}),
    }
    answers = (await PolicyDecider(Clerk(), [profile()]).decide(ask(questions=questions))).answers
    usual = (await Clerk().decide(ask(questions=questions))).answers
    assert list(answers) == list(questions)
    assert answers.pop("renamed").x_certified
    assert answers["team"].x_uncertified.endswith("is worded differently")
    assert answers["team"].x_gate_reason == "departure"
    answers["team"] = answers["team"].model_copy(update={"x_uncertified": None, "x_gate_reason": "not_calibrated"})
    no_gate = {"x_certified": False, "x_gate_reason": "not_calibrated"}
    assert answers == {name: usual[name].model_copy(update=no_gate) for name in answers}


@pytest.mark.parametrize(
    ("fields", "certified"),
    [
        ({"x_options": Options(layout="state-first")}, False),
        ({"x_options": Options(reread=True)}, False),
        ({"x_options": Options(reason=True)}, False),
        ({"x_options": Options(none_of_these=True)}, False),
        ({"images": ["data:image/png;base64,"]}, False),
        ({"assets": {"a": {"type": "image", "part": "a"}}}, False),
        ({"x_options": Options(raw=True)}, None),
        ({"x_options": Options(reread=False, reason=False, none_of_these=False)}, True),
        ({"x_options": Options(priority="bulk")}, True),
    ],
)
async def test_what_leaves_the_policy_is_not_certified(fields, certified):
    clerk, request = Clerk(), ask(**fields)
    answer = (await PolicyDecider(clerk, [profile()]).decide(request)).answers["q"]
    assert answer.x_certified is certified
    assert clerk.requests[0].x_options.priority == request.x_options.priority
    if not certified:
        assert (clerk.requests, answer.x_gate, answer.x_bound) == ([request], None, None)
    if certified is False:
        assert answer.x_gate_reason == ("images" if request.has_images else "other_steps")


async def test_forbidding_a_step_of_the_policy_is_obeyed():
    clerk, stages = Clerk(), (ReadStage(step="read", options=PLAIN, stop=1), ReadStage(step="reason", options=THINK))
    reply = await PolicyDecider(clerk, [profile(policy(stages=stages))]).decide(ask(x_options=Options(reason=False)))
    assert reply.answers["q"].x_certified is False
    assert [step_of(request.x_options) for request in clerk.requests] == ["read"]


async def test_out_of_time_the_earlier_answer_stands_and_never_acts():
    first = ReadStage(step="read", options=PLAIN, correction=FIX, stop=1)
    alone = await PolicyDecider(Clerk(), [profile(policy(stages=[first]))]).decide(ask())
    both = profile(policy(stages=(first, ReadStage(step="reason", options=THINK))))
    late = (await PolicyDecider(Clerk(late=lambda _: True), [both]).decide(ask())).answers["q"]
    assert alone.answers["q"].x_gate == "act"
    assert late.probabilities == alone.answers["q"].probabilities
    assert (late.x_reason, late.x_gate, late.x_certified, late.x_bound) == ("deadline", "confirm", False, None)
    timely = (await PolicyDecider(Clerk(), [both]).decide(ask())).answers["q"]
    assert (timely.x_steps, timely.x_certified) == (["read", "reason"], True)


async def test_without_a_certificate_nothing_acts():
    decider = PolicyDecider(Clerk(), [profile(policy(certificate=None))])
    answers = [(await decider.decide(ask(number))).answers["q"] for number in range(200)]
    assert {(a.x_gate, a.x_certified) for a in answers} == {("confirm", False), ("escalate", False)}


async def test_a_types_temperature_moves_the_score_and_spares_calibrated_questions():
    questions = {"mood": Score(criteria=["low", "middling", "high"]), "urgent": URGENT, "q": TEAM}
    plain = (await PolicyDecider(Clerk(), [profile()]).decide(ask(questions=questions))).answers
    warm = (
        await PolicyDecider(Clerk(), [profile(temperatures={"score": 50, "choice": 50})]).decide(
            ask(questions=questions)
        )
    ).answers
    roots = [p ** (1 / 50) for p in plain["mood"].probabilities.values()]
    assert warm["mood"].score == pytest.approx((roots[1] + 2 * roots[2]) / sum(roots), abs=0.05)
    assert abs(warm["mood"].score - plain["mood"].score) > 0.1
    assert (warm["urgent"], warm["q"]) == (plain["urgent"], plain["q"])


@pytest.mark.parametrize(
    ("card", "reason"),
    [
        ({"model": "other", "fingerprint": "f2"}, "the model clerk, and this server runs other"),
        ({"fingerprint": "f2"}, "another prompt"),
    ],
)
async def test_a_profile_for_another_model_or_prompt_is_refused(card, reason):
    decider = PolicyDecider(Clerk(**card), [profile()])
    with pytest.raises(SetupError, match=reason):
        await decider.describe()
    with pytest.raises(SetupError, match=reason):
        await decider.decide(ask())


async def test_a_model_swapped_while_serving_is_refused():
    clerk = Clerk()
    decider = PolicyDecider(clerk, [profile()])
    assert (await decider.describe()).settings == {"profile": profile().hash}
    clerk.card = Clerk(fingerprint="f2").card
    with pytest.raises(SetupError):
        await decider.decide(ask())
    with pytest.raises(SetupError):
        await decider.describe()


@pytest.mark.parametrize(
    ("questions", "certified"),
    [
        ({"a": TEAM, "b": URGENT}, True),
        ({"a": TEAM}, False),
        ({"b": URGENT, "a": TEAM}, True),
        ({"a": TEAM, "b": URGENT, "c": TEAM}, False),
        ({"a": TEAM, "b": URGENT, "c": Score(criteria=["low", "high"])}, False),
    ],
)
async def test_a_joint_model_is_certified_only_for_the_same_questions(questions, certified):
    clerk, stages = Clerk(joint=True, read="relayed"), [ReadStage(step="read", options=Options(raw=True))]
    joint = profile(policy(TEAM, stages), policy(URGENT, stages), joint=True)
    reply = await PolicyDecider(clerk, [joint]).decide(ask(questions=questions))
    assert {answer.x_certified for answer in reply.answers.values()} == {certified}
    assert (reply.answers["a"].x_gate_reason == "other_questions") == (not certified)
    assert {name: a.type for name, a in reply.answers.items()} == {name: q.type for name, q in questions.items()}
    sent = [TEAM, URGENT] if certified else list(questions.values())
    assert [list(request.questions.values()) for request in clerk.requests] == [sent]

from tests.support.asking import QUEUE, STATE, answer, post, problem

ASKED = {"text": STATE, "answers": list(QUEUE["criteria"])}


def test_it_is_a_choice(shim):
    reply = post(shim, ASKED | {"question": QUEUE["instructions"], "x_options": {"gates": {"act": 0.5}}}, "/v1/score")
    scored, chosen = reply.json(), answer(shim, QUEUE)
    assert (scored["answer"], scored["model"], scored["x_gate"]) == ("refund", "fake-model", "act")
    for name in ("probabilities", "confidence", "x_label_mass"):
        assert scored[name] == chosen[name]
    assert scored["usage"]["output_tokens"] == 1


def test_the_question_may_be_left_out(shim):
    assert post(shim, ASKED, "/v1/score").json()["answer"] == "refund"


def test_refusals_name_the_callers_own_field(start_shim, fake):
    shim = start_shim(max_options=3)
    for wrong, field in (
        ({"answers": []}, "answers"),
        ({"answers": ["a", "a"]}, "answers"),
        ({"answers": list("abcd")}, "answers"),
        ({"text": None}, "text"),
        ({"text": " word" * 9000}, "text"),
        ({"questoin": "Which?"}, "questoin"),
    ):
        assert problem(post(shim, ASKED | wrong, "/v1/score"))["loc"] == ["body", field]
    assert not fake.reads()

"""No hybrid model runs without a GPU, so these hold the shim to a fake that follows vLLM's caching rules for one."""

import itertools

import pytest

from tests.support.asking import decide, nouls, post, request

QUESTIONS = 8
_fresh = itertools.count()


def ask(shim, fake, words, questions=QUESTIONS):
    """How often a new state was computed, and how many calls went ahead of the reads."""
    body = request(f"{next(_fresh)}" + " word" * words, **nouls(questions))
    own = post(shim, body, "/inspect").json()["input_tokens"] - words
    before = fake.computed
    usage = decide(shim, body)["usage"]
    return (fake.computed - before - own) / words, usage["output_tokens"] - questions


def settled(start_shim, fake, **settings):
    shim = start_shim(**settings)
    ask(shim, fake, 700)
    return shim


def test_a_dense_model_is_never_warmed(start_shim, fake):
    times, ahead = ask(settled(start_shim, fake), fake, 700)
    assert (times < 1.25, ahead) == (True, 0)


def test_a_hybrid_model_pays_for_a_state_once(start_shim, fake):
    fake.hybrid, fake.cache_step, fake.delay_s = True, 64, 0.2
    times, ahead = ask(settled(start_shim, fake), fake, 3000)
    assert times <= 1 + QUESTIONS * 64 / 3000
    assert ahead == 1
    assert ask(settled(start_shim, fake, warm_prefix="never"), fake, 3000)[0] > 2


@pytest.mark.parametrize(("words", "questions"), [(700, 1), (20, QUESTIONS)])
def test_one_question_or_a_short_state_is_not_warmed(start_shim, fake, words, questions):
    fake.hybrid, fake.cache_step = True, 64
    assert ask(settled(start_shim, fake), fake, words, questions)[1] == 0


def test_with_coarse_steps_only_a_state_past_one_step_is_warmed(start_shim, fake):
    fake.hybrid, fake.cache_step = True, 1600
    shim = settled(start_shim, fake)
    assert ask(shim, fake, 700)[1] == 0
    times, ahead = ask(shim, fake, 1600)
    assert (times < 1.3, ahead) == (True, 1)
    assert ask(shim, fake, 700)[1] == 0

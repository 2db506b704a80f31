"""Checks that a running vLLM's logprobs are the model's own, and the same each time."""

from oneletter.decide.decider import Decider
from oneletter.deploy.doctor.finding import Finding, judged
from oneletter.deploy.doctor.probes import BORDERLINE, REPEATS, WARM_UP, Amending, ask, distance, logprobs, stands_apart
from oneletter.errors import EngineError

_MOST_SPREAD = 0.01
_ROUNDING_NATS = 0.5
_NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0}
_NEUTRAL |= {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


async def raw_logprobs(decider: Decider, vllm: Amending) -> Finding:
    """Raw logprobs are taken before sampling, so no sampling setting can move them."""
    fix = "start vLLM with --logprobs-mode raw_logprobs, its default"
    with vllm.adding(**_NEUTRAL):
        neutral = [logprobs(await ask(decider, WARM_UP)) for _ in range(REPEATS)]
    try:
        ours = logprobs(await ask(decider, WARM_UP))
    except EngineError as error:
        return Finding("raw-logprobs", "fail", f"only a read with neutral sampling settings works: {error.cause}", fix)
    if stands_apart(ours, neutral, _ROUNDING_NATS):
        detail = f"the server's sampling settings move a letter's logprob by {distance(ours, neutral):.1f}"
        return Finding("raw-logprobs", "fail", detail, fix)
    with vllm.adding(**_NEUTRAL | {"temperature": 2}):
        hot = logprobs(await ask(decider, WARM_UP))
    if stands_apart(hot, neutral, _ROUNDING_NATS):
        detail = "logprobs are taken after sampling, so the server's sampling defaults can move an answer"
        return Finding("raw-logprobs", "warn", detail, fix)
    return Finding("raw-logprobs", "ok", "sampling settings do not move the logprobs")


async def repeatability(decider: Decider) -> Finding:
    seen = [(await ask(decider, BORDERLINE)).probabilities["yes"] for _ in range(REPEATS)]
    spread = max(seen) - min(seen)
    detail = f"one read, {REPEATS} times: {min(seen):.4f} to {max(seen):.4f}, a spread of {spread:.4f}"
    fix = "add --with repeatable, or give a dense model's vLLM VLLM_BATCH_INVARIANT=1; or keep thresholds further off"
    return judged("repeatability", spread <= _MOST_SPREAD, detail, fix, "warn")

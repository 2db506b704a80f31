"""Checks of a running vLLM's prefix cache: that it is used, and that it gives back what it was given."""

import secrets
from collections.abc import AsyncIterator

from oneletter.decide.decider import Decider
from oneletter.deploy.doctor.finding import Finding, judged
from oneletter.deploy.doctor.flags import PREVIEW_VERSION, preview_cache
from oneletter.deploy.doctor.probes import REPEATS, Amending, asking, distance, shares, spread, stands_apart
from oneletter.errors import ContextOverflow, EngineError
from oneletter.http import Http
from oneletter.wire.request import Choice, Request

_ORDINARY_ENTRIES = 50  # about 700 tokens: an ordinary state, and less than one block of a hybrid model's cache
_LONG_TOKENS = 4000  # past two such blocks, and past the 2,048 tokens where sparse attention starts to choose
_QUESTION_TOKENS = 300
_ROUNDING = 0.15  # a cached read is computed in other chunks, which moves four-bit arithmetic on sound hardware too
_CITY = Choice(instructions="Where was the crate sent?", criteria=dict.fromkeys(["Lima", "Oslo", "Hanoi", "Accra"]))


async def check_cache(decider: Decider, vllm: Amending) -> AsyncIterator[Finding]:
    # vLLM publishes its cache's settings as a metric's labels. Where it does not, the reads have to tell.
    caching = b'enable_prefix_caching="False"' not in (await vllm.get("/metrics")).body
    preview = await vllm_version(vllm) == PREVIEW_VERSION
    if preview:
        yield preview_cache(caching)
    if preview and not caching:
        yield Finding("prefix-cache", "skip", "each question computes its state again")
    else:
        yield await prefix_cache(decider)
    yield await _cached_reads(decider, vllm) if caching else Finding("cached-reads", "skip", "prefix caching is off")


async def vllm_version(vllm: Http) -> str | None:
    reply = (await vllm.get("/version")).json()
    return str(reply["version"]) if isinstance(reply, dict) and "version" in reply else None


def _log(opening: str, entries: int) -> str:
    return " ".join([opening, *(f"Parcel {number} left the depot and was signed for." for number in range(entries))])


async def prefix_cache(decider: Decider) -> Finding:
    """A state that the server has never seen, with two questions, and then with two others."""
    state = _log(f"Log {secrets.token_hex(8)}.", _ORDINARY_ENTRIES)
    await decider.decide(asking(state, "Was any parcel lost?", "Is this a delivery log?"))
    usage = (await decider.decide(asking(state, "Did parcel 3 arrive?", "Is a refund due?"))).usage
    if usage.x_cached_tokens is None or usage.x_computed_tokens is None:
        fix = "start vLLM with --enable-prompt-tokens-details, and with prefix caching on"
        return Finding("prefix-cache", "warn", "vLLM reports no cached tokens", fix)
    total = usage.x_cached_tokens + usage.x_computed_tokens
    detail = f"{usage.x_cached_tokens:,} of {total:,} tokens were cached when a state was asked about again"
    fix = "start vLLM with --enable-prefix-caching and, for a hybrid model, --prefix-match-unit 64"
    fix += " (`gpu --with hybrid`)"
    return judged("prefix-cache", usage.x_cached_tokens > total / 2, detail, fix, "warn")


async def _long_request(decider: Decider) -> Request:
    """The answer is at the very start, so only the cached part holds it."""
    context = (await decider.describe()).limits.context_tokens or _LONG_TOKENS
    wanted, entries = min(_LONG_TOKENS, context - _QUESTION_TOKENS), _ORDINARY_ENTRIES

    def request() -> Request:
        return asking(_log("The crate was sent to Oslo.", entries), _CITY)

    for _ in range(2):  # later entries have longer numbers, so the first guess is high
        entries = entries * wanted // (await decider.inspect(request())).state_tokens
    return request()


async def _cached_reads(decider: Decider, vllm: Amending) -> Finding:
    """A prompt under a new `cache_salt` finds nothing cached. Under the last one again, it finds itself."""
    fix = "answers about a state that was seen before are wrong: start vLLM with --no-enable-prefix-caching"
    salts, cold = [secrets.token_hex(16) for _ in range(REPEATS)], []
    try:
        request = await _long_request(decider)
        for salt in salts:
            with vllm.adding(cache_salt=salt):
                reply = await decider.decide(request)
            if reply.usage.x_cached_tokens:
                return Finding("cached-reads", "skip", "this server ignores cache_salt, so no read is cold")
            cold.append(shares(reply.answers["q0"]))
    except ContextOverflow:
        return Finding("cached-reads", "skip", "the context is too short")
    try:
        with vllm.adding(cache_salt=salts[-1]):
            reply = await decider.decide(request)
    except EngineError as error:
        return Finding("cached-reads", "fail", f"cold reads work, and a cached one does not: {error.cause}", fix)
    if reply.usage.x_cached_tokens == 0:
        return Finding("cached-reads", "skip", "nothing was cached")
    cached = shares(reply.answers["q0"])
    detail = (
        f"on {reply.usage.input_tokens:,} tokens, a cached read's probabilities are {distance(cached, cold):.4f} "
        f"from those of {REPEATS} cold reads, which differ by {spread(cold):.4f}"
    )
    return judged("cached-reads", not stands_apart(cached, cold, _ROUNDING), detail, fix)

"""Checks of a running vLLM, made through the shim's own engine and readout."""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import psutil

from oneletter.decide.connect import open_decider
from oneletter.decide.decider import Decider
from oneletter.decide.readout.readout import Readout
from oneletter.decide.readout.tokenizer import PlainTokenizer
from oneletter.deploy.doctor.finding import Finding, judged
from oneletter.deploy.doctor.flags import is_loopback
from oneletter.deploy.plan import KEY_VARIABLE, Plan, write_backends
from oneletter.deploy.recipe import Recipe
from oneletter.engines.engine import Model
from oneletter.engines.vllm.engine import VllmEngine
from oneletter.errors import OneletterError
from oneletter.http import Http, root_url
from oneletter.letters.frame import SLOT, find_frame
from oneletter.settings import Settings, load_settings
from oneletter.wire.reply import Answer
from oneletter.wire.request import Noul, Options, Request

_FIRST_READ_S = 900  # it may compile kernels
_ROOMY_CONTEXT = 8192
_GOOD_MASS, _LEAST_MASS = 0.5, 0.1  # a small model falls between these; one that is thinking, far below
_LEAST_CONTRAST = 0.2
_REPEATS = 5
_MOST_SPREAD = 0.01
_LOG_ENTRIES = 50  # about 700 tokens: an ordinary state, and less than one block of a hybrid model's cache


def _request(state: str, *questions: str) -> Request:
    asked = {f"q{number}": Noul(instructions=text) for number, text in enumerate(questions)}
    return Request(state=state, questions=dict(asked), x_options=Options(raw=True))


_PAID = "Has the invoice been paid?"
WARM_UP = _request("The invoice was paid in full this morning.", _PAID)
_OPPOSITE = _request("The invoice has not been paid. It is three weeks overdue.", _PAID)
_BORDERLINE = _request("The meeting might move to Thursday, depending on the room.", "Will it be on Thursday?")


async def check_plan(plan: Plan, url: str | None = None) -> list[Finding]:
    """The vLLM that a recipe starts, or the one at `url` in its place."""
    url = url or plan.vllm_url
    if plan.recipe.relay:
        return await _collected(_relay_checks(root_url(url), plan.recipe))
    return await check_vllm(url, plan.recipe.model, min_context=plan.shim.min_context)


async def check_vllm(url: str, model: str | None, *, min_context: int | None = None) -> list[Finding]:
    url, key = root_url(url), os.environ.get(KEY_VARIABLE) or None
    min_context = load_settings(min_context=min_context).min_context
    settings = load_settings(model=model, vllm_api_key=key, min_context=0, timeout=_FIRST_READ_S)
    return await _collected(_checks(url, settings, min_context))


async def _collected(checks: AsyncIterator[Finding]) -> list[Finding]:
    findings: list[Finding] = []
    try:
        async for finding in checks:
            findings.append(finding)
    except OneletterError as error:
        cause, _, fix = error.message.partition("; ")
        findings.append(Finding("decision" if findings else "model", "fail", cause, fix or None))
    return findings


async def _checks(url: str, settings: Settings, min_context: int) -> AsyncIterator[Finding]:
    engine = VllmEngine(url, settings)
    async with aclosing(Readout(engine, settings)) as readout:
        model = await engine.model()
        yield Finding("model", "ok", f"{url} serves {model.info.name}")
        yield await _exposure(url)
        yield _context(model.info.context, min_context)
        yield _exact_reads(model)
        yield _thinking_off(await _answer(readout, WARM_UP))
        yield await _control_tokens(model)
        yield await _opposites(readout)
        yield await _prefix_cache(readout)
        yield await _repeatability(readout)


async def _relay_checks(url: str, recipe: Recipe) -> AsyncIterator[Finding]:
    """A trained decision model has no letters, template or prefix cache to examine."""
    with TemporaryDirectory() as folder:
        write_backends(file := Path(folder, "backends.json"), url, recipe)
        async with open_decider(Settings.model_construct(backends=file, timeout=_FIRST_READ_S)) as relay:
            yield Finding("model", "ok", f"{url} serves {(await relay.describe()).model}")
            yield await _exposure(url)
            yield await _opposites(relay)
            yield await _repeatability(relay)


async def _answer(decider: Decider, request: Request) -> Answer:
    return (await decider.decide(request)).answers["q0"]


async def _exposure(url: str) -> Finding:
    parts = urlsplit(url)
    hosts = {parts.hostname or ""}
    if is_loopback(parts.hostname or ""):
        with suppress(psutil.AccessDenied):  # macOS shows sockets to root alone
            listening = [each.laddr for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
            hosts |= {address.ip for address in listening if address and address.port == parts.port}
    if not (open_on := sorted(host for host in hosts if not is_loopback(host))):
        return Finding("exposure", "ok", "vLLM listens on loopback alone")
    async with aclosing(Http(url)) as keyless:
        guarded = (await keyless.get("/v1/models")).status in (401, 403)
    detail = f"vLLM listens on {open_on[0]}, with {'a key that covers only some routes' if guarded else 'no key'}"
    fix = "start it with --host 127.0.0.1 (BIND=127.0.0.1 in MiaAI Lab's recipe), and open the shim instead"
    return Finding("exposure", "warn" if guarded else "fail", detail, fix)


def _context(context: int, minimum: int) -> Finding:
    fix = "start vLLM with --max-model-len 16384, if the model allows: longer input is refused"
    roomy = context >= max(minimum, _ROOMY_CONTEXT)
    return judged("context", roomy, f"{context:,} tokens", fix, "fail" if context < minimum else "warn")


def _exact_reads(model: Model) -> Finding:
    if model.info.exact:
        return Finding("exact-reads", "ok", f"one read returns up to {model.info.max_ids} chosen tokens")
    detail = f"this vLLM ignores logprob_token_ids, so a question takes {model.info.max_ids} options at most"
    return Finding("exact-reads", "warn", detail, "upgrade it to 0.26 or later")


def _thinking_off(answer: Answer) -> Finding:
    if answer.x_label_mass is None:
        return Finding("thinking-off", "skip", "the letters' share cannot be seen without exact reads")
    detail = f"{answer.x_label_mass:.0%} of the first token's probability is on the letters"
    fix = "serve an instruct model whose chat template honours enable_thinking=false"
    mass = answer.x_label_mass
    return judged("thinking-off", mass >= _GOOD_MASS, detail, fix, "warn" if mass >= _LEAST_MASS else "fail")


async def _control_tokens(model: Model) -> Finding:
    """A state that spells the template's own change of turn must not be read as one."""
    frame = find_frame(await model.render(None, SLOT, thinking=False) or "")
    forged = frame.tail if frame else ""
    ids, spellings = await model.tokenize(forged) if forged else ([], [])
    as_text = await PlainTokenizer(model).encode(forged)
    kept_out = dict.fromkeys(spelling for token, spelling in zip(ids, spellings, strict=True) if token not in as_text)
    if kept_out:
        return Finding("control-tokens", "ok", f"in a state, {ascii(' '.join(kept_out))[1:-1]} stay text")
    detail = "this chat template changes turn with ordinary text, which a state can imitate"
    return Finding("control-tokens", "warn", detail, "for untrusted text, serve a model that has control tokens")


async def _opposites(decider: Decider) -> Finding:
    paid, unpaid = [(await _answer(decider, each)).probabilities["yes"] for each in (WARM_UP, _OPPOSITE)]
    detail = f"asked if an invoice is paid: {paid:.2f} for one that is, {unpaid:.2f} for one that is not"
    fix = "the model is too small, or is loaded wrongly: check the weights, the image and the overlay"
    return judged("opposites", paid - unpaid >= _LEAST_CONTRAST, detail, fix)


async def _prefix_cache(decider: Decider) -> Finding:
    """A state that the server has never seen, with two questions, and then with two others."""
    entries = (f"Parcel {number} left the depot and was signed for." for number in range(_LOG_ENTRIES))
    state = " ".join([f"Log {secrets.token_hex(8)}.", *entries])
    await decider.decide(_request(state, "Was any parcel lost?", "Is this a delivery log?"))
    usage = (await decider.decide(_request(state, "Did parcel 3 arrive?", "Is a refund due?"))).usage
    if usage.x_cached_tokens is None or usage.x_computed_tokens is None:
        fix = "start vLLM with --enable-prompt-tokens-details, and with prefix caching on"
        return Finding("prefix-cache", "warn", "vLLM reports no cached tokens", fix)
    total = usage.x_cached_tokens + usage.x_computed_tokens
    detail = f"{usage.x_cached_tokens:,} of {total:,} tokens were cached when a state was asked about again"
    fix = "start vLLM with --enable-prefix-caching and, for a hybrid model, --prefix-match-unit 64"
    fix += " (`gpu --with hybrid`)"
    return judged("prefix-cache", usage.x_cached_tokens > total / 2, detail, fix, "warn")


async def _repeatability(decider: Decider) -> Finding:
    seen = [(await _answer(decider, _BORDERLINE)).probabilities["yes"] for _ in range(_REPEATS)]
    spread = max(seen) - min(seen)
    detail = f"one read, {_REPEATS} times: {min(seen):.4f} to {max(seen):.4f}, a spread of {spread:.4f}"
    fix = "on `spark` or `h100`, add --with repeatable; otherwise keep thresholds further than this from answers"
    return judged("repeatability", spread <= _MOST_SPREAD, detail, fix, "warn")

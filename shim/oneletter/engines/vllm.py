"""The engine for a vLLM server."""

import asyncio
import base64
import struct
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from oneletter.concurrency import MemoryBudget, Reservation, SingleFlight
from oneletter.engines.base import (
    MAX_IDS,
    REASONING_TIMEOUT_S,
    Chat,
    Generation,
    Logprobs,
    Model,
    ModelInfo,
    Prompt,
    PromptImage,
    chat_messages,
    require_context,
    template_switches,
)
from oneletter.engines.identity import IDENTITY_TIMEOUT_S, LLAMA, VLLM, IdentityCache, server_program, wrong_server
from oneletter.engines.vllm_api import (
    PARSER,
    Completion,
    Detokenized,
    ListedModel,
    ModelList,
    Tokenized,
    hashes_config,
    is_busy,
    is_overflow,
    parse,
)
from oneletter.errors import ContextOverflow, EngineError, EngineUnreachable, Message, SetupError, Unconfirmed
from oneletter.http import Http, Response
from oneletter.prompts.chat_template import is_control
from oneletter.settings import Settings, reveal

Body = dict[str, object]
Headers = Mapping[str, str] | None

AFFINITY_HEADER = "X-Session-ID"

_COMPLETIONS = "/v1/completions"
_ID_LIMITS = (MAX_IDS, 128)  # how many `logprob_token_ids` vLLM 0.35 takes, and how many earlier versions do
_TEMPORARY_STATUSES = (429, 502, 503, 504)
_IMAGE_BYTES_IN_FLIGHT = 16 << 20  # each call holds a few copies of its images
_REPLICA_ATTEMPTS = 8  # to reach one replica again behind a router that ignores affinity
_REPLICA_LISTINGS = 16  # such a router may also send the check to one replica, and the read to another
_MAX_KNOWN_REPLICAS = 1000
# Older vLLMs take a recurrent model's prompt of 1 token, or of 1 and a draft, for a decode step, and can give NaN.
_PROBE_PROMPT = [1] * 24
_PROBE_IMAGE = PromptImage(  # a black square
    "image/png",
    base64.b64decode(
        "iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQAAAACCEkxzAAAAD0lEQVR42mNgGAWjgHwAAAJAAAHgTR1EAAAAAElFTkSuQmCC"
    ),
)


class VllmEngine:
    """Keeps track of the model that a vLLM serves."""

    def __init__(self, url: str, settings: Settings, http: Http | None = None) -> None:
        self._http = http or Http(url, key=reveal(settings.vllm_api_key), timeout_s=settings.timeout, repeat=True)
        self._settings = settings
        self._identity_timeout_s = min(IDENTITY_TIMEOUT_S, settings.timeout)
        self._identity = IdentityCache(self._fetch_served_model)
        self._model: VllmModel | None = None
        self._opening = SingleFlight(self._open_model)

    async def model(self) -> "VllmModel":
        served = await self._identity.current()
        model = self._model
        if model and model.served is served and model.info.context == served.listed.max_model_len:
            return model
        return await self._opening()

    async def confirm(self, model: Model) -> bool:
        assert isinstance(model, VllmModel) and model.served
        return await self._identity.confirm(model.served, after=model.served.doubted_at)

    async def aclose(self) -> None:
        await self._opening.aclose()
        await self._identity.aclose()
        await self._http.aclose()

    async def _open_model(self) -> "VllmModel":
        served = await self._identity.current()
        self._identity.expire()  # if opening fails and the server is then mended, the next request sees that at once
        listed = served.listed
        minimum = self._settings.min_context
        fix = f"start vLLM with --max-model-len {minimum}"
        info = ModelInfo(
            name=listed.id,
            source=listed.root or listed.id,
            engine="vllm",
            context=require_context(listed.id, listed.max_model_len, minimum, fix),
            max_ids=self._settings.top_logprobs,
            exact=False,
            tokenizer_source=self._tokenizer_source(listed),
        )
        model = VllmModel(self._http, info, self._forget_model, served)
        await model.probe()
        self._model = model
        return model

    def _tokenizer_source(self, listed: ListedModel) -> str | None:
        if self._settings.tokenizer == "none":
            return None
        if self._settings.tokenizer == "auto":
            return listed.root
        return self._settings.tokenizer

    def _forget_model(self) -> None:
        """vLLM may have restarted with other abilities, so the next request probes it again."""
        self._model = None
        self._identity.expire()

    async def _fetch_served_model(self) -> "ServedModel":
        try:
            response = await self._http.get("/v1/models", timeout_s=self._identity_timeout_s)
        except EngineUnreachable:
            self._forget_model()
            cause = f"the engine (vLLM) is not reachable at {self._http.url}"
            raise EngineUnreachable(cause, Message("wait for it to load, or check {vllm:variable}")) from None
        if server_program(response) == LLAMA:
            raise wrong_server(self._http.url, LLAMA, VLLM)
        if response.status >= 500:  # a router says that vLLM is down, and what comes back may differ in any way
            self._forget_model()
        listed = self._choose_model(parse(ModelList, response).data)
        served = self._identity.latest
        if served is None or not await served.is_same_model(listed):
            return ServedModel(self._http, listed, self._identity_timeout_s)
        served.listed = listed  # its context may have changed, which changes no answer
        return served

    def _choose_model(self, models: list[ListedModel]) -> ListedModel:
        if not models:
            raise SetupError("vLLM lists no model", "start it with one")
        wanted = self._settings.model
        for listed in models:
            if wanted in (None, listed.id):
                return listed
        names = ", ".join(listed.id for listed in models)
        fix = "set {model:variable} to one that it does ({names}), or start it with --served-model-name {wanted}"
        raise SetupError(f"vLLM does not serve {wanted}", Message(fix, names=names, wanted=wanted))


class VllmModel:
    """Tokenises, reads and generates with one model on a vLLM."""

    def __init__(
        self, http: Http, info: ModelInfo, on_failure: Callable[[], None], served: "ServedModel | None" = None
    ) -> None:
        """`on_failure` is called when a failure suggests that vLLM has broken or restarted."""
        self.info = info
        self.served = served
        self._http = http
        self._on_failure = on_failure
        self._spellings: dict[int, str] = {}
        self._image_budget = MemoryBudget(_IMAGE_BYTES_IN_FLIGHT)

    async def probe(self) -> None:
        """Find out what this server can do. Every version of vLLM ignores the fields that it does not know."""
        await self._probe_exact_reads()
        await self._probe_vision()

    async def render(self, system: str | None, user: str, *, thinking: bool, effort: str | None = None) -> str | None:
        response = await self._post("/tokenize", self._chat_body(Chat(system, (user,)), thinking, effort))
        if response.status == 400:
            return None
        tokens = parse(Tokenized, response).tokens
        text = await self._detokenize(tokens)
        tokens_from_text, _ = await self.tokenize(text)
        for lost in set(tokens).difference(tokens_from_text):
            if is_control(await self._spell(lost)):  # Mistral's own tokenizer never reads one from text
                cause = f"{self.info.name}'s tokenizer cannot spell its chat template"
                raise SetupError(cause, "start vLLM with --tokenizer-mode hf")
        return text

    async def tokenize(self, text: str) -> tuple[list[int], list[str]]:
        body = {"model": self.info.name, "prompt": text, "add_special_tokens": False, "return_token_strs": True}
        response = await self._post("/tokenize", body)
        self._check_overflow(response)
        reply = parse(Tokenized, response)
        if reply.token_strs is None or len(reply.token_strs) != len(reply.tokens):
            raise SetupError("this vLLM's /tokenize does not return token spellings", "upgrade it")
        if self.served:
            self.served.keep_sample(text, reply.tokens)
        return reply.tokens, reply.token_strs

    async def count(self, chat: Chat) -> int:
        response = await self._post_chat("/tokenize", chat, {})
        return len(parse(Tokenized, response).tokens)

    async def read(self, prompt: Prompt | Chat, tokens: Sequence[int]) -> Logprobs:
        body = self._one_token_body()
        if self.info.exact:
            body["logprob_token_ids"] = tokens
            top_logprobs = 0
        else:
            choices = [await self._spell(token) for token in tokens]
            body |= {"structured_outputs": {"choice": choices}, "guided_choice": choices}
            top_logprobs = self.info.max_ids
        if isinstance(prompt, Chat):
            reply = await self._complete_chat(prompt, body | {"logprobs": True, "top_logprobs": top_logprobs})
        else:
            reply = await self._complete(prompt, body | {"logprobs": top_logprobs})
        logprobs = reply.logprobs(tokens)
        if len(logprobs) != len(tokens):
            raise EngineError(f"the engine returned {len(logprobs)} of the {len(tokens)} label logprobs asked for")
        return Logprobs(logprobs, reply.cost)

    async def generate(self, prompt: Prompt, max_tokens: int, stop: str) -> Generation:
        body: Body = {"model": self.info.name, "max_tokens": max_tokens, "temperature": 0, "stop": [stop]}
        reply = await self._complete(prompt, body, REASONING_TIMEOUT_S)
        choice = reply.choices[0]
        return Generation(choice.text, choice.finish_reason == "stop", reply.cost)

    async def _probe_exact_reads(self) -> None:
        for limit in _ID_LIMITS:
            tokens = list(range(limit))
            body = {"prompt": _PROBE_PROMPT, **self._one_token_body(), "logprobs": 0, "logprob_token_ids": tokens}
            response = await self._post(_COMPLETIONS, body)
            if response.status != 400:
                break
        # If the field was honoured, every id is a key of the reply, though a reserved id may be masked.
        reply = parse(Completion, response)
        if len(reply.logprobs(tokens)) > limit // 2:
            self.info = replace(self.info, max_ids=limit, exact=True)
        elif len(reply.top_logprobs) > limit // 2:
            raise SetupError("this vLLM masks all logprobs but the likeliest", "start it without --logprobs-mode")

    async def _probe_vision(self) -> None:
        response = await self._post("/tokenize", self._chat_body(Chat(None, (_PROBE_IMAGE,))))
        if response.status in _TEMPORARY_STATUSES:
            raise PARSER.failure(response)
        self.info = replace(self.info, vision=response.status == 200)

    def _one_token_body(self) -> Body:
        return {"model": self.info.name, "max_tokens": 1, "temperature": 0, "return_tokens_as_token_ids": True}

    def _chat_body(self, chat: Chat, thinking: bool = False, effort: str | None = None) -> Body:
        content: object = chat.user[0]
        if chat.images:
            content = [_content_part(part) for part in chat.user]
        return {
            "model": self.info.name,
            "messages": chat_messages(chat.system, content),
            "chat_template_kwargs": template_switches(thinking, effort),
        }

    async def _complete(self, prompt: Prompt, body: Body, timeout_s: float | None = None) -> Completion:
        headers = {AFFINITY_HEADER: _affinity_key(prompt)}
        response = await self._post(_COMPLETIONS, body | {"prompt": prompt.tokens}, headers, timeout_s)
        self._check_overflow(response)
        reply = parse(Completion, response)
        if self.served:
            await self.served.check_replica(reply.system_fingerprint, headers)
        if reply.usage.prompt_tokens != len(prompt):
            raise EngineError(f"the engine read {reply.usage.prompt_tokens} tokens of a prompt of {len(prompt)}")
        if reply.choices[0].finish_reason in ("abort", "error"):
            raise EngineError("the engine gave up on the request; its log has the cause")
        return reply

    async def _complete_chat(self, chat: Chat, body: Body) -> Completion:
        reply = parse(Completion, await self._post_chat("/v1/chat/completions", chat, body))
        if self.served:
            await self.served.check_replica(reply.system_fingerprint, None)
        return reply

    async def _post_chat(self, path: str, chat: Chat, body: Body) -> Response:
        with Reservation(self._image_budget) as reservation:
            await reservation.grow(sum(len(image.data) for image in chat.images))
            response = await self._post(path, body | self._chat_body(chat))
        self._check_overflow(response)
        return response

    async def _spell(self, token: int) -> str:
        if token not in self._spellings:
            self._spellings[token] = await self._detokenize([token])
        return self._spellings[token]

    async def _detokenize(self, tokens: list[int]) -> str:
        response = await self._post("/detokenize", {"model": self.info.name, "tokens": tokens})
        return parse(Detokenized, response).prompt

    def _check_overflow(self, response: Response) -> None:
        if is_overflow(response):
            raise ContextOverflow(("state",), self.info.context, self.info.max_prompt_tokens, exact=False)

    async def _post(self, path: str, body: Body, headers: Headers = None, timeout_s: float | None = None) -> Response:
        try:
            response = await self._http.post(path, body, headers=headers, timeout_s=timeout_s)
        except EngineUnreachable:
            self._on_failure()
            raise
        if self.served and (path != _COMPLETIONS or response.status != 200):
            self.served.doubt()  # only a completion of token ids can show that it came from our model
        if response.status == 404 or (response.status >= 500 and not is_busy(response)):
            self._on_failure()
        return response


class ServedModel:
    """The identity of the model behind an address: its name, its source, and how it tokenises a sample of text."""

    def __init__(self, http: Http, listed: ListedModel, timeout_s: float) -> None:
        self.listed = listed
        self.doubted_at = time.monotonic()
        """When a reply last failed to identify this model. No answer goes out until a check has started since."""
        self._http = http
        self._timeout_s = timeout_s
        self._sample: tuple[str, list[int]] | None = None
        self._known_replicas: set[str | None] = {None}  # by `system_fingerprint`, which a reply may lack
        self._replica_lock = asyncio.Lock()

    def keep_sample(self, text: str, tokens: list[int]) -> None:
        """Keep the first text that is tokenised. That is the chat template around our own words, never a user's."""
        if self._sample is None:
            self._sample = (text, tokens)

    def doubt(self) -> None:
        self.doubted_at = time.monotonic()

    async def is_same_model(self, listed: ListedModel, headers: Headers = None) -> bool:
        if (listed.id, listed.root) != (self.listed.id, self.listed.root):
            return False
        if self._sample is None:
            return True
        text, tokens = self._sample
        body = {"model": listed.id, "prompt": text, "add_special_tokens": False}
        response = await self._http.post("/tokenize", body, headers=headers, timeout_s=self._timeout_s)
        return response.status != 404 and parse(Tokenized, response).tokens == tokens

    async def check_replica(self, system_fingerprint: str | None, headers: Headers) -> None:
        """Raise unless the replica whose replies have this `system_fingerprint` runs our model.

        The usual identity check reaches one replica, and a read may have gone to another. Replicas of one model can
        have different fingerprints, so a new one is no proof of a change. Its replica is checked once, with the
        read's own routing headers. A router may ignore those, so the list of models is fetched several times.
        """
        is_known = system_fingerprint in self._known_replicas
        if not is_known or not hashes_config(system_fingerprint) or self.listed.parent:  # adapters are not hashed
            self.doubt()
        if is_known:
            return
        async with self._replica_lock:
            for _ in range(_REPLICA_ATTEMPTS):
                if system_fingerprint in self._known_replicas:
                    return
                if not await self._replica_has_same_model(headers):
                    break
                if await self._fetch_system_fingerprint(headers) == system_fingerprint:
                    if len(self._known_replicas) > _MAX_KNOWN_REPLICAS:
                        self._known_replicas = {None}
                    self._known_replicas.add(system_fingerprint)
                    return
        raise Unconfirmed("a replica that serves another model answered")

    async def _replica_has_same_model(self, headers: Headers) -> bool:
        for _ in range(_REPLICA_LISTINGS):
            response = await self._http.get("/v1/models", headers=headers, timeout_s=self._timeout_s)
            served = [(listed.id, listed.root) for listed in parse(ModelList, response).data]
            if (self.listed.id, self.listed.root) not in served:
                return False
        return await self.is_same_model(self.listed, headers)

    async def _fetch_system_fingerprint(self, headers: Headers) -> str | None:
        body = {"model": self.listed.id, "prompt": _PROBE_PROMPT, "max_tokens": 1}
        response = await self._http.post(_COMPLETIONS, body, headers=headers)
        return parse(Completion, response).system_fingerprint


def _affinity_key(prompt: Prompt) -> str:
    """Return the value by which a router sends all the reads of one state to one replica."""
    state = prompt.full_prefix or prompt.prefix
    tokens = state if prompt.prefix_is_state else prompt.tokens
    checksum = zlib.crc32(struct.pack(f"{len(tokens)}I", *tokens))
    return f"{checksum:08x}"


def _content_part(part: str | PromptImage) -> Body:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    url = f"data:{part.media_type};base64,{base64.b64encode(part.data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}

"""One model on a vLLM server."""

import base64
import struct
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from oneletter.budget import Budget, Share
from oneletter.engines.engine import Chat, ModelInfo, Picture, Prompt, Reading, Thought, template_switches
from oneletter.engines.vllm.replies import Completion, Detokenized, Tokenized, failure, is_busy, is_overflow, parse
from oneletter.engines.vllm.tenure import SHORT_PROMPT, Tenure
from oneletter.errors import ContextOverflow, EngineError, EngineUnreachable, SetupError
from oneletter.http import Http, Response
from oneletter.letters.control import is_control

Body = dict[str, object]

AFFINITY_HEADER = "X-Session-ID"
_ID_CAPS = (256, 128)  # how many `logprob_token_ids` vLLM 0.35 and its predecessors take
_PASSING_FAILURES = (429, 502, 503, 504)
_THOUGHT_TIMEOUT_S = 86400  # a thought is bounded by its own deadline, which leaves the first answer standing
_PICTURE_BYTES = 16 << 20  # on their way at once. Each call holds a few copies of its pictures.
_BLACK_SQUARE = Picture(
    "image/png",
    base64.b64decode(
        "iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQAAAACCEkxzAAAAD0lEQVR42mNgGAWjgHwAAAJAAAHgTR1EAAAAAElFTkSuQmCC"
    ),
)


class VllmModel:
    def __init__(self, http: Http, info: ModelInfo, on_doubt: Callable[[], None], tenure: Tenure | None = None) -> None:
        """`on_doubt` is called when a failure suggests that vLLM has broken or restarted."""
        self._http = http
        self._on_doubt = on_doubt
        self._spelled: dict[int, str] = {}
        self._pictures = Budget(_PICTURE_BYTES)
        self.info = info
        self.tenure = tenure

    async def probe(self) -> None:
        """Find out what this server really does: it ignores fields that it does not know, whatever its version."""
        for cap in _ID_CAPS:
            tokens = range(cap)
            body = {"prompt": SHORT_PROMPT, **self._one_token(), "logprobs": 0, "logprob_token_ids": list(tokens)}
            response = await self._post("/v1/completions", body)
            if response.status != 400:
                break
        # Every id is a key of the reply if the field was honoured, though a reserved id may be masked.
        reply = parse(Completion, response)
        if len(reply.logprobs(tokens)) > cap // 2:
            self.info = replace(self.info, max_ids=cap, exact=True)
        elif len(reply.candidates) > cap // 2:
            raise SetupError("this vLLM masks all logprobs but the likeliest", "start it without --logprobs-mode")
        response = await self._post("/tokenize", self._chat(Chat(None, (_BLACK_SQUARE,))))
        if response.status in _PASSING_FAILURES:
            raise failure(response)
        self.info = replace(self.info, vision=response.status == 200)

    async def render(self, system: str | None, user: str, *, thinking: bool, effort: str | None = None) -> str | None:
        response = await self._post("/tokenize", self._chat(Chat(system, (user,)), thinking, effort))
        if response.status == 400:
            return None
        tokens = parse(Tokenized, response).tokens
        text = await self._detokenize(tokens)
        for lost in set(tokens).difference((await self.tokenize(text))[0]):
            if is_control(await self._spell(lost)):  # Mistral's own tokenizer never reads one from text
                raise SetupError(
                    f"{self.info.name}'s tokenizer cannot spell its chat template",
                    "start vLLM with --tokenizer-mode hf",
                )
        return text

    async def tokenize(self, text: str) -> tuple[list[int], list[str]]:
        body = {"model": self.info.name, "prompt": text, "add_special_tokens": False, "return_token_strs": True}
        reply = parse(Tokenized, self._within_context(await self._post("/tokenize", body)))
        if reply.token_strs is None or len(reply.token_strs) != len(reply.tokens):
            raise SetupError("this vLLM's /tokenize does not return token spellings", "upgrade it")
        if self.tenure:
            self.tenure.note_tokens(text, reply.tokens)
        return reply.tokens, reply.token_strs

    async def count(self, chat: Chat) -> int:
        return len(parse(Tokenized, await self._post_chat("/tokenize", chat, {})).tokens)

    async def read(self, prompt: Prompt | Chat, tokens: Sequence[int]) -> Reading:
        body = self._one_token()
        if self.info.exact:
            body["logprob_token_ids"] = tokens
        else:
            choices = [await self._spell(token) for token in tokens]
            body |= {"structured_outputs": {"choice": choices}, "guided_choice": choices}
        top = 0 if self.info.exact else self.info.max_ids
        if isinstance(prompt, Chat):
            body |= {"logprobs": True, "top_logprobs": top}
            reply = parse(Completion, await self._post_chat("/v1/chat/completions", prompt, body))
            await self._vouch(reply, None)
        else:
            reply = await self._complete(prompt, body | {"logprobs": top})
        logprobs = reply.logprobs(tokens)
        if len(logprobs) != len(tokens):
            raise EngineError(f"the engine returned {len(logprobs)} of the {len(tokens)} label logprobs asked for")
        return Reading(logprobs, reply.cost)

    async def generate(self, prompt: Prompt, max_tokens: int, stop: str) -> Thought:
        body: Body = {"model": self.info.name, "max_tokens": max_tokens, "temperature": 0, "stop": [stop]}
        reply = await self._complete(prompt, body, _THOUGHT_TIMEOUT_S)
        return Thought(reply.choices[0].text, reply.choices[0].finish_reason == "stop", reply.cost)

    def _one_token(self) -> Body:
        return {"model": self.info.name, "max_tokens": 1, "temperature": 0, "return_tokens_as_token_ids": True}

    def _chat(self, chat: Chat, thinking: bool = False, effort: str | None = None) -> Body:
        content: object = chat.user[0]
        if any(isinstance(part, Picture) for part in chat.user):
            content = [_part(part) for part in chat.user]
        turns = (("system", chat.system), ("user", content))
        return {
            "model": self.info.name,
            "messages": [{"role": role, "content": said} for role, said in turns if said],
            "chat_template_kwargs": template_switches(thinking, effort),
        }

    async def _complete(self, prompt: Prompt, body: Body, timeout_s: float | None = None) -> Completion:
        body["prompt"] = tokens = prompt.shared + prompt.own
        key = (prompt.whole or prompt.shared) if prompt.sticky else tokens
        affinity = zlib.crc32(struct.pack(f"{len(key)}I", *key))
        headers = {AFFINITY_HEADER: f"{affinity:08x}"}
        reply = parse(Completion, self._within_context(await self._post("/v1/completions", body, headers, timeout_s)))
        await self._vouch(reply, headers)
        if reply.usage.prompt_tokens != len(prompt):
            raise EngineError(f"the engine read {reply.usage.prompt_tokens} tokens of a prompt of {len(prompt)}")
        if reply.choices[0].finish_reason in ("abort", "error"):
            raise EngineError("the engine gave up on the request; its log has the cause")
        return reply

    async def _post_chat(self, path: str, chat: Chat, body: Body) -> Response:
        with Share(self._pictures) as share:
            await share.grow(sum(len(part.data) for part in chat.user if isinstance(part, Picture)))
            return self._within_context(await self._post(path, body | self._chat(chat)))

    async def _vouch(self, reply: Completion, headers: dict[str, str] | None) -> None:
        if self.tenure:
            await self.tenure.vouch(reply.system_fingerprint, headers)

    async def _spell(self, token: int) -> str:
        if token not in self._spelled:
            self._spelled[token] = await self._detokenize([token])
        return self._spelled[token]

    async def _detokenize(self, tokens: list[int]) -> str:
        return parse(Detokenized, await self._post("/detokenize", {"model": self.info.name, "tokens": tokens})).prompt

    def _within_context(self, response: Response) -> Response:
        if is_overflow(response):
            raise ContextOverflow(("state",), self.info.context, self.info.context - 1, exact=False)
        return response

    async def _post(
        self, path: str, body: Body, headers: dict[str, str] | None = None, timeout_s: float | None = None
    ) -> Response:
        try:
            response = await self._http.post(path, body, headers=headers, timeout_s=timeout_s)
        except EngineUnreachable:
            self._on_doubt()
            raise
        if response.status == 404 or (response.status >= 500 and not is_busy(response)):
            self._on_doubt()
        return response


def _part(part: str | Picture) -> Body:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    url = f"data:{part.media_type};base64,{base64.b64encode(part.data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}

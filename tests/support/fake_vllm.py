"""A stand-in for vLLM 0.35.0 that answers at once. tests/engines/test_contract.py holds it to the real one.

It has a toy tokenizer and a toy model: an option gains a logit of 3 for each of its words that the state uses, and
"Yes" gains where the state shares a long word with the question. Run alone: python -m tests.support.fake_vllm PORT
"""

import asyncio
import json
import math
import re
import sys
from collections import deque
from dataclasses import dataclass, field

CONTROL = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "[INST]", "<image>"]
LABEL_MASS = 0.9
IMAGE_TOKENS = 64
_PIECE = re.compile("|".join(map(re.escape, CONTROL)) + r"| ?[A-Za-z]{1,12}|.", re.DOTALL)
_TWO_TOKENS = {"BQ", "CJ", " BQ", " CJ"}  # as in Qwen's vocabulary


def error(status, message, param=None):
    return status, {"error": {"message": message, "type": "BadRequestError", "param": param, "code": status}}


def is_probe(prompt):
    return isinstance(prompt, list) and set(prompt) == {1}


@dataclass
class FakeVllm:
    """An ASGI application. Change its fields at any time."""

    model: str = "fake-model"
    root: str | None = None
    parent: str | None = None
    """The base model, where this one is a LoRA adapter."""
    system_fingerprint: str | None = None
    context: int | None = 8192
    key: str | None = None
    id_cap: int | None = 256
    """None: a server too old to know `logprob_token_ids`."""
    max_logprobs: int = 20
    vision: bool = False
    today: str = "25 December 2026"
    cache_step: int | None = 16
    """None: no prefix cache."""
    hybrid: bool = False
    """A prompt saves one state, at its last whole step, and only once it has finished."""
    position_bias: float = 0.0
    """A logit added to whichever option comes first."""
    thought: str = " Let me see."
    delay_s: float = 0.0
    hold: asyncio.Event | None = None
    """Completions wait for this."""
    paused: bool = False
    """The same, for a test on another thread."""
    pause_thoughts: bool = False
    tamper: object = None
    """(path, body, status, reply) -> (status, reply) or (status, reply, headers), to inject a fault."""

    calls: deque = field(default_factory=lambda: deque(maxlen=5000))
    running: int = 0
    most_running: int = 0
    aborted: int = 0
    computed: int = 0

    def __post_init__(self):
        self.spellings = [*CONTROL, *(f"<unused{index}>" for index in range(256))]
        self.ids = {spelling: index for index, spelling in enumerate(self.spellings)}
        self._cache = set()

    def encode(self, text):
        pieces = [p for piece in _PIECE.findall(text) for p in (piece if piece in _TWO_TOKENS else [piece])]
        for piece in pieces:
            if piece not in self.ids:
                self.ids[piece] = len(self.spellings)
                self.spellings.append(piece)
        return [self.ids[piece] for piece in pieces]

    def decode(self, tokens):
        return "".join([self.spellings[token] for token in tokens])

    def reads(self):
        """The bodies of the completion calls so far, leaving out the shim's start-up probe."""
        return [
            body for path, body, _ in list(self.calls) if "completions" in path and not is_probe(body.get("prompt"))
        ]

    def prompts(self):
        return [self.decode(body["prompt"]) for body in self.reads()]

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        data, more = b"", True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                return
            data, more = data + message["body"], message.get("more_body")
        path, body = scope["path"], json.loads(data or "{}")
        headers = {name.decode(): value.decode() for name, value in scope["headers"]}
        self.calls.append((path, body, headers))
        answer = await self._route(path, body, headers, receive)
        if self.tamper:
            answer = self.tamper(path, body, *answer)
        status, reply, extra = (*answer, {})[:3]
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        fields = {"content-type": "application/json", "content-length": str(len(content)), **extra}
        await send(
            {
                "type": "http.response.start",
                "status": status,
                "headers": [(k.encode(), v.encode()) for k, v in fields.items()],
            }
        )
        await send({"type": "http.response.body", "body": content})

    async def _route(self, path, body, headers, receive):
        if self.key and path.startswith("/v1") and headers.get("authorization") != f"Bearer {self.key}":
            return 401, {"error": "Unauthorized"}
        if path == "/health":
            return 200, b""
        if path == "/v1/models":
            listed = {"id": self.model, "root": self.root or self.model, "max_model_len": self.context}
            return 200, {"object": "list", "data": [listed | {"parent": self.parent}]}
        if body.get("model") not in (None, self.model):
            return error(404, f"The model `{body['model']}` does not exist.", "model")
        if path == "/detokenize":
            return 200, {"prompt": self.decode(body["tokens"])}
        if path not in ("/tokenize", "/v1/completions", "/v1/chat/completions"):
            return 404, {"detail": "Not Found"}
        prompt = self._render(body) if "messages" in body else body["prompt"]
        if prompt is None:
            return error(400, f"{self.model} is not a multimodal model")
        tokens = self.encode(prompt) if isinstance(prompt, str) else prompt
        if path != "/tokenize":
            return await self._complete(tokens, body, receive)
        if len(tokens) > 131072:
            return error(400, "This model's maximum context length is 131072 tokens.", "input_tokens")
        spellings = [self.spellings[token] for token in tokens] if body.get("return_token_strs") else None
        return 200, {"tokens": tokens, "count": len(tokens), "max_model_len": self.context, "token_strs": spellings}

    def _render(self, body):
        text = ""
        for message in body["messages"]:
            content = message["content"]
            if isinstance(content, list):
                if not self.vision and any(part["type"] != "text" for part in content):
                    return None
                content = "".join(part.get("text", "<image>" * IMAGE_TOKENS) for part in content)
            dated = f"Today Date: {self.today}\n" if message["role"] == "system" else ""
            text += f"<|im_start|>{message['role']}\n{dated}{content}<|im_end|>\n"
        thinking = body.get("chat_template_kwargs", {}).get("enable_thinking", True)
        return text + "<|im_start|>assistant\n" + ("" if thinking else "<think>\n\n</think>\n")

    async def _complete(self, tokens, body, receive):
        if len(tokens) == self.context:
            return error(400, "max_tokens must be at least 1, got 0. (parameter=max_tokens, value=0)", "max_tokens")
        if len(tokens) + body.get("max_tokens", 1) > self.context:
            return error(400, f"This model's maximum context length is {self.context} tokens.", "input_tokens")
        wanted = body.get("logprob_token_ids") if self.id_cap else None
        if wanted and len(wanted) > self.id_cap:
            return error(400, f"logprob_token_ids may hold {self.id_cap} ids", "logprob_token_ids")
        top = body.get("top_logprobs", 0) if "messages" in body else body.get("logprobs")
        if (top or 0) > self.max_logprobs:
            return error(400, f"Requested sample logprobs of {top}, which is greater than max allowed", "logprobs")
        salt = body.get("cache_salt")
        cached = self._recall(tokens, salt)
        self.computed += len(tokens) - cached
        if not self.hybrid:
            self._remember(tokens, salt)
        while self.pause_thoughts and top is None:
            await asyncio.sleep(0.01)
        if not is_probe(tokens) and (self.delay_s or self.hold or self.paused or self.hybrid):
            await self._work(receive)
        if self.hybrid:
            self._remember(tokens, salt)
        choice, generated = self._generate(body) if top is None else (self._read(tokens, wanted, top, body), 1)
        usage = {"prompt_tokens": len(tokens), "completion_tokens": generated}
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return 200, {"choices": [choice], "usage": usage, "system_fingerprint": self.system_fingerprint}

    async def _work(self, receive):
        async def busy():
            await asyncio.sleep(self.delay_s or 0.01)
            if self.hold:
                await self.hold.wait()
            while self.paused:
                await asyncio.sleep(0.01)

        self.running += 1
        self.most_running = max(self.most_running, self.running)
        work, hang_up = asyncio.create_task(busy()), asyncio.create_task(receive())
        await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
        self.running -= 1
        self.aborted += not work.done()
        work.cancel()
        hang_up.cancel()

    def _boundaries(self, tokens, salt):
        key = salt
        for end in range(self.cache_step, len(tokens), self.cache_step) if self.cache_step else ():
            key = hash((key, *tokens[end - self.cache_step : end]))
            yield end, key

    def _recall(self, tokens, salt):
        return max((end for end, key in self._boundaries(tokens, salt) if key in self._cache), default=0)

    def _remember(self, tokens, salt):
        if len(self._cache) > 100_000:
            self._cache.clear()
        keys = [key for _, key in self._boundaries(tokens, salt)]
        self._cache.update(keys[-1:] if self.hybrid else keys)

    def _generate(self, body):
        tokens = self.encode(self.thought)
        kept = tokens[: body.get("max_tokens", 16)]
        return {"text": self.decode(kept), "finish_reason": "stop" if kept == tokens else "length"}, len(kept)

    def _read(self, tokens, wanted, top, body):
        known = self._next_token(self.decode(tokens))
        sampled = max(known, key=known.get)
        if allowed := (body.get("structured_outputs") or {}).get("choice"):
            known = {token: known.get(token, -30.0) for (token,) in map(self.encode, allowed)}
            total = math.log(sum(map(math.exp, known.values())))
            known = {token: value - total for token, value in known.items()}
            sampled = max(known, key=known.get)
        shown = [sampled, *(wanted or sorted(known, key=known.get, reverse=True)[:top])]
        by_id = body.get("return_tokens_as_token_ids")
        found = {f"token_id:{t}" if by_id else self.spellings[t].strip(): known.get(t, -30.0) for t in shown}
        logprobs = {"top_logprobs": [found]}
        if "messages" in body:
            logprobs = {"content": [{"top_logprobs": [{"token": k, "logprob": v} for k, v in found.items()]}]}
        return {"text": self.spellings[sampled], "finish_reason": "length", "logprobs": logprobs}

    def _next_token(self, prompt):
        def words(pattern):
            return set(re.findall(r"[a-z0-9]+", "".join(re.findall(pattern, prompt, re.DOTALL)[:1]).lower()))

        state = words(r"[Ss]tate:\n(.*?)(?:\n\nQuestion:|<\|im_end\|>)") | words(r"<think>\n(.*)</think>")
        shares = any(len(word) > 3 for word in state & words(r"\nQuestion: ([^\n]*)"))
        logits = {}
        for letters, text in re.findall(r"^([A-Z]{1,2})\. (.*?)(?:<\|im_end\|>)?$", prompt, re.MULTILINE):
            logit = 3.0 * len(state.intersection(re.findall(r"[a-z0-9]+", text.lower())))
            logit += (2.0 if shares else -2.0) if text.startswith("Yes") else 0
            logits[letters] = logit + (self.position_bias if letters == "A" else 0)
        known = {self.encode("The")[0]: math.log(1 - LABEL_MASS)}
        total = math.log(sum(map(math.exp, logits.values())) or 1)
        for letters, logit in logits.items():
            for spelling, share in ((letters, 0.75), (f" {letters}", 0.25)):
                known[self.encode(spelling)[0]] = logit - total + math.log(LABEL_MASS * share)
        return known


if __name__ == "__main__":
    import uvicorn

    uvicorn.run(FakeVllm(), port=int(sys.argv[1]), log_level="warning", lifespan="off")

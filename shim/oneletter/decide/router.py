"""Several models behind one address: a request's `model` picks the Decider."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager

from oneletter.decide.protocol import Decider, Wrapping, prepare
from oneletter.errors import InvalidRequest, OneletterError, command_line_spelling, spell
from oneletter.schemas.backends import names_no_model
from oneletter.schemas.reply import Inspection, ModelStatus, Reply
from oneletter.schemas.request import Request

_BACKEND_FIELDS = {
    "vllm": "its url",
    "llama": "its url",
    "vllm_api_key": "its key_env",
    "llama_api_key": "its key_env",
    "model": "its model",
}
"""For a back end, these fields of its file take the place of the server's settings."""


class Router:
    """`default` answers a request that names no model. It may be one of `named`."""

    def __init__(self, default: Decider, named: Mapping[str, Decider]) -> None:
        self._default = default
        self._named = named

    async def decide(self, request: Request) -> Reply:
        decider = await self._pick(request.model)
        return await decider.decide(request)

    async def prepare(self, requests: Sequence[Request]) -> Sequence[Request]:
        return await prepare(await self._pick(requests[0].model), requests)

    async def inspect(self, request: Request) -> Inspection:
        decider = await self._pick(request.model)
        return await decider.inspect(request)

    async def describe(self, model: str | None = None) -> ModelStatus:
        picked = await self._pick(model)
        others = [name for name, decider in self._named.items() if decider is not picked]
        status = await picked.describe()
        return status.model_copy(update={"other_models": others})

    async def aclose(self) -> None:
        async with AsyncExitStack() as stack:
            for decider in {self._default, *self._named.values()}:
                stack.push_async_callback(decider.aclose)

    async def _pick(self, model: str | None) -> Decider:
        """A mistyped name is refused: another model's answer would pass for the one that was meant."""
        if model and model in self._named:
            return self._named[model]
        if not model or names_no_model(model):
            return self._default
        names = list(self._named)
        if self._default not in self._named.values():
            status = await self._default.describe()
            if model == status.model:
                return self._default
            names.insert(0, status.model)
        raise InvalidRequest.at(("model",), f"No such model here; use {', '.join(names)}", "model_not_found")


class NamedBackend(Wrapping):
    """A back end under its name in the file, which is the one that callers can ask for again."""

    def __init__(self, name: str, inner: Decider) -> None:
        super().__init__(inner)
        self._name = name

    async def decide(self, request: Request) -> Reply:
        with self._named_in_errors():
            reply = await self._inner.decide(request)
        return reply.model_copy(update={"model": self._name})

    async def inspect(self, request: Request) -> Inspection:
        with self._named_in_errors():
            inspection = await self._inner.inspect(request)
        return inspection.model_copy(update={"model": self._name})

    async def describe(self, model: str | None = None) -> ModelStatus:
        with self._named_in_errors():
            status = await self._inner.describe()
        return status.model_copy(update={"model": self._name})

    @contextmanager
    def _named_in_errors(self) -> Iterator[None]:
        """Raise a new error that names this back end. The original may be shared by several callers."""
        try:
            yield
        except InvalidRequest:
            raise
        except OneletterError as error:
            cause = f"back end {self._name}: {spell(error.cause, _backend_spelling)}"
            fix = error.fix and spell(error.fix, _backend_spelling)
            raise error.restated(cause, fix) from None


def _backend_spelling(name: str, style: str) -> str:
    """A bare flag is advice about the command line, and stays as it is."""
    if style and name in _BACKEND_FIELDS:
        return _BACKEND_FIELDS[name]
    return command_line_spelling(name, style)

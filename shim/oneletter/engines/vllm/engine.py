"""Keeping up with a vLLM server as it loads, stops and comes back with another model."""

import time

from oneletter.concurrency import Shared
from oneletter.engines.engine import ModelInfo, require_context
from oneletter.engines.vllm.model import VllmModel
from oneletter.engines.vllm.replies import ServedModel, ServedModels, parse
from oneletter.errors import EngineUnreachable, SetupError
from oneletter.http import Http
from oneletter.settings import Settings, reveal

_TRUST_S = 1.0  # how long a look at /v1/models is good for
_LISTING_TIMEOUT_S = 10


class VllmEngine:
    def __init__(self, url: str, settings: Settings) -> None:
        self._http = Http(url, key=reveal(settings.vllm_api_key), timeout_s=settings.timeout, repeat=True)
        self._settings = settings
        self._current: tuple[ServedModel, VllmModel] | None = None
        self._trusted_until = 0.0
        self._look = Shared(self._find_model)

    async def model(self) -> VllmModel:
        if self._current and time.monotonic() < self._trusted_until:
            return self._current[1]
        return await self._look()

    async def aclose(self) -> None:
        await self._look.aclose()
        await self._http.aclose()

    def _doubt(self) -> None:
        self._current = None

    async def _find_model(self) -> VllmModel:
        try:
            response = await self._http.get("/v1/models", timeout_s=min(_LISTING_TIMEOUT_S, self._settings.timeout))
        except EngineUnreachable:
            self._doubt()
            raise EngineUnreachable(
                f"the engine (vLLM) is not reachable at {self._http.url}", "wait for it to load, or check SHIM_VLLM"
            ) from None
        if response.status >= 500:  # a router's word that vLLM is down; what comes back may differ in any way
            self._doubt()
        listed = self._pick(parse(ServedModels, response).data)
        if not self._current or self._current[0] != listed:
            self._doubt()
            self._current = listed, await self._open(listed)
        self._trusted_until = time.monotonic() + _TRUST_S
        return self._current[1]

    def _pick(self, served: list[ServedModel]) -> ServedModel:
        wanted = self._settings.model
        for listed in served:
            if wanted in (None, listed.id):
                return listed
        if not served:
            raise SetupError("vLLM lists no model", "start it with one")
        names = ", ".join(listed.id for listed in served)
        raise SetupError(
            f"vLLM does not serve {wanted}",
            f"set SHIM_MODEL to one that it does ({names}), or start it with --served-model-name {wanted}",
        )

    async def _open(self, listed: ServedModel) -> VllmModel:
        minimum = self._settings.min_context
        context = require_context(
            listed.id, listed.max_model_len, minimum, f"start vLLM with --max-model-len {minimum}"
        )
        info = ModelInfo(listed.id, listed.root or listed.id, "vllm", context, self._settings.top_logprobs, exact=False)
        model = VllmModel(self._http, info, self._doubt)
        await model.probe()
        return model

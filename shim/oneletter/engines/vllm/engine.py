"""Keeping up with a vLLM server as it loads, stops and comes back with another model."""

from oneletter.concurrency import Shared
from oneletter.engines.confirming import Lookout
from oneletter.engines.engine import Model, ModelInfo, require_context
from oneletter.engines.makers import LLAMA, VLLM, maker, wrong_server
from oneletter.engines.vllm.model import VllmModel
from oneletter.engines.vllm.replies import ServedModel, ServedModels, parse
from oneletter.engines.vllm.tenure import LOOK_TIMEOUT_S, Tenure
from oneletter.errors import EngineUnreachable, SetupError
from oneletter.http import Http
from oneletter.settings import Settings, reveal


class VllmEngine:
    def __init__(self, url: str, settings: Settings, http: Http | None = None) -> None:
        self._http = http or Http(url, key=reveal(settings.vllm_api_key), timeout_s=settings.timeout, repeat=True)
        self._settings = settings
        self._look_timeout_s = min(LOOK_TIMEOUT_S, settings.timeout)
        self._lookout = Lookout(self._look)
        self._current: VllmModel | None = None
        self._opening = Shared(self._open)

    async def model(self) -> VllmModel:
        tenure, model = await self._lookout.current(), self._current
        if model and model.tenure is tenure and model.info.context == tenure.listed.max_model_len:
            return model
        return await self._opening()

    async def confirm(self, model: Model) -> bool:
        assert isinstance(model, VllmModel) and model.tenure
        return await self._lookout.confirm(model.tenure)

    async def aclose(self) -> None:
        await self._opening.aclose()
        await self._lookout.aclose()
        await self._http.aclose()

    def _doubt(self) -> None:
        """vLLM may have restarted, with other abilities."""
        self._current = None
        self._lookout.distrust()

    async def _look(self) -> Tenure:
        try:
            response = await self._http.get("/v1/models", timeout_s=self._look_timeout_s)
        except EngineUnreachable:
            self._doubt()
            raise EngineUnreachable(
                f"the engine (vLLM) is not reachable at {self._http.url}", "wait for it to load, or check SHIM_VLLM"
            ) from None
        if maker(response) == LLAMA:
            raise wrong_server(self._http.url, LLAMA, VLLM)
        if response.status >= 500:  # a router's word that vLLM is down; what comes back may differ in any way
            self._doubt()
        listed, tenure = self._pick(parse(ServedModels, response).data), self._lookout.seen
        if tenure is None or not await tenure.continues(listed):
            return Tenure(self._http, listed, self._look_timeout_s)
        tenure.listed = listed  # another context changes no answer
        return tenure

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

    async def _open(self) -> VllmModel:
        tenure = await self._lookout.current()
        listed, minimum = tenure.listed, self._settings.min_context
        self._lookout.distrust()  # if this fails and is then mended, the next request should see that at once
        context = require_context(
            listed.id, listed.max_model_len, minimum, f"start vLLM with --max-model-len {minimum}"
        )
        info = ModelInfo(listed.id, listed.root or listed.id, "vllm", context, self._settings.top_logprobs, exact=False)
        model = VllmModel(self._http, info, self._doubt, tenure)
        await model.probe()
        self._current = model
        return model

"""The embedded engine's door: it says how to get torch where there is none."""

from oneletter.engines.engine import Model
from oneletter.errors import SetupError
from oneletter.settings import Settings


class EmbeddedEngine:
    def __init__(self, model: Model) -> None:
        self._model = model

    @classmethod
    async def load(cls, settings: Settings) -> "EmbeddedEngine":
        """Download and load the model. Nothing is being served yet, so this holds the thread and Ctrl-C stops it."""
        try:
            from oneletter.engines.embedded.model import EmbeddedModel
        except ModuleNotFoundError as missing:
            raise SetupError(
                f"the embedded engine needs {missing.name}",
                "install the `local` extra (in a clone: pip install '.[local]'), or name a vLLM with --vllm URL",
            ) from None
        return cls(EmbeddedModel(settings))

    async def model(self) -> Model:
        return self._model

    async def confirm(self, model: Model) -> bool:
        return model is self._model

    async def aclose(self) -> None:
        """The model's thread ends with its last job."""

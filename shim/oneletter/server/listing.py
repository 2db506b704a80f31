"""GET /v1/models, in TypeSafe's shape and OpenAI's at once."""

from typing import Literal

from pydantic import BaseModel

from oneletter.wire.reply import Card

ALIASES = ("jev-latest", "jev-preview")
_UNKNOWN_DATE = "1970-01-01"  # the SDKs require a date, and a model's folder does not state one


class TypeSafeModel(BaseModel):
    name: str
    description: str
    release_date: str = _UNKNOWN_DATE


class OpenAIModel(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "oneletter"


class Listing(BaseModel):
    models: list[TypeSafeModel]
    object: Literal["list"] = "list"
    data: list[OpenAIModel]


def list_models(card: Card) -> Listing:
    described = {card.model: f"The default model, on {card.engine}"}
    described |= dict.fromkeys(card.other_models, "A further back end of this server")
    described |= {alias: f"Another name for {card.model}" for alias in ALIASES if alias not in described}
    return Listing(
        models=[TypeSafeModel(name=name, description=text) for name, text in described.items()],
        data=[OpenAIModel(id=name) for name in described],
    )

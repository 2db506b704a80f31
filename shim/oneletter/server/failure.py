"""The bodies of errors in TypeSafe's shape, for the OpenAPI description."""

from typing import Literal

from pydantic import BaseModel, Field


class Cause(BaseModel):
    error_type: str
    message: str


class Failure(BaseModel):
    detail: Cause


class Fault(BaseModel):
    loc: list[str | int] = Field(description="The path to the fault, starting with `body`.")
    msg: str
    type: str
    ctx: dict[str, int] | None = Field(default=None, description="For an overflow: `tokens` and `limit`.")


class Invalid(BaseModel):
    detail: list[Fault]


class NotReady(Failure):
    ready: Literal[False]

"""Every setting of the server, declared once. Its flag, its SHIM_* variable and its row in the docs come from here."""

import ipaddress
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from oneletter.errors import Message, UsageError, command_line_spelling
from oneletter.schemas.request import MAX_OPTIONS, MAX_ORDERS, Layout, WordingName

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"
_ENGINE_URLS = {"vllm", "llama"}


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="SHIM_", env_ignore_empty=True, frozen=True)

    vllm: str | None = Field(default=None, description="vLLM's address: its root, /v1 or chat URL.")
    llama: str | None = Field(
        default=None, description="llama-server's address. Without it or vLLM's, the embedded engine runs."
    )
    model: str | None = Field(
        default=None, description=f"The model. Default: the one being served, or {DEFAULT_MODEL} when embedded."
    )
    backends: Path | None = Field(default=None, description="A file that maps model names to back ends.")
    profile: Annotated[tuple[Path, ...], NoDecode] = Field(
        default=(), description="A profile from `calibrate` or `temperatures`. Give several to serve them all."
    )
    no_model: bool = Field(
        default=False, description="Answer from the profile's encoder alone, with no language model."
    )
    encoder: str | None = Field(default=None, description="Where the profile's encoder is now: a folder or a Hub name.")
    record: Path | None = Field(default=None, description="Append every request and reply to this decision log.")

    host: str = Field(default="127.0.0.1", description="The address to listen on.")
    port: int = Field(default=8009, ge=0, le=65535, description="The port to listen on; 0 takes a free one.")
    workers: int = Field(default=1, ge=1, description="Server processes. Each has its own queue and limits.")
    api_key: SecretStr | None = Field(default=None, description="The bearer key that callers must send.")
    allow_open: bool = Field(default=False, description="Listen beyond loopback with no key.")
    access_log: bool = Field(default=True, description="Log one line a request.")

    vllm_api_key: SecretStr | None = Field(default=None, description="The key that vLLM asks for.")
    llama_api_key: SecretStr | None = Field(default=None, description="The key that llama-server asks for.")
    timeout: float = Field(default=180, gt=0, description="Seconds to wait for one call to the engine.")
    min_context: int = Field(default=4096, ge=0, description="Refuse to serve a model with a shorter context.")
    top_logprobs: int = Field(
        default=20, ge=1, description="How many logprobs to ask of a vLLM that cannot read exact tokens."
    )
    tokenizer: str = Field(
        default="auto",
        description="A folder with a copy of vLLM's tokenizer, which saves calls; `auto` for the model's, or `none`.",
    )
    warm_prefix: Literal["auto", "always", "never"] = Field(
        default="auto", description="Send a shared state ahead of its questions; `auto` does where it pays."
    )
    device: str = Field(default="auto", description="The embedded engine's torch device, such as cpu, cuda:1 or mps.")
    dtype: Literal["auto", "int8", "float", "bfloat16", "float16", "float32"] = Field(
        default="auto",
        description="The embedded engine's numbers: int8, float (the device's best), bfloat16, float16 or float32.",
    )

    max_options: int = Field(default=MAX_OPTIONS, ge=1, le=MAX_OPTIONS, description="The most options in a choice.")
    overflow_status: int = Field(
        default=422, description="The status for a prompt over the context: 422, or 400 with hosted Jev's body."
    )
    max_reads: int = Field(default=32, ge=1, description="The most reads at the engine at once.")
    bulk_reads: int | None = Field(
        default=None, ge=1, description="How many of those may be bulk. Default: as many as the engine answers quickly."
    )
    max_queue: int = Field(default=4096, ge=0, description="The most questions that may wait, at each priority.")
    request_memory: int = Field(
        default=512, ge=16, description="MiB for the requests in progress. Past it, one more runs and the rest wait."
    )

    layout: Layout = Field(default="state-first", description="The prompt's layout, where a request names none.")
    wording: WordingName = Field(
        default="pages",
        description="Read over 26 options in `pages`, or at once with `pairs` of letters (large models).",
    )
    reread: bool = Field(default=False, description="Reread every choice, unless the request says otherwise.")
    reread_orders: int = Field(default=4, ge=2, le=MAX_ORDERS, description="The most option orders in a reread.")
    reason: bool = Field(default=False, description="Reason on every question, unless the request says otherwise.")
    reason_tokens: int = Field(default=512, ge=1, description="The token budget for reasoning on one question.")
    reason_deadline: float = Field(default=30, gt=0, description="Seconds of reasoning before the first answer stands.")
    reason_concurrency: int = Field(default=4, ge=1, description="The most questions reasoning at once.")
    none_of_these: bool = Field(default=False, description="Add the extra option, unless the request says otherwise.")

    @field_validator("model", "encoder", "tokenizer", mode="before")
    @classmethod
    def _as_name(cls, given: object) -> object:
        """These are a name or a folder, and a Python caller may give the folder as a Path."""
        if isinstance(given, os.PathLike):
            return os.fspath(given)
        return given

    @field_validator("profile", mode="before")
    @classmethod
    def _as_paths(cls, given: object) -> object:
        """A string may hold several paths, separated as in PATH, unless it is the name of a file as it stands."""
        if given is None:
            return ()
        if isinstance(given, str) and not os.path.lexists(given):
            return [path for path in given.split(os.pathsep) if path]
        if isinstance(given, str | os.PathLike):
            return [given]
        return given

    @property
    def engine_url(self) -> str | None:
        """The address of the engine's server, or None where the settings name none."""
        return self.vllm or self.llama

    @property
    def on_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def load_settings(**given: Any) -> Settings:
    """Take each setting from the arguments, or else the environment, or else its default. None counts as not given."""
    given = {name: value for name, value in given.items() if value is not None}
    if given.keys() & _ENGINE_URLS:  # naming one engine overrides the variables of all
        given = dict.fromkeys(_ENGINE_URLS) | given
    try:
        settings = Settings(**given)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        setting = Message(f"{{{problem['loc'][0]}:setting}}")
        raise UsageError(Message("{setting}: {problem}", setting=setting, problem=problem["msg"])) from None
    if settings.vllm and settings.llama:
        cause = Message("{vllm:setting} and {llama:setting} name two engines")
        raise UsageError(cause, Message("keep one, or use {backends}"))
    if settings.overflow_status not in (400, 422):
        raise UsageError(Message("{overflow_status:setting} must be 422 or 400"))
    if settings.api_key is not None and not reveal(settings.api_key):
        raise UsageError(Message("{api_key:setting} is blank; give a key, or leave it out"))
    return settings


def spellings(name: str) -> tuple[str, str]:
    """Return a setting's flag and its variable."""
    return command_line_spelling(name), command_line_spelling(name, "variable")


def reveal(secret: SecretStr | None) -> str | None:
    """Return a key, without the line break that a file or a shell leaves on it."""
    if not secret:
        return None
    return secret.get_secret_value().strip()

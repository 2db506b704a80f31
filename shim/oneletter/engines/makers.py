"""Telling which program a server is. Each ignores the other's fields, so the wrong one would fail obscurely."""

from oneletter.errors import SetupError
from oneletter.http import Response

VLLM, LLAMA = "vLLM", "llama-server"

_BY_OWNER = {
    "vllm": VLLM,
    "llamacpp": LLAMA,
    "library": "Ollama",
    "sglang": "SGLang",
    "organization_owner": "LM Studio",
}
_ADVICE = {
    VLLM: "name it with --vllm, or as the kind readout",
    LLAMA: "name it with --llama, or as the kind llama",
}


def maker(listing: Response) -> str | None:
    """From its reply to GET /v1/models. None where that does not tell."""
    if listing.headers.get("Server") == "llama.cpp":  # it says this even while it loads
        return LLAMA
    match listing.json():
        case {"data": [{"owned_by": str(owner)}, *_]}:
            return _BY_OWNER.get(owner)
    return None


def wrong_server(url: str, found: str | None, wanted: str) -> SetupError:
    cause = f"the server at {url} is {found}, not {wanted}" if found else f"the server at {url} is not {wanted}"
    return SetupError(cause, _ADVICE.get(found or "", f"start {wanted}, and give its address"))

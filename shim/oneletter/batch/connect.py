"""What answers a run: a running server, or an engine opened in this process."""

from contextlib import aclosing
from pathlib import Path

from oneletter.batch.run import Connect
from oneletter.decide.remote import Remote
from oneletter.settings import load_settings


def to_server(endpoint: str, key: str | None, timeout_s: float) -> Connect:
    remote = Remote(endpoint, key=key, timeout_s=timeout_s)
    return lambda: aclosing(remote)


def in_process(vllm: str | None, model: str | None, profile: Path | None, timeout_s: float) -> Connect:
    from oneletter.decide.connect import open_decider  # a run against a server needs no tokenizer

    settings = load_settings(vllm=vllm, model=model, profile=profile, timeout=timeout_s)
    if "bulk_reads" not in settings.model_fields_set:  # there are no other callers here to keep room for
        settings = settings.model_copy(update={"bulk_reads": settings.max_reads})
    return lambda: open_decider(settings)

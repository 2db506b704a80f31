"""A flag for each setting, generated from its declaration."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

from oneletter.settings import Settings, load_settings, spellings


def _flag(name: str) -> inspect.Parameter:
    field = Settings.model_fields[name]
    flag, variable = spellings(name)
    is_switch = field.annotation is bool
    default = "" if field.default is None else f"; default {field.default}"
    option = typer.Option(
        None,
        f"{flag}/--no-{flag[2:]}" if is_switch else flag,
        help=f"{field.description} [{variable}{default}]",
        metavar={int: "N", float: "SECONDS", Path | None: "FILE"}.get(field.annotation, "VALUE"),  # type: ignore[arg-type]
        show_default=False,
    )
    kind = bool | None if is_switch else str | None  # the settings model does the parsing, as it does for variables
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind)


def with_settings(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command flags for these settings (for all, if none is named), and pass it the result as `settings`."""
    names = names or tuple(Settings.model_fields)

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        def run(**arguments: Any) -> None:
            settings = load_settings(**{name: arguments.pop(name) for name in names})
            command(settings=settings, **arguments)

        own = [each for each in inspect.signature(command).parameters.values() if each.name != "settings"]
        parameters = [*own, *map(_flag, names)]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        run.__name__, run.__doc__ = command.__name__, command.__doc__
        return run

    return decorate

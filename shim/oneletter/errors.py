"""The one error tree. A class says whose fault it is; the server and the command line only present it.

Messages are shown to callers and logged, so they never hold a key or a user's state.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from string import Formatter
from typing import Self

from pydantic import ValidationError

Speller = Callable[[str, str], str]
"""Spells a parameter for one front end, given the parameter's name and the style that the message asks for."""


def command_line_spelling(name: str, style: str = "") -> str:
    """A parameter's flag. For a setting, the style `variable` gives its variable, and `setting` gives both."""
    flag = f"--{name.replace('_', '-')}"
    variable = f"SHIM_{name.upper()}"
    return {"": flag, "variable": variable, "setting": f"{flag} ({variable})"}[style]


class Message(str):
    """Text that names parameters, which the command line and the Python API spell differently.

    In `Message("{holdout} must be under {most}", most=0.9)`, `most` has a value, so `holdout` is a parameter.
    As a string, a message has the command line's spelling. Users' text must be a value, and never in the template.
    """

    _template: str
    _values: dict[str, object]

    def __new__(cls, template: str, /, **values: object) -> Self:
        message = super().__new__(cls, _fill(template, values, command_line_spelling))
        message._template = template
        message._values = values
        return message

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def spell(text: str, speller: Speller) -> str:
    """The text with its parameters spelled by `speller`. A plain string names none."""
    if isinstance(text, Message):
        return _fill(text._template, text._values, speller)
    return text


def _fill(template: str, values: dict[str, object], speller: Speller) -> str:
    parts = []
    for literal, name, style, conversion in Formatter().parse(template):
        parts.append(literal)
        if name is None:
            continue
        if name not in values:
            parts.append(speller(name, style or ""))
            continue
        value = values[name]
        if isinstance(value, Message):
            value = spell(value, speller)
        parts.append(format(Formatter().convert_field(value, conversion), style or ""))
    return "".join(parts)


class OneletterError(Exception):
    """A failure that we can explain in one line: its `cause` and, where there is one, its `fix`."""

    status = 500
    kind = "internal_error"

    def __init__(self, cause: str, fix: str | None = None, *, retry_after: str | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.fix = fix
        self.retry_after = retry_after

    @property
    def message(self) -> str:
        if not self.fix:
            return self.cause
        return Message("{cause}; {fix}", cause=self.cause, fix=self.fix)

    def restated(self, cause: str, fix: str | None) -> Self:
        """Return a copy in other words, with the same class, status and further fields."""
        copy = type(self).__new__(type(self), cause)
        vars(copy).update(vars(self), cause=cause, fix=fix)
        return copy

    def __str__(self) -> str:
        return str(self.message)


class UsageError(OneletterError):
    """A command's arguments or files cannot be used. Name the file and the line where there is one."""

    status = 400
    kind = "usage_error"


@dataclass(frozen=True)
class Problem:
    """One thing wrong with a request. `loc` is the path to it within the body."""

    loc: tuple[str | int, ...]
    msg: str
    type: str = "value_error"

    @property
    def message(self) -> str:
        if not self.loc:
            return self.msg
        return Message("{where}: {msg}", where=".".join(map(str, self.loc)), msg=self.msg)

    def __str__(self) -> str:
        return str(self.message)


class InvalidRequest(OneletterError):
    """Input that we cannot take."""

    status = 422
    kind = "validation_error"

    def __init__(self, problems: Sequence[Problem]) -> None:
        messages = {f"problem{index}": problem.message for index, problem in enumerate(problems)}
        template = "; ".join("{" + name + "}" for name in messages)
        super().__init__(Message(template, **messages))
        self.problems = tuple(problems)

    @staticmethod
    def at(loc: Sequence[str | int], msg: str, type: str = "value_error") -> "InvalidRequest":
        return InvalidRequest([Problem(tuple(loc), msg, type)])


class ContextOverflow(InvalidRequest):
    """A prompt that the served context cannot hold. Callers of hosted Jev match on `max_tokens_exceeded`."""

    kind = "max_tokens_exceeded"

    def __init__(self, loc: Sequence[str | int], count: int, limit: int, *, exact: bool = True) -> None:
        size = f"{count} tokens" if exact else f"at least {count} tokens"
        cause, fix = f"{self.kind}: the prompt is {size} and the limit is {limit}", "shorten or split the input"
        super().__init__([Problem(tuple(loc), f"{cause}; {fix}", self.kind)])
        self.cause, self.fix = str(Problem(tuple(loc), cause)), fix
        self.count = count
        self.limit = limit


class Unauthorized(OneletterError):
    status = 401
    kind = "authentication_error"


class Forbidden(OneletterError):
    status = 403
    kind = "permission_error"


class TooLarge(OneletterError):
    status = 413
    kind = "request_too_large"


class Overloaded(OneletterError):
    """Our own queue is full."""

    status = 429
    kind = "rate_limit_error"


class EngineRefused(OneletterError):
    """The server behind us answered 401, 403 or 429, which we pass on."""

    def __init__(self, status: int, cause: str, fix: str | None = None, *, retry_after: str | None = None) -> None:
        super().__init__(cause, fix, retry_after=retry_after)
        self.status = status
        self.kind = {401: Unauthorized, 403: Forbidden, 429: Overloaded}[status].kind


class EngineError(OneletterError):
    """The server behind us is unreachable, failed, or sent something that is not a complete answer."""

    status = 502
    kind = "engine_error"


class EngineUnreachable(EngineError):
    """No connection could be made, or it broke before the reply was whole."""


class Outage(EngineError):
    """A job waited as long as it may for the server to answer again."""


class Unanswerable(EngineError):
    """The server fails on this one request again and again, while it answers others."""


class SetupError(OneletterError):
    """The deployment cannot answer as it is configured. The message names the fix."""

    status = 503
    kind = "setup_error"


class Unconfirmed(SetupError):
    """An answer was withheld, because it may have come from another model than the one that it would name."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, "try again once the engine has settled", retry_after="1")


class ProfileMismatch(SetupError):
    """A profile that was made for another model or prompt."""


class Stopped(OneletterError):
    """A job ended early, because its user asked."""

    status = 409
    kind = "stopped"


def printable(text: str, limit: int = 200) -> str:
    """Text from a file or a server, made safe for one line of a terminal."""
    shown = text if len(text) <= limit else text[: limit - 1] + "…"
    return shown if shown.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in shown)


def first_problem(error: ValidationError) -> str:
    """What pydantic found first, without the input that it would quote."""
    problem = error.errors(include_url=False, include_input=False)[0]
    where = ".".join(map(str, problem["loc"]))
    return printable((f"{where}: " if where else "") + problem["msg"].removeprefix("Value error, "))


# The Python API names arguments, where the command line names flags and variables.

# The parameters whose argument has another name. The reads file is always beside `out`.
_ARGUMENTS = {"column": "columns"}


def python_spelling(name: str, style: str = "") -> str:
    """A parameter's argument. A setting is an argument too, so the style makes no difference."""
    return f"{_ARGUMENTS.get(name, name)}="


def in_python_terms(text: str) -> str:
    return spell(text, python_spelling)


@contextmanager
def python_errors() -> Iterator[None]:
    """Spell the cause and the fix of any of our errors that is raised within."""
    try:
        yield
    except OneletterError as error:
        error.cause = in_python_terms(error.cause)
        if error.fix:
            error.fix = in_python_terms(error.fix)
        raise

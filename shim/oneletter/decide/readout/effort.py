"""The steps that one request takes: what it asks for, and otherwise what the settings say."""

from dataclasses import dataclass

from oneletter.letters.wording import WORDINGS, Wording
from oneletter.settings import Settings
from oneletter.wire.request import Layout, Options, Reason


@dataclass(frozen=True)
class Thinking:
    max_tokens: int
    deadline_s: float


@dataclass(frozen=True)
class Effort:
    layout: Layout
    orders: int
    """The most option orders for a choice; 1 is the plain read."""
    thinking: Thinking | None
    none_of_these: bool
    wording: Wording


def resolve_effort(options: Options, settings: Settings) -> Effort:
    def asked(value: object, default: bool) -> bool:
        return (default and not options.raw) if value is None else bool(value)

    orders = 1
    if asked(options.reread, settings.reread):
        orders = settings.reread_orders if options.reread is None or options.reread is True else options.reread
    thinking = None
    if asked(options.reason, settings.reason):
        given = options.reason if isinstance(options.reason, Reason) else Reason()
        thinking = Thinking(given.max_tokens or settings.reason_tokens, given.deadline_s or settings.reason_deadline)
    layout = options.layout or ("state-first" if options.raw else settings.layout)
    wording = WORDINGS[options.wording or settings.wording]  # even when raw: the card's fingerprint stands for it
    return Effort(layout, orders, thinking, asked(options.none_of_these, settings.none_of_these), wording)


def describe_defaults(settings: Settings) -> dict[str, str | int | float | bool]:
    """The settings that change the answer to a request with no `x_options`. Its wording is in the fingerprint."""
    effort = resolve_effort(Options(), settings)
    described: dict[str, str | int | float | bool] = {"layout": effort.layout}
    if effort.orders > 1:
        described["reread_orders"] = effort.orders
    if effort.thinking:
        described |= {"reason_tokens": effort.thinking.max_tokens, "reason_deadline": effort.thinking.deadline_s}
    if effort.none_of_these:
        described["none_of_these"] = True
    return described

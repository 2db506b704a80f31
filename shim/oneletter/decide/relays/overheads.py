"""What questions cost by themselves on a server whose prompt we cannot see: it is asked them about an empty state."""

from collections.abc import Awaitable, Callable

from oneletter.decide.relays.link import broken
from oneletter.files import digest
from oneletter.wire.reply import Usage

_REMEMBERED = 1000


def tokens_read(usage: Usage) -> int:
    if not usage.input_tokens:
        raise broken("it does not say how many tokens were read, so the state may have been cut")
    return usage.input_tokens


class Overheads:
    def __init__(self) -> None:
        self._known: dict[str, int] = {}

    async def of(self, what: object, ask: Callable[[], Awaitable[tuple[object, Usage]]]) -> int:
        """`what` is the model and the questions, as JSON data."""
        key = digest(what)
        if key not in self._known:
            count = tokens_read((await ask())[1])
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            self._known[key] = count
        return self._known[key]

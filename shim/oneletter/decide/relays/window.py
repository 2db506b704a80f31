"""A server that states a window, as strands-decider does, and cuts what does not fit in it without a word.

Each question is read with the state. A question gets three quarters of the window at most, and the state what the
longest question leaves. The server offers no tokenizer, so a cut is told from the count of tokens that it has read.
"""

import json
from collections.abc import Awaitable, Callable
from functools import partial

from oneletter.decide.relays.overheads import Overheads, tokens_read
from oneletter.decide.relays.peer import Relayed, Served, Spelled
from oneletter.errors import ContextOverflow
from oneletter.wire.reply import Usage

Exchange = Callable[[str, Spelled], Awaitable[tuple[list[Relayed], Usage]]]

_QUESTION_SHARE = 0.75
# More bytes than the prompt's own words take, around the state and a question, and for an option.
_AROUND_PROMPT, _AROUND_OPTION = 300, 12


def _most_tokens(question: dict[str, object]) -> int:
    """About an empty state. A token is a byte at least."""
    criteria = question.get("criteria")
    options = len(criteria) if isinstance(criteria, dict | list) else 2
    return _AROUND_PROMPT + _AROUND_OPTION * options + len(json.dumps(question, ensure_ascii=False).encode())


class Window:
    def __init__(self) -> None:
        self._overheads = Overheads()

    async def ask(
        self, exchange: Exchange, served: Served, size: int, state: str, questions: Spelled
    ) -> tuple[list[Relayed], Usage]:
        relayed, usage = await exchange(state, questions)
        for_a_question = int(size * _QUESTION_SHARE)
        longest = max(map(_most_tokens, questions.values()))
        if longest < for_a_question and longest + len(state.encode()) < size:
            return relayed, usage
        read = tokens_read(usage)
        if read < for_a_question or (read < size and longest < for_a_question):
            return relayed, usage
        if read >= size and len(questions) == 1 and longest < for_a_question:
            raise ContextOverflow(("state",), size, size - 1, exact=False)
        # The count is a sum over the questions. If the longest of them was read whole with the state, all were.
        lengths = [(await self._length(exchange, served, each), each) for each in questions.values()]
        length, question = max(lengths, key=lambda pair: pair[0])
        if length >= for_a_question:
            raise ContextOverflow(("questions",), for_a_question, for_a_question - 1, exact=False)
        if read >= size and len(questions) > 1:
            _, alone = await exchange(state, {"q1": question})
            read, usage = tokens_read(alone), usage + alone
        if read >= size:  # a prompt that fills the window cannot be told from one that was cut
            raise ContextOverflow(("state",), size, size - 1, exact=False)
        return relayed, usage

    async def _length(self, exchange: Exchange, served: Served, question: dict[str, object]) -> int:
        what = [served.identity, served.traits, question]
        return await self._overheads.of(what, partial(exchange, "", {"q1": question}))

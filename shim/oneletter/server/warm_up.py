"""Making the embedded model's slow first answer before any caller waits for it, and measuring its pace."""

import time

from oneletter.decide.decider import Decider
from oneletter.wire.request import Noul, Options, Request

_SDK_TIMEOUT_S = 10
_ENOUGH_S = 1.0  # a shorter read is mostly fixed costs
_STATE_WORDS = (96, 384, 1536)


async def warm_up(decider: Decider) -> str:
    """Gives a line for the greeting."""
    context = (await decider.describe()).limits.context_tokens or 0
    tokens, seconds = await _timed(decider, 1)
    for words in _STATE_WORDS:
        if 2 * words > context:
            break
        tokens, seconds = await _timed(decider, words)
        if seconds >= _ENOUGH_S:
            break
    fitting = int(float(f"{tokens / seconds * _SDK_TIMEOUT_S:.2g}"))
    if fitting >= context:
        return f"On this machine, a prompt of the whole context ({context:,} tokens) fits in the SDKs' 10 s timeout."
    return f"On this machine, about {fitting:,} tokens fit in the SDKs' 10 s timeout. For more, raise it in the client."


async def _timed(decider: Decider, words: int) -> tuple[int, float]:
    """The tokens computed for a state that is not cached, and the seconds."""
    plain = Options(raw=True)
    request = Request(state=f"{words}{' and' * words}", questions={"q": Noul(instructions="Is it?")}, x_options=plain)
    began = time.perf_counter()
    usage = (await decider.decide(request)).usage
    return usage.x_computed_tokens or usage.input_tokens, time.perf_counter() - began

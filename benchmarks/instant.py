"""The tests' fake vLLM, cut down to answer at once. It puts its weight on the option numbered like the state's ticket.

python -m benchmarks.instant PORT
"""

import re
import string
import sys
from collections import deque

import uvicorn

from benchmarks.rig import NOUNS, VERBS, Body, fresh_state, nouls
from oneletter.letters.labels import CANDIDATES
from oneletter.letters.wording import wording
from tests.support.fake_vllm import FakeVllm


class Instant(FakeVllm):
    def __post_init__(self) -> None:
        super().__post_init__()
        # The whole vocabulary up front, so that a restarted engine has the same token ids.
        usual = f"{wording()} {nouls(1)} {fresh_state(100)} system user assistant Today Date December Ticket"
        for word in sorted({*re.findall("[A-Za-z]+", usual.replace("\\n", " ")), *NOUNS, *VERBS, *CANDIDATES}):
            self.encode(f"{word} {word}")
        for character in string.printable:
            self.encode(character)

    def _read(self, tokens: list[int], wanted: list[int], top: int, body: Body) -> Body:
        ticket = re.search(r"Ticket (\d+)", self.decode(tokens[:64]))
        favourite = self.ids[CANDIDATES[int(ticket[1]) % 10]] if ticket else None
        logprobs = {f"token_id:{token}": -0.5 if token == favourite else -9.0 for token in wanted}
        return {"text": "A", "finish_reason": "length", "logprobs": {"top_logprobs": [logprobs]}}


if __name__ == "__main__":
    engine = Instant(context=131072, cache_step=None, calls=deque(maxlen=0))
    uvicorn.run(engine, port=int(sys.argv[1]), log_level="warning", lifespan="off")

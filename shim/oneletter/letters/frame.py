"""What a model's chat template puts around the user's turn."""

import re
from dataclasses import dataclass

SLOT = "oneletter-user-turn"

_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_DATE = rf"\d\d? {_MONTH},? \d{{4}}|{_MONTH} \d\d?,? \d{{4}}|\d{{4}}[-/]\d\d[-/]\d\d"
# The sentence or line around a date, stopping short of control tokens.
_DATED = re.compile(rf"(?:[A-Za-z][\w ,:']*)?(?:{_DATE})(?:[T ]\d\d:\d\d(?::\d\d)?)?\.?\n?")


@dataclass(frozen=True)
class Frame:
    head: str
    tail: str


def find_frame(rendered: str) -> Frame | None:
    """The frame of a conversation whose user turn was `SLOT`.

    Dates are dropped. Some templates print today's, which would move every answer at midnight, and a fixed date would
    tell the model something false.
    """
    if rendered.count(SLOT) != 1:
        return None
    head, tail = (_DATED.sub("", part) for part in rendered.split(SLOT))
    if tail.rstrip().endswith("<think>"):  # a template that cannot switch thinking off
        tail += "\n</think>\n\n"
    if tail.endswith("<|start|>assistant"):  # gpt-oss names a channel before it says anything
        tail += "<|channel|>final<|message|>"
    return Frame(head, tail)

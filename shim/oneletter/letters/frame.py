"""What a model's chat template puts around the user's turn."""

import re
from dataclasses import dataclass

SLOT = "oneletter-user-turn"

_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_DATE = rf"\d\d? {_MONTH},? \d{{4}}|{_MONTH} \d\d?,? \d{{4}}|\d{{4}}[-/]\d\d[-/]\d\d"
# The sentence or line around a date, stopping short of control tokens.
_DATED = re.compile(rf"(?:[A-Za-z][\w ,:']*)?(?:{_DATE})(?:[T ]\d\d:\d\d(?::\d\d)?)?\.?\n?")

# Where a template stops short of the answer: how its tail ends, and what its own past replies put before their text.
_APRIEL_THOUGHT, _APRIEL_ANSWER = "Here are my reasoning steps:\n", "[BEGIN FINAL RESPONSE]"
_LEADS = (
    (r"<think>\s*", "\n</think>\n\n"),
    (r"<\|eot\|><\|start\|>assistant", " to=user<|message|>"),  # Muse
    (r"<\|start\|>assistant", "<|channel|>final<|message|>"),  # gpt-oss
    (r"<\|begin\|>assistant", "<|content|>"),  # Solar
    (r"<\|END_TEXT\|>.*<\|START_THINKING\|>", "<|END_THINKING|><|START_TEXT|>"),  # Cohere2MoE
    (r"<\|END_TEXT\|>.*<\|END_THINKING\|>", "<|START_TEXT|>"),
    (r"<\|START_THINKING\|><\|END_THINKING\|>", "<|START_RESPONSE|>"),  # Command R7B
    (_APRIEL_THOUGHT, f"\n{_APRIEL_ANSWER}\n"),
    (r"<\|end_header_id\|>\n\n>>>", "all\n"),  # Functionary
    (r"\]~b\]ai\n", "</mm:think>"),  # MiniMax M3
)
_WITHIN = r"[^<>\[\]◁▷\n]*"
# A token that opens a thought, or words that announce one.
_OPEN_THOUGHT = re.compile(
    rf"""(?: [<\[◁] (?!{_WITHIN}(?:/|end|no_?think)) {_WITHIN} (?:think|thought|reason) {_WITHIN} [>\]▷]
           | (?<!close\|>) \b(?:think|thinking|thought|analysis|reasoning)\b {_WITHIN} (?:<\|(?:message|sep)\|>)?
         ) \s*\Z""",
    re.IGNORECASE | re.VERBOSE,
)


@dataclass(frozen=True)
class Frame:
    head: str
    tail: str
    lead: str = ""
    """The end of the tail that is ours: it leads from where the template stops to where an answer starts."""

    @property
    def open_thought(self) -> str | None:
        """What opens a thought at the end of the tail. Letters read there would be no answer."""
        found = _OPEN_THOUGHT.search(self.tail)
        return found[0].strip() if found else None


def find_frame(rendered: str) -> Frame | None:
    """The frame of a conversation whose user turn was `SLOT`.

    Dates are dropped. Some templates print today's, which would move every answer at midnight, and a fixed date would
    tell the model something false.
    """
    if rendered.count(SLOT) != 1:
        return None
    head, tail = (_DATED.sub("", part) for part in rendered.split(SLOT))
    lead = next((lead for ending, lead in _LEADS if re.search(rf"{ending}\Z", tail)), "")
    if not lead and _APRIEL_ANSWER in head:  # Apriel 1.5 opens its thought by itself
        lead = f"{_APRIEL_THOUGHT}\n{_APRIEL_ANSWER}\n"
    return Frame(head, tail + lead, lead)

"""Users' text, as it is sent to a server that builds its own prompt."""

import re

from oneletter.letters.control import break_up
from oneletter.letters.wording import as_text
from oneletter.wire.request import Text

# Such a server tokenises whatever it is sent, and need not offer its tokenizer, so these go by the families' spellings.
CONTROL = re.compile(
    r"<[|｜][^\s<>]{1,60}>|<[^\s<>|]{1,60}\|>|</?(?:think|tool_call|tool_response|s|bos|eos)>|<(?:start|end)_of_\w{1,20}>"
    r"|\[/?(?:INST|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS)\]"
)


def plain(value: Text, marks: re.Pattern[str] = CONTROL) -> str:
    """Always a string. Given JSON, some servers print Python's repr of it, some turn chat messages into real turns,
    and some open the paths and URLs in it."""
    return marks.sub(lambda found: break_up(found[0], {found[0]}), as_text(value))

"""One line of a decision log. Each line stands alone, so logs can be cut, joined and rotated with ordinary tools."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from oneletter.wire.reply import Reply
from oneletter.wire.request import Request

VERSION = 1
OPENING = b'{"format":"oneletter-decisions"'  # how every line that we write starts


class Record(BaseModel):
    format: Literal["oneletter-decisions"]
    version: Literal[1]
    id: str
    """The `x-request-id` of the reply."""
    time: datetime
    route: str
    request: Request
    """In the form of /v1/systemone, whichever route it came by."""
    reply: Reply
    """Its `x_fingerprint` says which model and prompt answered."""

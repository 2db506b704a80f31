"""Taking a request's body in. At each step, the memory that the step needs is reserved first."""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from starlette.requests import Request

from oneletter.budget import Share
from oneletter.errors import OneletterError
from oneletter.server.body import MAX_BODY_BYTES, MAX_VALUES, opened, parse_body, too_large
from oneletter.server.capacity import Capacity, reserve

T = TypeVar("T")

BODY_TIMEOUT_S = 60
_INLINE_BYTES = 32 << 10  # a larger body is parsed on a thread
# What a request takes until its reply: by itself, for each byte (as text, prompt and tokens), and for each value.
_A_REQUEST, _A_BYTE, _A_VALUE = 16 << 10, 10, 150


class SlowBody(OneletterError):
    status = 408
    kind = "request_timeout"


async def read_json(request: Request, share: Share, capacity: Capacity) -> Any:
    data = await _receive(request, share)
    encoding = request.headers.get("content-encoding", "").strip().lower() or "identity"
    size = len(data)
    if encoding != "identity":  # only its first piece can tell whether opening it is light work
        size = max(size, await _run(capacity, size, lambda: len(next(opened(data, encoding), b""))))
    cost = await _run(capacity, size, partial(_cost, opened(data, encoding)))
    await reserve(share, _A_REQUEST + len(data) + cost)
    return await _run(capacity, size, partial(parse_body, data, encoding, request.headers.get("content-type", "")))


async def _run(capacity: Capacity, size: int, work: Callable[[], T]) -> T:
    return work() if size <= _INLINE_BYTES else await capacity.compute(size, work)


async def _receive(request: Request, share: Share) -> bytes:
    length = request.headers.get("content-length", "")
    declared = int(length) if length.isdecimal() else 0
    if declared > MAX_BODY_BYTES:
        raise too_large()
    await reserve(share, _A_REQUEST + 2 * declared)
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for chunk in request.stream():
                data += chunk
                if len(data) > MAX_BODY_BYTES:
                    raise too_large()
                if len(data) > declared:
                    await reserve(share, _A_REQUEST + 2 * len(data))
    except TimeoutError:
        raise SlowBody(f"the body did not arrive within {BODY_TIMEOUT_S} s") from None
    return bytes(data)


def _cost(pieces: Iterable[bytes]) -> int:
    """An estimate of the memory that a body's request will take. No piece is kept."""
    size = values = 0
    for piece in pieces:
        size += len(piece)
        values += piece.count(b",") + piece.count(b"[") + piece.count(b"{")
    return _A_BYTE * size + _A_VALUE * min(values, 2 * MAX_VALUES)

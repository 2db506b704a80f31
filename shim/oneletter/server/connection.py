"""Limits on one connection. They hold before any route runs, and so for callers who have no key."""

import asyncio
import json

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 << 10
MAX_PIPELINED = 64
HEAD_S = 20
"""For a request's line and headers to arrive, and for the rest of a body that has been refused."""
KEEP_ALIVE_S = 75  # the Python SDK holds idle connections for 30 s
REPLY_S = 30
"""For the caller to take a reply."""
LAST_REPLY_S = 5
"""The same, once the server has been told to stop."""
TICK_S = 1.0

_MESSAGE = f"the request's line and headers are over {MAX_HEAD_BYTES >> 10} KiB"
_BODY = json.dumps({"detail": {"error_type": "request_too_large", "message": _MESSAGE}}).encode()
_HEAD_TOO_LARGE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\n"
    b"connection: close\r\ncontent-length: %d\r\n\r\n%s" % (len(_BODY), _BODY)
)


class BoundedProtocol(HttpToolsProtocol):
    """uvicorn's protocol, which by itself times only the wait between two requests.

    One slow timer watches every limit, since a timer for each request would cost every decision.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._head_bytes = 0
        self._mid_request = True
        self._stopping = False
        self._silent_s = self._unread_s = 0.0
        self._timer = self.loop.call_later(TICK_S, self._tick)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._mid_request:
            self._mid_request, self._silent_s = True, 0
        # Bytes count as head, a chunked body's trailers too, until the parser shows that they were something else.
        while data and not self.transport.is_closing():
            room = MAX_HEAD_BYTES - self._head_bytes
            piece, data = data[:room], data[room:]
            self._head_bytes += len(piece)
            super().data_received(piece)
            if len(self.pipeline) > MAX_PIPELINED:
                self.transport.abort()
            elif self._head_bytes >= MAX_HEAD_BYTES and not self.transport.is_closing():
                self.transport.write(_HEAD_TOO_LARGE)
                self.transport.close()

    def on_headers_complete(self) -> None:
        self._head_bytes, self._silent_s = 0, 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes, self._mid_request = 0, False
        super().on_message_complete()

    def shutdown(self) -> None:
        self._stopping = True
        super().shutdown()

    def _tick(self) -> None:
        self._timer = self.loop.call_later(TICK_S, self._tick)
        if self.transport.get_write_buffer_size():
            self._unread_s += TICK_S
            if self._unread_s > (LAST_REPLY_S if self._stopping else REPLY_S):
                self.transport.abort()  # `close` would wait for the caller to read
            return
        self._unread_s = 0
        if self.cycle is None or self.cycle.response_complete:
            self._silent_s += TICK_S
            if self._silent_s > (HEAD_S if self._mid_request else KEEP_ALIVE_S):
                self.transport.close()

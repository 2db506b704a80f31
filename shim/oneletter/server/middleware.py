"""What runs around a route: the memory reservation, the request's id and log line, and authentication.

All of it is plain ASGI middleware. Starlette's `BaseHTTPMiddleware` would add tasks and streams to every request.
The layers share `request.state`, which holds the request's `reservation`, its `request_id` and its `route`.
"""

import hmac
import ipaddress
import logging
import time
import uuid
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from oneletter.concurrency import Reservation
from oneletter.errors import Forbidden, OneletterError, Unauthorized
from oneletter.readout.scheduler import Timing, timing
from oneletter.server.limits import Capacity
from oneletter.server.metrics import Metrics

log = logging.getLogger("oneletter")

_CHUNK_BYTES = 256 << 10

Endpoint = Callable[[HttpRequest], Awaitable[Response]]


class ApiRoute(Route):
    """A Starlette route that is authenticated unless it is `public`.

    A route that `decides` is counted in /metrics. `error_response` replaces TypeSafe's shape for its errors.
    """

    def __init__(
        self,
        method: str,
        path: str,
        endpoint: Endpoint,
        *,
        public: bool = False,
        decides: bool = False,
        logged: bool = True,
        error_response: Callable[[OneletterError], Response] | None = None,
        include_in_schema: bool = True,
    ) -> None:
        middleware = [] if public else [Middleware(AuthMiddleware)]
        super().__init__(path, endpoint, methods=[method], middleware=middleware, include_in_schema=include_in_schema)
        self.method = method
        self.public = public
        self.decides = decides
        self.logged = logged
        self.error_response = error_response

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] in (self.methods or ()):  # otherwise Starlette answers 405
            scope["state"]["route"] = self
        await super().handle(scope, receive, send)


class MemoryMiddleware:
    """Holds a request's reservation in the memory budget until the caller has taken the whole reply."""

    def __init__(self, app: ASGIApp, capacity: Capacity) -> None:
        self._app = app
        self._capacity = capacity

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def send_in_chunks(message: Message) -> None:
            """Each chunk waits for the caller. Sent whole, a reply would sit in a buffer, outside the budget."""
            body = message.get("body", b"")
            if len(body) <= _CHUNK_BYTES:
                await send(message)
                return
            for start in range(0, len(body), _CHUNK_BYTES):
                end = start + _CHUNK_BYTES
                more_body = end < len(body) or message.get("more_body", False)
                await send({"type": "http.response.body", "body": body[start:end], "more_body": more_body})

        with Reservation(self._capacity.memory) as reservation:
            scope.setdefault("state", {})["reservation"] = reservation
            await self._app(scope, receive, send_in_chunks)
            self._capacity.collect_garbage_if_due(reservation.size)


class RequestLogMiddleware:
    """Gives each request an id and times it, for the reply's headers, the metrics and the access log."""

    def __init__(self, app: ASGIApp, metrics: Metrics, access_log: bool) -> None:
        self._app = app
        self._metrics = metrics
        self._access_log = access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        started = time.perf_counter()
        request_id = f"req_{uuid.uuid4().hex}"
        scope["state"].update(request_id=request_id, route=None)
        spent = Timing()
        timing.set(spent)  # the scheduler adds to it

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                total_ms = (time.perf_counter() - started) * 1000
                message["headers"] = [
                    *message["headers"],
                    (b"x-typesafe-request-id", request_id.encode()),
                    (b"x-request-id", request_id.encode()),
                    (b"server-timing", _server_timing(spent, total_ms)),
                ]
                self._record(scope, message["status"], spent, total_ms)
            await send(message)

        await self._app(scope, receive, send_with_headers)

    def _record(self, scope: Scope, status: int, spent: Timing, total_ms: float) -> None:
        route: ApiRoute | None = scope["state"]["route"]
        if route and route.decides:
            self._metrics.count_request(route.path, status, spent)
        if self._access_log and (route is None or route.logged):
            # An unknown path is the caller's own text, so it stays out of the log.
            path = route.path if route else "(no such route)"
            log.info("%s %s %s %d %.1f ms", scope["state"]["request_id"], scope["method"], path, status, total_ms)


def _server_timing(spent: Timing, total_ms: float) -> bytes:
    queue_ms = spent.queue_s * 1000
    engine_ms = spent.engine_s * 1000
    return f"queue;dur={queue_ms:.1f}, engine;dur={engine_ms:.1f}, total;dur={total_ms:.1f}".encode()


class AuthMiddleware:
    """Refuses a caller before the body is read."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        check_caller(Headers(scope=scope), scope["app"].state.api_key)
        await self._app(scope, receive, send)


def check_caller(headers: Headers, key: str | None) -> None:
    """Require the key. A server that has none refuses only the pages of other sites."""
    if key is None:
        _check_origin(headers)
        return
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        raise Unauthorized("this server needs a key", "send the header Authorization: Bearer KEY")
    if not hmac.compare_digest(given.strip().encode("latin-1"), key.encode()):
        raise Unauthorized("the key is not this server's (SHIM_API_KEY)")


def may_see_details(http: HttpRequest) -> bool:
    """Whether a public route may tell this caller about the model, the questions and their columns."""
    key = http.app.state.api_key
    if key is None:
        return True
    try:
        check_caller(http.headers, key)
    except Unauthorized:
        return False
    return True


def _check_origin(headers: Headers) -> None:
    """A browser names the page that sent a request. Only our own page may use a server that has no key."""
    origin = headers.get("origin")
    if origin is None:
        allowed = headers.get("sec-fetch-site") not in ("cross-site", "same-site")
    else:
        # Any site can point a DNS name of its own at this machine, so a name that matches proves nothing.
        allowed = origin.partition("://")[2] == headers.get("host") and _is_localhost_or_address(origin)
    if not allowed:
        raise Forbidden(
            "a page from another site may not use a server that has no key",
            "open it as localhost or by its IP address, or set SHIM_API_KEY",
        )


def _is_localhost_or_address(origin: str) -> bool:
    try:
        host = urlsplit(origin).hostname or ""
        if host != "localhost":
            ipaddress.ip_address(host)
    except ValueError:
        return False
    return True

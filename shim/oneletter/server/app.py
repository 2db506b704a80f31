"""The ASGI application: every route, and an answer for a request that matches none."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.responses import Response
from starlette.routing import Match, Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from oneletter.decide.decider import Decider
from oneletter.errors import OneletterError
from oneletter.server import openapi, playground, routes
from oneletter.server.dialects import routes as dialects
from oneletter.server.exchange import Call, Endpoint, Service, json_response
from oneletter.server.metrics import Metrics
from oneletter.settings import Settings

log = logging.getLogger("oneletter")

ROUTES: list[Route] = [*routes.ROUTES, *dialects.ROUTES, *openapi.ROUTES, *playground.ROUTES]
_WATCH_S = 1.0


async def _no_route(call: Call) -> Response:
    for route in ROUTES:
        if route.matches(call.http.scope)[0] is Match.PARTIAL:
            allowed = ", ".join(sorted(route.methods or ()))
            detail = {"error_type": "method_not_allowed", "message": f"{route.path} takes {allowed}"}
            response = json_response({"detail": detail}, 405)
            response.headers["Allow"] = allowed
            return response
    root = f"{call.http.scope['scheme']}://{call.http.headers.get('host', 'HOST:PORT')}"
    message = (
        f"no such route; decisions are at POST {root}/v1/systemone. "
        f"The base URL is {root} for TypeSafe's SDKs and JevBench, and {root}/v1 for OpenAI's"
    )
    return json_response({"detail": {"error_type": "not_found_error", "message": message}}, 404)


def create_app(settings: Settings, decider: Decider) -> ASGIApp:
    @asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[dict[str, Service]]:
        watch = asyncio.create_task(_watch(decider))
        try:
            yield {"service": Service(settings, decider, Metrics())}
        finally:
            watch.cancel()

    no_route = Endpoint(_no_route, public=True)
    router = Router(ROUTES, redirect_slashes=False, lifespan=lifespan)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # Starlette's own 404 and 405 are plain text, with no request id.
        known = scope["type"] != "http" or any(route.matches(scope)[0] is Match.FULL for route in ROUTES)
        await (router if known else no_route)(scope, receive, send)

    return app


async def _watch(decider: Decider) -> None:
    """Keep the model prepared between requests, and log each change in whether we can answer."""
    said = ""
    while True:
        try:
            card = await decider.describe()
            news = f"ready: {card.model}, context {card.limits.context_tokens}, fingerprint {card.fingerprint}"
            if card.read == "top-k":
                news += f"; this vLLM has no exact label read, so a question may have {card.limits.options} options"
        except OneletterError as error:
            news = f"not ready: {error.message}"
        if news != said:
            log.info("%s", said := news)
        await asyncio.sleep(_WATCH_S)

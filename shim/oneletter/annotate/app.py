"""The labelling page's server: its files, its routes and its address."""

import ipaddress
import secrets
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route

from oneletter.annotate.api import AnnotationApi, LabelAction
from oneletter.annotate.describe import Json
from oneletter.errors import OneletterError, UsageError, first_problem
from oneletter.server import playground
from oneletter.server.middleware import check_caller
from oneletter.server.routes import json_response

_PAGE_FOLDER = Path(__file__).parent / "page"
_PLAYGROUND_FILES = ("style.css", "dom.js", "icon.svg")
_MAX_BODY_BYTES = 1 << 20
# The report has its own content security policy, which cannot forbid a frame.
_REPORT_HEADERS = {"Content-Security-Policy": "frame-ancestors 'none'", "Cache-Control": "no-store"}


async def serve_page(api: AnnotationApi, host: str, port: int, announce: Callable[[str], None]) -> None:
    """Serve until interrupted. Where other machines can reach the page, its address holds a key made for this run."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = f"cannot listen on {host}:{port} ({error.strerror})"
        raise UsageError(cause, "choose another --port or --host") from None

    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        bound_host, bound_port = listener.getsockname()[:2]
        address = ipaddress.ip_address(bound_host)
        url = f"http://{_host_in_url(address)}:{bound_port}/"
        key = None
        if not address.is_loopback:
            key = secrets.token_urlsafe(12)
            url += f"#{key}"
        config = uvicorn.Config(
            page_app(api, key), ws="none", lifespan="off", log_level="warning", timeout_graceful_shutdown=2
        )
        announce(url)
        try:
            await uvicorn.Server(config).serve([listener])
        finally:
            api.close()


def page_app(api: AnnotationApi, key: str | None = None) -> Starlette:
    files = [*_PAGE_FOLDER.iterdir(), *(playground.FOLDER / name for name in _PLAYGROUND_FILES)]
    methods = (api.start, api.turn, api.label, api.undo, api.poll, api.leave, api.forecast, api.calibrate, api.stop)
    routes = [_file_route(file) for file in files] + [_action_route(method, key) for method in methods]
    return Starlette(routes=[*routes, _report_route(api)])


def _file_route(file: Path) -> Route:
    content = file.read_bytes()

    async def endpoint(_: Request) -> Response:
        return Response(content, headers=playground.HEADERS, media_type=playground.MEDIA_TYPES[file.suffix])

    return Route("/" + file.name.removesuffix("index.html"), endpoint)


def _report_route(api: AnnotationApi) -> Route:
    """A link cannot send the key, so the report's address holds a secret that only a caller with the key is told."""

    async def endpoint(request: Request) -> Response:
        report = api.report(request.path_params["secret"])
        if report is None or not report.is_file():
            return PlainTextResponse("This report is gone. Use the link on the labelling page.", 404)
        return FileResponse(report, headers=_REPORT_HEADERS)

    return Route("/report/{secret}", endpoint)


def _action_route(method: Callable[[LabelAction], Awaitable[Json]], key: str | None) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            check_caller(request.headers, key)
            action = await _read_action(request)
            return json_response(await method(action))
        except OneletterError as error:
            return json_response({"error": error.message}, error.status)

    # Reading is a POST too. Only then does a browser send the Origin header, which `check_caller` goes by.
    return Route(f"/{method.__name__}", endpoint, methods=["POST"])


async def _read_action(request: Request) -> LabelAction:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_BODY_BYTES:
            raise UsageError("the request is too large")
    try:
        return LabelAction.model_validate_json(body)
    except ValidationError as error:
        raise UsageError(first_problem(error)) from None


def _host_in_url(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> str:
    if address.is_unspecified:
        return socket.gethostname()
    if address.version == 6:
        return f"[{address}]"
    return str(address)

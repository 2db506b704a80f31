"""The labelling page's server, with the playground's guards."""

import ipaddress
import secrets
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from oneletter.errors import OneletterError, UsageError, first_problem
from oneletter.label.desk import Data, Desk, Move
from oneletter.server import playground
from oneletter.server.exchange import json_response
from oneletter.server.guard import check_caller

_FOLDER = Path(__file__).parent / "page"
_BORROWED = ("style.css", "dom.js", "icon.svg")
_MAX_BODY_BYTES = 1 << 20


def page_app(desk: Desk, key: str | None = None) -> Starlette:
    files = [*_FOLDER.iterdir(), *(playground.FOLDER / name for name in _BORROWED)]
    routes = [_file("/" if file.name == "index.html" else f"/{file.name}", file) for file in files]
    actions = (desk.start, desk.turn, desk.label, desk.undo, desk.outlook, desk.calibrate)
    return Starlette(routes=[*routes, *(_action(each, key) for each in actions)])


def _file(path: str, file: Path) -> Route:
    content = file.read_bytes()

    async def serve(_: Request) -> Response:
        return Response(content, headers=playground.HEADERS, media_type=playground.MEDIA_TYPES[file.suffix])

    return Route(path, serve)


def _action(act: Callable[[Move], Awaitable[Data]], key: str | None) -> Route:
    async def serve(request: Request) -> Response:
        try:
            check_caller(request.headers, key)
            return json_response(await act(await _move(request)))
        except OneletterError as error:
            return json_response({"error": error.message}, error.status)

    # Even to read: only with a POST does a browser name the page that asks, which is what the guard goes by.
    return Route(f"/{act.__name__}", serve, methods=["POST"])


async def _move(request: Request) -> Move:
    body = b""
    async for piece in request.stream():
        body += piece
        if len(body) > _MAX_BODY_BYTES:
            raise UsageError("the request is too large")
    try:
        return Move.model_validate_json(body)
    except ValidationError as error:
        raise UsageError(first_problem(error)) from None


async def serve_page(desk: Desk, host: str, port: int, announce: Callable[[str], None]) -> None:
    """Until it is interrupted. Where others can reach it, its address holds a key that is made for this run."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = f"cannot listen on {host}:{port} ({error.strerror})"
        raise UsageError(cause, "choose another --port or --host") from None
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        bound, port = listener.getsockname()[:2]
        address = ipaddress.ip_address(bound)
        key = None if address.is_loopback else secrets.token_urlsafe(12)
        name = socket.gethostname() if address.is_unspecified else f"[{bound}]" if ":" in bound else bound
        config = uvicorn.Config(
            page_app(desk, key), ws="none", lifespan="off", log_level="warning", timeout_graceful_shutdown=2
        )
        announce(f"http://{name}:{port}/" + (f"#{key}" if key else ""))
        await uvicorn.Server(config).serve([listener])

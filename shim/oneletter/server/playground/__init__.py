"""The playground: one page and its files, which ask this server's own routes and nothing else."""

from pathlib import Path

from starlette.responses import Response
from starlette.routing import Route

from oneletter.server.exchange import Call, Endpoint
from oneletter.server.playground.loading import load_questions

FOLDER = Path(__file__).parent
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
HEADERS = {
    # The browser itself then refuses outside requests, markup made from strings, and another site's frame around us.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def _route(path: str, file: Path) -> Route:
    content = file.read_bytes()

    async def serve(_: Call) -> Response:
        return Response(content, headers=HEADERS, media_type=MEDIA_TYPES[file.suffix])

    # Public, since it is the page that asks for the key.
    return Route(path, Endpoint(serve, public=True), methods=["GET"], include_in_schema=False)


_FILES = [file for file in sorted(FOLDER.iterdir()) if file.suffix in MEDIA_TYPES]
ROUTES = [
    *(_route("/" if file.name == "index.html" else f"/playground/{file.name}", file) for file in _FILES),
    Route(
        "/playground/questions", Endpoint(load_questions, takes_body=True), methods=["POST"], include_in_schema=False
    ),
]

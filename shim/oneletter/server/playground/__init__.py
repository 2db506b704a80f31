"""The playground: its static files, and the routes that only its page calls."""

from functools import partial
from pathlib import Path

from pydantic import Base64Bytes, BaseModel, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from oneletter.schemas.request import validate
from oneletter.server.body import with_json_body
from oneletter.server.middleware import ApiRoute
from oneletter.server.playground.forms import file_form, profile_form
from oneletter.server.routes import health, json_response, service_of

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

_MAX_UPLOAD_BYTES = 256 << 10
_YAML_COST = 100  # a byte of YAML is scheduled as this many bytes of JSON, since it is far slower to parse


class Upload(BaseModel):
    name: str = Field(max_length=255)
    data_base64: Base64Bytes = Field(max_length=_MAX_UPLOAD_BYTES)


@with_json_body
async def load_questions(http: HttpRequest, body: object) -> Response:
    upload = validate(Upload.model_validate, body)
    data = upload.data_base64
    form = await service_of(http).capacity.compute(_YAML_COST * len(data), partial(file_form, Path(upload.name), data))
    return json_response(form)


async def load_profile(http: HttpRequest) -> Response:
    status = await service_of(http).decider.describe(http.query_params.get("model"))
    return json_response(profile_form(status.questions or []) | {"profile": status.settings.get("profile")})


def _file_route(file: Path) -> ApiRoute:
    content = file.read_bytes()

    async def serve_file(_http: HttpRequest) -> Response:
        return Response(content, headers=HEADERS, media_type=MEDIA_TYPES[file.suffix])

    # The files are public, since it is the page that asks for the key.
    if file.name == "index.html":
        return ApiRoute("GET", "/", serve_file, public=True)
    return ApiRoute("GET", f"/playground/{file.name}", serve_file, public=True, include_in_schema=False)


ROUTES = [
    *(_file_route(file) for file in sorted(FOLDER.iterdir()) if file.suffix in MEDIA_TYPES),
    ApiRoute("POST", "/playground/questions", load_questions, include_in_schema=False),
    ApiRoute("GET", "/playground/profile", load_profile, include_in_schema=False),
    # An open page asks twice a second, which would drown the access log.
    ApiRoute("GET", "/playground/health", health, public=True, logged=False, include_in_schema=False),
]

"""TypeSafe's routes, and those that operate the server."""

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response
from starlette.routing import Route

from oneletter.errors import OneletterError
from oneletter.server.exchange import Call, Endpoint, json_response
from oneletter.server.listing import list_models
from oneletter.wire.request import parse_request


async def systemone(call: Call) -> Response:
    return json_response((await call.decide(parse_request(call.body))).to_json())


async def inspect(call: Call) -> Response:
    return json_response((await call.service.decider.inspect(parse_request(call.body))).to_json())


async def models(call: Call) -> Response:
    return json_response(list_models(await call.service.decider.describe()))


async def health(call: Call) -> Response:
    try:
        card = await call.service.decider.describe(call.http.query_params.get("model"))
    except OneletterError as error:
        return json_response({"ready": False, "detail": {"error_type": error.kind, "message": error.message}}, 503)
    return json_response(card.to_json())


async def metrics(call: Call) -> Response:
    return Response(call.service.metrics.render(), media_type=CONTENT_TYPE_LATEST)


ROUTES = [
    Route("/v1/systemone", Endpoint(systemone, takes_body=True, decides=True), methods=["POST"]),
    Route("/inspect", Endpoint(inspect, takes_body=True), methods=["POST"]),
    Route("/v1/models", Endpoint(models), methods=["GET"]),
    Route("/health", Endpoint(health, public=True), methods=["GET"]),
    Route("/metrics", Endpoint(metrics, public=True), methods=["GET"]),
]

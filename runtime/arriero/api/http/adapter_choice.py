"""Which adapter a request under /v1 asks for: by its `model`, or by the gateway's header."""

from starlette.responses import Response

from arriero.api.http.context import RequestContext
from arriero.net.adapter_headers import NO_ADAPTER, PHASE_HEADER, READY, REQUEST_HEADER


def adapter_of(context: RequestContext, requested: str | None) -> str | None:
    """None is MODEL. The gateway's header counts even on a server that has no adapters."""
    if named := context.headers.get(REQUEST_HEADER):
        return None if named == NO_ADAPTER else named
    return context.model.adapters.adapter_name(requested)


def check_model(context: RequestContext, requested: str | None) -> None:
    context.model.adapters.check(adapter_of(context, requested))


def reply_name(context: RequestContext, requested: str | None) -> str:
    return adapter_of(context, requested) or context.model.name


def with_phase(context: RequestContext, requested: str | None, response: Response) -> Response:
    """Tells the gateway that the adapter has answered. An older release would use the base."""
    if adapter_of(context, requested):
        response.headers[PHASE_HEADER] = READY
    return response

"""TGI's routes."""

from fastapi import APIRouter, Request, Response

from arriero import __version__
from arriero.api.http.bodies import Body
from arriero.api.http.context import RequestContext
from arriero.api.http.responses import json_response
from arriero.api.limits import MAX_SEQUENCES, MAX_STOP_STRINGS
from arriero.api.tgi.generate import generate
from arriero.api.tgi.schema import MAX_BEST_OF, GenerateBody

router = APIRouter(tags=["TGI"])

BODIES: dict[str, type[Body]] = {
    "/": GenerateBody,
    "/generate": GenerateBody,
    "/generate_stream": GenerateBody,
}


async def _admitted(request: Request) -> tuple[RequestContext, GenerateBody]:
    context = RequestContext.of(request)
    context.admit()
    return context, await context.parsed(GenerateBody)


@router.post("/generate")
async def generate_text(request: Request) -> Response:
    """Continues a text."""
    return await generate(*await _admitted(request), stream=False)


@router.post("/generate_stream")
async def generate_stream(request: Request) -> Response:
    """Continues a text, with one server-sent event for each token."""
    return await generate(*await _admitted(request), stream=True)


@router.post("/")
async def generate_compatibly(request: Request) -> Response:
    """Like /generate_stream if `stream` is true. Otherwise like /generate, in a list of one."""
    context, body = await _admitted(request)
    return await generate(context, body, body.stream, compatible=True)


@router.get("/info")
async def info(request: Request) -> Response:
    """The model, the limits and the defaults that are in force."""
    model = RequestContext.of(request).model
    limits, engine = model.limits, model.engine
    return json_response(
        {
            "model_id": model.name,
            "model_sha": model.revision,
            "model_pipeline_tag": "text-generation",
            "max_concurrent_requests": limits.max_concurrent_requests,
            "max_best_of": MAX_BEST_OF,
            "max_stop_sequences": MAX_STOP_STRINGS,
            "max_input_tokens": limits.max_input_tokens,
            "max_total_tokens": limits.max_total_tokens,
            "validation_workers": 1,
            "max_client_batch_size": MAX_SEQUENCES,
            "router": "arriero",
            "version": __version__,
            "sha": None,
            "docker_label": None,
            # TGI does not have the rest.
            "max_new_tokens": limits.max_new_tokens,
            "max_batch_size": engine.capacity.slots,
            "max_batch_total_tokens": engine.capacity.total_tokens,
            "backend": engine.description.backend,
            "model_device_type": engine.description.device,
            "model_dtype": engine.description.dtype,
            "sampling_defaults": model.defaults.sampling_defaults(),
        }
    )

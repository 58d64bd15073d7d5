"""The routes under /v1."""

import time

from fastapi import APIRouter, Request, Response

from arriero.api.http.adapter_choice import with_phase
from arriero.api.http.bodies import Body
from arriero.api.http.context import RequestContext
from arriero.api.http.responses import json_response
from arriero.api.openai.chat import chat
from arriero.api.openai.common import Json
from arriero.api.openai.completions import complete
from arriero.api.openai.responses.create import count_input_tokens, create
from arriero.api.openai.responses.history import no_such_response
from arriero.api.openai.responses.schema import ResponseBody
from arriero.api.openai.schema import ChatBody, CompletionBody
from arriero.api.served_model import ServedModel
from arriero.errors import RequestError

router = APIRouter(prefix="/v1", tags=["OpenAI"])

BODIES: dict[str, type[Body]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponseBody,
    "/v1/responses/input_tokens": ResponseBody,
}

_STARTED = int(time.time())


@router.post("/chat/completions")
async def chat_completions(request: Request) -> Response:
    """Answers a conversation, as one JSON object or as server-sent events."""
    context = RequestContext.of(request)
    context.admit()
    body = await context.parsed(ChatBody)
    return with_phase(context, body.model, await chat(context, body))


@router.post("/completions")
async def completions(request: Request) -> Response:
    """Continues a text, or scores it with `echo`, `logprobs` and `max_tokens: 0`."""
    context = RequestContext.of(request)
    context.admit()
    body = await context.parsed(CompletionBody)
    return with_phase(context, body.model, await complete(context, body))


@router.post("/responses")
async def responses(request: Request) -> Response:
    """Answers a text or a list of items, as one JSON object or as server-sent events."""
    context = RequestContext.of(request)
    context.admit()
    return await create(context)


@router.post("/responses/input_tokens")
async def input_tokens(request: Request) -> Response:
    """Counts the tokens of a response's prompt."""
    context = RequestContext.of(request)
    context.acquire()
    return await count_input_tokens(context)


@router.get("/responses/{response_id}")
async def retrieve_response(request: Request, response_id: str) -> Response:
    """A finished response, while this replica has it stored."""
    if request.query_params.get("stream", "false").lower() != "false":
        raise RequestError("stream is not supported for a stored response; leave it out.", "stream")
    stored = RequestContext.of(request).model.responses.get("response", response_id)
    if stored is None:
        raise no_such_response()
    return Response(stored, media_type="application/json")


@router.delete("/responses/{response_id}")
async def delete_response(request: Request, response_id: str) -> Response:
    """Removes a response and its items from this replica's store."""
    if not RequestContext.of(request).model.responses.delete(response_id):
        raise no_such_response()
    return json_response({"id": response_id, "object": "response", "deleted": True})


@router.get("/models")
async def models(request: Request) -> Response:
    """Lists the model, and its adapters that are loaded."""
    model = RequestContext.of(request).model
    cards = [_model_card(model, adapter) for adapter in (None, *model.adapters.names)]
    return json_response({"object": "list", "data": cards})


@router.get("/models/{name:path}", include_in_schema=False)
async def retrieve_model(request: Request, name: str) -> Response:
    model = RequestContext.of(request).model
    adapter = model.adapters.adapter_name(name)
    model.adapters.check(adapter)
    return json_response(_model_card(model, adapter))


def _model_card(model: ServedModel, adapter: str | None) -> Json:
    card: Json = {
        "id": adapter or model.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "arriero",
        "max_model_len": model.limits.max_total_tokens,
    }
    return card | {"parent": model.name} if adapter else card

"""The routes under /v1."""

import time

from fastapi import APIRouter, Request, Response

from arriero.api.http.bodies import Body
from arriero.api.http.exchange import Exchange
from arriero.api.http.responses import json_response
from arriero.api.openai.chat import chat
from arriero.api.openai.common import Json
from arriero.api.openai.completions import complete
from arriero.api.openai.schema import ChatBody, CompletionBody
from arriero.api.served_model import ServedModel

router = APIRouter(prefix="/v1", tags=["OpenAI"])

BODIES: dict[str, type[Body]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
}

_STARTED = int(time.time())


@router.post("/chat/completions")
async def chat_completions(request: Request) -> Response:
    """Answers a conversation, as one JSON object or as server-sent events."""
    exchange = Exchange.of(request)
    exchange.admit()
    return await chat(exchange, await exchange.parsed(ChatBody))


@router.post("/completions")
async def completions(request: Request) -> Response:
    """Continues a text, or scores it with `echo`, `logprobs` and `max_tokens: 0`."""
    exchange = Exchange.of(request)
    exchange.admit()
    return await complete(exchange, await exchange.parsed(CompletionBody))


@router.get("/models")
async def models(request: Request) -> Response:
    """Lists the one model that is served."""
    return json_response({"object": "list", "data": [_model(Exchange.of(request).service)]})


@router.get("/models/{name:path}", include_in_schema=False)
async def model(request: Request) -> Response:
    return json_response(_model(Exchange.of(request).service))


def _model(service: ServedModel) -> Json:
    return {
        "id": service.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "arriero",
        "max_model_len": service.limits.max_total_tokens,
    }

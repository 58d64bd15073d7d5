"""The routes under /v1/messages."""

from functools import partial

from fastapi import APIRouter, Request, Response

from arriero.api.anthropic.convert import to_chat_request
from arriero.api.anthropic.messages import create_message
from arriero.api.anthropic.schema import CountBody, MessagesBody
from arriero.api.chat import count_chat
from arriero.api.http.adapter_choice import check_model, with_phase
from arriero.api.http.bodies import Body
from arriero.api.http.context import RequestContext
from arriero.api.http.responses import json_response

router = APIRouter(prefix="/v1", tags=["Anthropic"])

BODIES: dict[str, type[Body]] = {
    "/v1/messages": MessagesBody,
    "/v1/messages/count_tokens": CountBody,
}


@router.post("/messages")
async def messages(request: Request) -> Response:
    """Answers a conversation, as one JSON object or as server-sent events."""
    context = RequestContext.of(request)
    context.admit()
    body = await context.parsed(MessagesBody)
    return with_phase(context, body.model, await create_message(context, body))


@router.post("/messages/count_tokens")
async def count_tokens(request: Request) -> Response:
    """Counts the tokens of a conversation's prompt, even one that is too long to answer."""
    context = RequestContext.of(request)
    context.acquire()
    body = await context.parsed(CountBody)
    check_model(context, body.model)
    count = await count_chat(context, partial(to_chat_request, body))
    return with_phase(context, body.model, json_response({"input_tokens": count}))

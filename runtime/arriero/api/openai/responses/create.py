"""POST /v1/responses, and the count of its prompt's tokens."""

import itertools
from collections import deque
from collections.abc import Iterable
from functools import partial

import pydantic_core
from starlette.responses import Response

from arriero.api.chat import count_chat, start_chat
from arriero.api.http.adapter_choice import reply_name, with_phase
from arriero.api.http.context import RequestContext
from arriero.api.http.responses import json_response, named_event
from arriero.api.http.resume import Ticket
from arriero.api.http.sequences import streamed_reply, usage_of, whole_reply
from arriero.api.openai.common import Json
from arriero.api.openai.responses.convert import to_chat_request
from arriero.api.openai.responses.history import read_request, save
from arriero.api.openai.responses.output import Event, Output
from arriero.api.openai.responses.schema import ResponseBody
from arriero.engine.request import Update


async def create(context: RequestContext) -> Response:
    model = context.model
    body, history = await read_request(context)
    to_request = partial(to_chat_request, body, history.items)
    top_logprobs = body.top_logprobs if body.logprobs else None
    ticket, [reply] = await start_chat(context, body, to_request, "resp_", top_logprobs)
    output = Output(model.tokenizer, body, reply)
    response = _begun(context, body, ticket)

    def finished() -> Json:
        used = usage_of(context)
        response["usage"] = {
            "input_tokens": used.prompt_tokens,
            "input_tokens_details": {"cached_tokens": used.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": used.output_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": used.prompt_tokens + used.output_tokens,
        }
        response.update(status=output.status, output=output.items)
        if output.status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return response

    def build(updates: list[Update]) -> Json:
        deque(output.write(updates[0]), maxlen=0)  # Only its items are wanted.
        return finished()

    if not body.stream:
        whole = await whole_reply(context, build)
        if body.store:
            save(model.responses, history, response, bytes(whole.body))
        return with_phase(context, body.model, whole)

    numbers = itertools.count()
    opening = [(kind, {"response": response}) for kind in ("created", "in_progress")]

    def encode(events: Iterable[Event]) -> bytes:
        return b"".join([_encoded(kind, next(numbers), fields) for kind, fields in events])

    def write(update: Update) -> bytes:
        data = encode(itertools.chain(opening, output.write(update)))
        opening.clear()
        return data

    def conclude() -> bytes:
        finished()
        if body.store:
            save(model.responses, history, response, pydantic_core.to_json(response))
        return encode([(output.status, {"response": response})])

    return with_phase(context, body.model, streamed_reply(context, body, ticket, write, conclude))


async def count_input_tokens(context: RequestContext) -> Response:
    """Takes all that `create` does, as some clients send the same body to both."""
    body, history = await read_request(context)
    count = await count_chat(context, partial(to_chat_request, body, history.items))
    reply = json_response({"object": "response.input_tokens", "input_tokens": count})
    return with_phase(context, body.model, reply)


def _encoded(kind: str, number: int, fields: Json) -> bytes:
    return named_event({"type": f"response.{kind}", "sequence_number": number} | fields)


def _begun(context: RequestContext, body: ResponseBody, ticket: Ticket) -> Json:
    """The response before any output, which repeats the request's settings."""
    sampling = context.model.sampling(temperature=body.temperature, top_p=body.top_p)
    choice = body.tool_choice
    return {
        "id": ticket.id,
        "object": "response",
        "created_at": ticket.created,
        "model": reply_name(context, body.model),
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "tools": body.tools,
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "text": {"format": _format(body)},
        "max_output_tokens": body.max_output_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_logprobs": body.top_logprobs,
        "truncation": "disabled",
        "background": False,
        "store": body.store,
        "metadata": body.metadata,
    }


def _format(body: ResponseBody) -> Json:
    format = body.text.format
    if format.type != "json_schema":
        return {"type": format.type}
    return format.model_dump(by_alias=True) | {"name": format.name or "response"}

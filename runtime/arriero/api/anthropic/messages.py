"""POST /v1/messages."""

from functools import partial

from starlette.responses import Response

from arriero.api.anthropic.content import ContentWriter, Json
from arriero.api.anthropic.convert import to_chat_request
from arriero.api.anthropic.schema import MessagesBody
from arriero.api.chat import Reply, start_chat
from arriero.api.http.adapter_choice import reply_name
from arriero.api.http.context import RequestContext
from arriero.api.http.responses import named_event
from arriero.api.http.sequences import Usage, streamed_reply, usage_of, whole_reply
from arriero.engine.request import Finish, Update


async def create_message(context: RequestContext, body: MessagesBody) -> Response:
    ticket, [reply] = await start_chat(context, body, partial(to_chat_request, body), "msg_")
    content, started = ContentWriter(reply, body.thinking), False
    opening: Json = {
        "id": ticket.id,
        "type": "message",
        "role": "assistant",
        "model": reply_name(context, body.model),
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        # The cached share is known only at the end, where message_delta replaces these counts.
        "usage": _usage(Usage(len(ticket.prompts[0]), 0, 0), 0),
    }

    def whole(updates: list[Update]) -> Json:
        content.write(updates[0])
        usage = _usage(usage_of(context), reply.reasoning_tokens)
        stop = _stop(context.finishes[0], reply)
        return opening | stop | {"content": content.blocks, "usage": usage}

    def write(update: Update) -> bytes:
        nonlocal started
        events: list[Json] = [] if started else [{"type": "message_start", "message": opening}]
        started = True
        return b"".join(map(named_event, events + content.write(update)))

    def conclude() -> bytes:
        usage = _usage(usage_of(context), reply.reasoning_tokens)
        last = {"type": "message_delta", "delta": _stop(context.finishes[0], reply), "usage": usage}
        return named_event(last) + named_event({"type": "message_stop"})

    if body.stream:
        return streamed_reply(context, body, ticket, write, conclude)
    return await whole_reply(context, whole)


def _stop(finish: Finish, reply: Reply) -> Json:
    if finish.reason == "length":
        reason = "max_tokens"
    elif finish.stop_string is not None:
        reason = "stop_sequence"
    else:
        reason = "tool_use" if reply.awaits_results else "end_turn"
    return {"stop_reason": reason, "stop_sequence": finish.stop_string}


def _usage(used: Usage, thinking_tokens: int) -> Json:
    """Unlike OpenAI's, the input tokens leave out the cached ones."""
    usage: Json = {
        "input_tokens": used.prompt_tokens - used.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": used.cached_tokens,
        "output_tokens": used.output_tokens,
    }
    if thinking_tokens:
        usage["output_tokens_details"] = {"thinking_tokens": thinking_tokens}
    return usage

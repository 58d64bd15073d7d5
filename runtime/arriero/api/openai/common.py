"""What the completion and chat routes share: the response around their choices."""

from collections.abc import Callable, Iterable
from typing import Any

from starlette.responses import Response

from arriero import __version__
from arriero.api.http.adapter_choice import reply_name
from arriero.api.http.context import RequestContext
from arriero.api.http.responses import event
from arriero.api.http.resume import Ticket
from arriero.api.http.sequences import streamed_reply, usage_of, whole_reply
from arriero.api.openai.schema import Options
from arriero.engine.request import Token, Update
from arriero.model.tokenizer.base import Tokenizer

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


async def respond(
    context: RequestContext,
    options: Options,
    ticket: Ticket,
    kind: str,
    choices_of: Callable[[Update], Iterable[Json]],
    usage_details: Callable[[], Json] = dict,
) -> Response:
    """`choices_of` gives an update's one choice, or any number of chunks when streaming."""
    envelope = {
        "id": ticket.id,
        "object": kind,
        "created": ticket.created,
        "model": reply_name(context, options.model),
        "system_fingerprint": f"arriero-{__version__}",
    }

    def final(choices: list[Json]) -> Json:
        used = usage_of(context, options.n)
        usage = _usage(used.prompt_tokens, used.output_tokens) | usage_details()
        usage["prompt_tokens_details"] = {"cached_tokens": used.cached_tokens}
        return envelope | {"choices": choices, "usage": usage}

    if not options.stream:
        return await whole_reply(
            context, lambda updates: final([c for update in updates for c in choices_of(update)])
        )

    with_usage = options.stream_options.include_usage
    head: Json = envelope | {"usage": None} if with_usage else envelope
    prompt_tokens, output_tokens = sum(map(len, ticket.prompts)), 0

    def write(update: Update) -> bytes:
        nonlocal output_tokens
        output_tokens += len(update.tokens)
        if with_usage and options.stream_options.continuous_usage_stats:
            head["usage"] = _usage(prompt_tokens, output_tokens)
        return b"".join([event(head | {"choices": [choice]}) for choice in choices_of(update)])

    def conclude() -> bytes:
        return event(final([])) if with_usage else b""

    return streamed_reply(context, options, ticket, write, conclude, b"data: [DONE]\n\n")


def _usage(prompt: int, output: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}


def finish_reason(update: Update) -> str | None:
    if update.finish is None:
        return None
    return "length" if update.finish.reason == "length" else "stop"


def logprob_entry(tokenizer: Tokenizer, token: Token) -> Json:
    """A token's entry in the logprobs of a chat completion or a response."""

    def entry(token: int, logprob: float | None) -> Json:
        piece = tokenizer.piece(token)
        return {"token": token_label(piece), "logprob": finite(logprob), "bytes": list(piece)}

    return entry(token.id, token.logprob) | {"top_logprobs": [entry(*top) for top in token.top]}


def token_label(piece: bytes) -> str:
    """Returns a token's text. Partial characters use OpenAI's escape, so tokens stay distinct."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LOWEST_LOGPROB)

"""What the completion and chat routes share: starting sequences, and building the response."""

import asyncio
import dataclasses
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

from starlette.responses import Response

from arriero import __version__
from arriero.api.http.context import RequestContext
from arriero.api.http.responses import EventStream, event, json_response
from arriero.api.limits import MAX_SEQUENCES
from arriero.api.openai import resume
from arriero.api.openai.resume import Ticket
from arriero.api.openai.schema import Options
from arriero.api.served_model import ServedModel
from arriero.engine.grammar import Grammar
from arriero.engine.request import Request, Update
from arriero.errors import RequestError, UnavailableError

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.
_SEED_STRIDE = (
    0x9E3779B97F4A7C15  # Large and odd, so that seed 1's second choice is not seed 2's first.
)
_INLINE_TOKENS = 1000  # A reply that covers more tokens is built off the event loop.


async def ticket_for(
    model: ServedModel,
    options: Options,
    id_prefix: str,
    count: int,
    encode: Callable[[], Awaitable[list[list[int]]]],
) -> Ticket:
    """Returns a resumed request's ticket, or a new one with the `count` prompts from `encode`."""
    if count * options.n > MAX_SEQUENCES:
        raise RequestError(f"Prompts times n must be at most {MAX_SEQUENCES}.", "n")
    if options.arriero_resume:
        options.arriero_resume.check(model, count, options.n)
        return options.arriero_resume.ticket
    prompts = await encode()
    return Ticket.model_construct(
        model=model.identity,
        id=f"{id_prefix}-{secrets.token_hex(12)}",
        created=int(time.time()),
        seed=secrets.randbits(64) if options.seed is None else options.seed % (1 << 64),
        prompts=prompts,
        limits=[model.limits.output_limit(prompt, options.token_limit) for prompt in prompts],
    )


async def start_sequences(
    context: RequestContext,
    options: Options,
    ticket: Ticket,
    grammar: Grammar | None,
    top_logprobs: int | None,
    prompt_logprobs: bool = False,
) -> None:
    """Choice `c` of prompt `p` gets the index `p * n + c`."""
    model, n, prompts = context.model, options.n, ticket.prompts
    constraints = await model.grammars.matchers(grammar, len(prompts) * n)
    sampling = model.sampling(
        temperature=options.temperature,
        top_k=options.top_k,
        top_p=options.top_p,
        min_p=options.min_p,
        typical_p=options.typical_p,
        repetition_penalty=options.repetition_penalty,
        frequency_penalty=options.frequency_penalty,
        presence_penalty=options.presence_penalty,
        logit_bias=options.logit_bias,
        logprobs="none" if top_logprobs is None else "raw",
        top_logprobs=top_logprobs,
    )
    resumed = options.arriero_resume.said if options.arriero_resume else {}
    requests = [
        Request(
            prompts[index // n],
            ticket.limits[index // n],
            dataclasses.replace(
                sampling, seed=(ticket.seed + index % n * _SEED_STRIDE) % (1 << 64)
            ),
            options.stop,
            options.ignore_eos,
            constraint,
            prompt_logprobs,
            output_kind="stream" if options.stream else "final_only",
            resumed_tokens=resumed.get(index),
            priority=options.priority,
            cache_salt=options.cache_salt or "",
        )
        for index, constraint in enumerate(constraints)
    ]
    if resumed:
        await context.start_resumed(requests)
    else:
        context.start(requests)


async def respond(
    context: RequestContext,
    options: Options,
    ticket: Ticket,
    kind: str,
    choices_of: Callable[[Update], Iterable[Json]],
) -> Response:
    """`choices_of` gives an update's one choice, or any number of chunks when streaming."""
    envelope = {
        "id": ticket.id,
        "object": kind,
        "created": ticket.created,
        "model": context.model.name,
        "system_fingerprint": f"arriero-{__version__}",
    }
    if not options.stream:
        results = await context.results()
        usage = _usage(context, options.n)

        def reply() -> Response:
            choices = [choice for update in results for choice in choices_of(update)]
            return json_response(envelope | {"choices": choices, "usage": usage})

        tokens = usage["prompt_tokens"] * options.n + usage["completion_tokens"]
        return reply() if tokens <= _INLINE_TOKENS else await asyncio.to_thread(reply)

    resumable = context.headers.get(resume.HEADER) == resume.VERSION

    async def events() -> AsyncIterator[bytes]:
        with_usage = options.stream_options.include_usage
        head = envelope | {"usage": None} if with_usage else envelope
        if resumable and not options.arriero_resume:
            yield ticket.comment()
        try:
            async for update in context.updates():
                choices = choices_of(update)
                if update.replayed or len(update.prompt_logprobs or ()) > _INLINE_TOKENS:
                    choices = await asyncio.to_thread(list, choices)
                if update.replayed:  # The client has this output. Only the writer needed it.
                    continue
                data = b"".join([event(head | {"choices": [choice]}) for choice in choices])
                if resumable:
                    data += resume.progress(update)
                if data:
                    yield data
        except UnavailableError:
            if resumable:
                yield resume.HANDOVER
            raise
        if with_usage:
            yield event(envelope | {"choices": [], "usage": _usage(context, options.n)})

    headers = {resume.HEADER: resume.VERSION} if resumable else None
    return EventStream(context, events(), b"data: [DONE]\n\n", headers)


def _usage(context: RequestContext, n: int) -> Json:
    firsts = range(0, len(context.requests), n)  # A prompt counts once, however many choices.
    prompt = sum(len(context.requests[index].prompt) for index in firsts)
    cached = sum(context.finishes[index].cached_tokens for index in firsts)
    output = sum(finish.generated_tokens for finish in context.finishes.values())
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def finish_reason(update: Update) -> str | None:
    if update.finish is None:
        return None
    return "length" if update.finish.reason == "length" else "stop"


def token_label(piece: bytes) -> str:
    """Returns a token's text. Partial characters use OpenAI's escape, so tokens stay distinct."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LOWEST_LOGPROB)

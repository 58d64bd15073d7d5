"""Starts a request's sequences, and sends their output whole or as a resumable stream."""

import asyncio
import contextlib
import dataclasses
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Set
from dataclasses import dataclass

from starlette.responses import Response

from arriero.api.http import resume
from arriero.api.http.adapter_choice import adapter_of, check_model
from arriero.api.http.context import RequestContext
from arriero.api.http.options import GenerationOptions
from arriero.api.http.responses import EventStream, json_response
from arriero.api.http.resume import Ticket
from arriero.api.limits import MAX_SEQUENCES
from arriero.engine.grammar import Grammar
from arriero.engine.request import Request, Update
from arriero.engine.thinking_budget import ThinkingBudget
from arriero.errors import RequestError, UnavailableError

# Large and odd, so that seed 1's second choice is not seed 2's first.
_SEED_STRIDE = 0x9E3779B97F4A7C15
_INLINE_TOKENS = 1000  # A reply that covers more tokens is built off the event loop.


async def ticket_for(
    context: RequestContext,
    options: GenerationOptions,
    id_prefix: str,
    count: int,
    encode: Callable[[], Awaitable[list[list[int]]]],
) -> Ticket:
    """Returns a resumed request's ticket, or a new one with the `count` prompts from `encode`."""
    model = context.model
    check_model(context, options.model)
    if count * options.choices > MAX_SEQUENCES:
        raise RequestError(f"Prompts times n must be at most {MAX_SEQUENCES}.", "n")
    if options.arriero_resume:
        options.arriero_resume.check(model, count, options.choices)
        return options.arriero_resume.ticket
    prompts = await encode()
    seed = None if options.seed == -1 else options.seed
    return Ticket.model_construct(
        model=model.identity,
        id=id_prefix + secrets.token_hex(12),
        created=int(time.time()),
        seed=secrets.randbits(64) if seed is None else seed % (1 << 64),
        prompts=prompts,
        limits=[model.limits.output_limit(prompt, options.token_limit) for prompt in prompts],
    )


async def start_sequences(
    context: RequestContext,
    options: GenerationOptions,
    ticket: Ticket,
    grammar: Grammar | None,
    top_logprobs: int | None,
    prompt_logprobs: bool = False,
    visible_tokens: Set[int] = frozenset(),
    thinking_budget: ThinkingBudget | None = None,
    mid_turn: bool = False,
) -> None:
    """Choice `c` of prompt `p` gets the index `p * n + c`."""
    model, n, prompts = context.model, options.choices, ticket.prompts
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
    # In llama-server the window holds for all three. The model's own defaults may have a penalty.
    penalties = sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty
    if penalties != (1, 0, 0) and 0 <= options.repeat_last_n < model.limits.max_total_tokens:
        raise RequestError(
            "repeat_last_n is not supported with a penalty, the request's or the model's own; "
            "leave it out, or set repetition_penalty to 1 and the other penalties to 0.",
            "repeat_last_n",
        )
    if not options.skip_special_tokens:
        visible_tokens = model.tokenizer.special_ids
    resumed = options.arriero_resume.said if options.arriero_resume else {}
    context.adapter = adapter_of(context, options.model)
    lease = await model.adapters.lease(context.adapter)
    requests = [
        Request(
            prompts[index // n],
            ticket.limits[index // n],
            dataclasses.replace(
                sampling, seed=(ticket.seed + index % n * _SEED_STRIDE) % (1 << 64)
            ),
            options.stop_strings,
            options.ignore_eos,
            constraint,
            prompt_logprobs,
            output_kind="stream" if options.stream else "final_only",
            resumed_tokens=resumed.get(index),
            priority=options.priority,
            cache_salt=options.cache_salt or "",
            min_tokens=options.min_tokens,
            stop_token_ids=frozenset(options.stop_token_ids),
            visible_tokens=visible_tokens,
            thinking_budget=thinking_budget,
            adapter=lease.id,
            mid_turn=mid_turn,
        )
        for index, constraint in enumerate(constraints)
    ]
    with contextlib.closing(lease):
        if options.arriero_resume:
            options.arriero_resume.check_adapter(lease.identity)
        ticket.adapter = lease.identity
        if resumed:
            await context.start_resumed(requests)
        else:
            context.start(requests)


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    """Those of the prompt that came from the prefix cache."""
    output_tokens: int


def usage_of(context: RequestContext, choices: int = 1) -> Usage:
    """The usage once all sequences have finished. A prompt counts once, however many choices."""
    firsts = range(0, len(context.requests), choices)
    return Usage(
        sum(len(context.requests[index].prompt) for index in firsts),
        sum(context.finishes[index].cached_tokens for index in firsts),
        sum(finish.generated_tokens for finish in context.finishes.values()),
    )


async def whole_reply(context: RequestContext, build: Callable[[list[Update]], object]) -> Response:
    """Waits for each sequence's one update, and answers with the JSON that `build` makes."""
    results = await context.results()

    def reply() -> Response:
        return json_response(build(results))

    tokens = sum(len(r.prompt) for r in context.requests) + sum(len(u.tokens) for u in results)
    return reply() if tokens <= _INLINE_TOKENS else await asyncio.to_thread(reply)


def streamed_reply(
    context: RequestContext,
    options: GenerationOptions,
    ticket: Ticket,
    write: Callable[[Update], bytes],
    conclude: Callable[[], bytes] = bytes,
    ending: bytes = b"",
) -> Response:
    """A stream that the gateway can resume on another replica.

    `write` gives an update's events, with any that open the stream. It also gets the replayed
    update of a resumed stream, whose events are dropped. `conclude` gives the events that follow
    the last update, unless there is an error. `ending` follows either.
    """
    resumable = context.headers.get(resume.HEADER) == resume.VERSION

    async def events() -> AsyncIterator[bytes]:
        if resumable and not options.arriero_resume:
            yield ticket.comment()
        try:
            async for update in context.updates():
                slow = update.replayed or len(update.prompt_logprobs or ()) > _INLINE_TOKENS
                data = await asyncio.to_thread(write, update) if slow else write(update)
                if update.replayed:  # The client has this output. Only the writer needed it.
                    continue
                if resumable:
                    data += resume.progress(update)
                if data:
                    yield data
        except UnavailableError:
            if resumable:
                yield resume.HANDOVER
            raise
        if data := conclude():
            yield data

    headers = {resume.HEADER: resume.VERSION} if resumable else None
    return EventStream(context, events(), ending, headers)

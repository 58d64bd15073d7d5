"""What the completion and chat routes do alike: start sequences, and wrap their choices."""

import asyncio
import dataclasses
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from starlette.responses import Response

from arriero import __version__
from arriero.api.http.exchange import MAX_SEQUENCES, Exchange
from arriero.api.http.responses import EventStream, json_response
from arriero.api.openai.schema import Options
from arriero.engine.grammar import Grammar
from arriero.engine.request import Request, Update
from arriero.errors import RequestError

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.
_INLINE_TOKENS = 1000  # A reply about more than this is built off the event loop.


async def start_sequences(
    exchange: Exchange,
    options: Options,
    prompts: list[list[int]],
    grammar: Grammar | None,
    top_logprobs: int | None,
    score_prompt: bool = False,
) -> None:
    """Choice `c` of prompt `p` gets the index `p * n + c`."""
    service, n = exchange.service, options.n
    if len(prompts) * n > MAX_SEQUENCES:
        raise RequestError(f"Prompts times n must be at most {MAX_SEQUENCES}.", "n")
    limits = [service.output_limit(prompt, options.token_limit) for prompt in prompts]
    constraints = await service.constraints(grammar, len(prompts) * n)
    sampling = service.sampling(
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

    def seed(choice: int) -> int:
        if options.seed is None:
            return secrets.randbits(64)
        # A large odd stride, so that seed 1's second choice is not seed 2's first.
        return (options.seed + choice * 0x9E3779B97F4A7C15) % (1 << 64)

    exchange.start(
        [
            Request(
                prompts[index // n],
                limits[index // n],
                dataclasses.replace(sampling, seed=seed(index % n)),
                options.stop,
                options.ignore_eos,
                constraint,
                score_prompt,
                pace="stream" if options.stream else "whole",
            )
            for index, constraint in enumerate(constraints)
        ]
    )


async def respond(
    exchange: Exchange,
    options: Options,
    id_prefix: str,
    kind: str,
    choices_of: Callable[[Update], Iterable[Json]],
) -> Response:
    """`choices_of` gives an update's one choice, or any number of chunks when streaming."""
    envelope = {
        "id": f"{id_prefix}-{secrets.token_hex(12)}",
        "object": kind,
        "created": int(time.time()),
        "model": exchange.service.name,
        "system_fingerprint": f"arriero-{__version__}",
    }
    if not options.stream:
        results = await exchange.results()
        usage = _usage(exchange, options.n)

        def reply() -> Response:
            choices = [choice for update in results for choice in choices_of(update)]
            return json_response(envelope | {"choices": choices, "usage": usage})

        tokens = usage["prompt_tokens"] * options.n + usage["completion_tokens"]
        return reply() if tokens <= _INLINE_TOKENS else await asyncio.to_thread(reply)

    async def events() -> AsyncIterator[Json]:
        with_usage = options.stream_options.include_usage
        head = envelope | {"usage": None} if with_usage else envelope
        async for update in exchange.updates():
            choices = choices_of(update)
            if len(update.prompt_scores or ()) > _INLINE_TOKENS:
                choices = await asyncio.to_thread(list, choices)
            for choice in choices:
                yield head | {"choices": [choice]}
        if with_usage:
            yield envelope | {"choices": [], "usage": _usage(exchange, options.n)}

    return EventStream(exchange, events(), ending=b"data: [DONE]\n\n")


def _usage(exchange: Exchange, n: int) -> Json:
    firsts = range(0, len(exchange.requests), n)  # A prompt counts once, however many choices.
    prompt = sum(len(exchange.requests[index].prompt) for index in firsts)
    cached = sum(exchange.finishes[index].cached_tokens for index in firsts)
    output = sum(finish.generated_tokens for finish in exchange.finishes.values())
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
    """Part of a character is written as OpenAI writes it, so that tokens stay distinct."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LOWEST_LOGPROB)

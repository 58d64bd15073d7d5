"""Runs TGI's generate requests, streamed or not."""

import contextlib
import dataclasses
import secrets
import statistics
import time
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import Response

from arriero.api import tgi_rules
from arriero.api.adapters import TGI_NAME
from arriero.api.http.context import RequestContext
from arriero.api.http.responses import EventStream, event, json_response
from arriero.api.served_model import ServedModel
from arriero.api.tgi.schema import GenerateBody, Parameters
from arriero.backends.contract import Sampling
from arriero.engine.request import Finish, Request, Token, Update
from arriero.errors import RequestError

_IMAGE_STARTS = ("![](data:", "![](http://", "![](https://")  # TGI takes images as Markdown.

Json = dict[str, Any]


def _sampling(model: ServedModel, p: Parameters, with_logprobs: bool) -> Sampling:
    temperature = 1 if p.temperature is None else p.temperature
    do_sample = tgi_rules.is_sampling(
        p.do_sample, temperature, p.top_k or 0, p.top_p or 1, p.typical_p or 1
    )
    # The model's defaults apply only to sampled requests, so that greedy ones match TGI.
    return model.sampling(
        temperature=p.temperature if do_sample else 0,
        top_k=p.top_k,
        top_p=p.top_p,
        typical_p=p.typical_p,
        repetition_penalty=p.repetition_penalty or (None if do_sample else 1),
        relative_frequency_penalty=p.frequency_penalty,
        watermark=model.watermark if p.watermark else None,
        logprobs="processed" if with_logprobs else "none",
        top_logprobs=p.top_n_tokens,
    )


def _check(p: Parameters, sampling: Sampling, stream: bool, max_input_tokens: int) -> None:
    for broken, rule in (
        (stream and p.decoder_input_details, "`decoder_input_details` cannot be streamed"),
        (stream and p.best_of > 1, "`best_of` above 1 cannot be streamed"),
        (p.best_of > 1 and not sampling.temperature, "`best_of` above 1 needs sampling"),
        (p.best_of > 1 and p.seed is not None, "`best_of` above 1 cannot have a `seed`"),
        ((p.truncate or 0) > max_input_tokens, f"`truncate` must be at most {max_input_tokens}"),
    ):
        if broken:
            raise RequestError(f"{rule}.")


def _adapter(model: ServedModel, adapter_id: str | None) -> str | None:
    """Unlike a model's name, an `adapter_id` is never taken to mean whatever is served."""
    if not adapter_id or adapter_id in (TGI_NAME, model.name):
        return None
    if not model.adapters.checks_names:
        raise RequestError("`adapter_id` is given, and this server has no adapters; leave it out.")
    model.adapters.check(adapter_id)
    return adapter_id


async def generate(
    context: RequestContext, body: GenerateBody, stream: bool, compatible: bool = False
) -> Response:
    """`compatible` is POST /, which repeats the prompt by default and wraps its reply in a list."""
    model, p = context.model, body.parameters
    named = model.adapters.adapter_name(body.model) if isinstance(body.model, str) else None
    adapter = _adapter(model, p.adapter_id or named)
    details = p.details or p.decoder_input_details
    sampling = _sampling(model, p, with_logprobs=stream or details or p.best_of > 1)
    _check(p, sampling, stream, model.limits.max_input_tokens)
    if any(start in body.inputs for start in _IMAGE_STARTS):
        model.refuse_image()
    prompt = await model.encoder.encode_prompt(body.inputs, keep_last=p.truncate or 0)
    limit = model.limits.output_limit(prompt, p.max_new_tokens)
    grammar = None
    if not p.grammar.is_plain:
        grammar = await model.grammars.build(lambda: p.grammar.grammar("grammar"))
    constraints = await model.grammars.matchers(grammar, p.best_of)
    context.adapter = adapter
    with contextlib.closing(await model.adapters.lease(adapter)) as lease:
        requests = [
            Request(
                prompt,
                limit,
                dataclasses.replace(
                    sampling, seed=secrets.randbits(64) if p.seed is None else p.seed
                ),
                p.stop,
                constraint=constraint,
                prompt_logprobs=p.decoder_input_details,
                output_kind="stream" if stream else "final_only",
                cache_salt=p.cache_salt or "",
                adapter=lease.id,
            )
            for constraint in constraints
        ]
        context.start(requests)
    full_text = compatible if p.return_full_text is None else p.return_full_text
    writer = _Writer(context, p, body.inputs if full_text else "")
    description = model.engine.description
    headers = {
        "x-compute-type": f"{description.device}+{description.backend}",
        "x-compute-characters": str(len(body.inputs)),
    }
    if stream:
        return EventStream(context, (event(e) async for e in writer.events()), headers=headers)

    results = await context.results()
    results.sort(key=lambda r: -statistics.fmean(token.logprob or 0 for token in r.tokens))
    reply: Json = {"generated_text": writer.text(results[0].tokens)}
    if details:
        reply["details"] = writer.details(results[0])
        if others := results[1:]:
            reply["details"]["best_of_sequences"] = [
                {"generated_text": writer.text(other.tokens)} | writer.details(other)
                for other in others
            ]
    headers |= _timing(context, context.finishes[results[0].index])
    return json_response([reply] if compatible else reply, headers)


class _Writer:
    def __init__(self, context: RequestContext, parameters: Parameters, prefix: str) -> None:
        self._context = context
        self._tokenizer = context.model.tokenizer
        self._parameters = parameters
        self._prefix = prefix

    def text(self, tokens: list[Token]) -> str:
        """Returns the generated text. As in TGI, it includes any stop string."""
        return self._prefix + "".join(token.text for token in tokens if not token.special)

    def details(self, update: Update) -> Json:
        prefill = []
        if update.prompt_logprobs is not None:
            prompt = self._context.requests[update.index].prompt
            logprobs = [None, *(choice.logprob for choice in update.prompt_logprobs)]
            prefill = [
                {"id": token, "text": self._tokenizer.decode([token]), "logprob": logprob}
                for token, logprob in zip(prompt, logprobs, strict=True)
            ]
        details = self._summary(update.index)
        details |= {"prefill": prefill, "tokens": list(map(_token, update.tokens))}
        if self._parameters.top_n_tokens:
            details["top_tokens"] = list(map(self._top, update.tokens))
        return details

    async def events(self) -> AsyncIterator[Json]:
        tokens = []
        async for update in self._context.updates():
            for token in update.tokens:
                tokens.append(token)
                event: Json = {"index": len(tokens), "token": _token(token)}
                if token.top:
                    event["top_tokens"] = self._top(token)
                event |= {"generated_text": None, "details": None}
                if update.finish and token is update.tokens[-1]:
                    event["generated_text"] = self.text(tokens)
                    if self._parameters.details:
                        length = len(self._context.requests[0].prompt)
                        event["details"] = self._summary(0) | {"input_length": length}
                yield event

    def _summary(self, index: int) -> Json:
        finish, sampling = self._context.finishes[index], self._context.requests[index].sampling
        return {
            "finish_reason": tgi_rules.finish_reason(finish, self._parameters.max_new_tokens),
            "generated_tokens": finish.generated_tokens,
            "seed": sampling.seed if sampling.temperature else None,
        }

    def _top(self, token: Token) -> list[Json]:
        decode, special = self._tokenizer.decode, self._tokenizer.special_ids
        return [
            {"id": other, "text": decode([other]), "logprob": logprob, "special": other in special}
            for other, logprob in token.top
        ]


def _token(token: Token) -> Json:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}


def _timing(context: RequestContext, finish: Finish) -> dict[str, str]:
    total = time.monotonic() - context.arrived
    seconds = {
        "x-total-time": total,
        "x-validation-time": context.validation_seconds,
        "x-queue-time": finish.queue_seconds,
        "x-inference-time": finish.inference_seconds,
        "x-time-per-token": finish.inference_seconds / finish.generated_tokens,
    }
    return {name: str(int(1000 * value)) for name, value in seconds.items()} | {
        "x-compute-time": f"{total:.6f}",
        "x-prompt-tokens": str(len(context.requests[0].prompt)),
        "x-generated-tokens": str(finish.generated_tokens),
    }

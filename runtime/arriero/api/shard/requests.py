"""Converts a router's Request to the engine's."""

import logging
import math
from functools import cache

from arriero.api import tgi_rules
from arriero.api.limits import MAX_STOP_LENGTH, MAX_STOP_STRINGS
from arriero.api.served_model import ServedModel
from arriero.api.shard.proto import generate_v3_pb2 as pb
from arriero.backends.contract import MAX_TOP_LOGPROBS, Sampling
from arriero.engine.grammar import Grammar
from arriero.engine.request import Request
from arriero.errors import RequestError

log = logging.getLogger(__name__)


@cache
def _log_ignored(what: str) -> None:
    log.info("The router sends %s, which this shard has no use for", what)


def prompt_text(request: pb.Request) -> str:
    if not request.input_chunks.chunks:
        return request.inputs
    return "".join(chunk.text for chunk in request.input_chunks.chunks)


async def to_engine_request(
    model: ServedModel, request: pb.Request, add_bos: bool, max_new_tokens: int, adapter: int
) -> Request:
    if any(chunk.HasField("image") for chunk in request.input_chunks.chunks):
        model.refuse_image()
        _log_ignored("images")
    if request.adapter_id and not model.adapters.checks_names:
        _log_ignored("adapter_id")  # A router puts any client's `model` there.
    if request.blocks or request.slots:
        _log_ignored("KV blocks and slots")
    stopping = request.stopping_parameters
    stops = list(stopping.stop_sequences)
    if not stopping.max_new_tokens:
        raise RequestError("stopping_parameters.max_new_tokens must be at least 1.")
    if len(stops) > MAX_STOP_STRINGS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
        raise RequestError(
            f"stop_sequences takes {MAX_STOP_STRINGS} strings of {MAX_STOP_LENGTH} characters."
        )
    sampling = _sampling(model, request.parameters, request.top_n_tokens)
    prompt = await model.encoder.encode_prompt(
        prompt_text(request), add_bos, keep_last=request.truncate
    )
    limit = model.limits.output_limit(prompt, max_new_tokens)
    p = request.parameters
    grammar = await model.grammars.build(lambda: _grammar(p)) if p.grammar else None
    [constraint] = await model.grammars.matchers(grammar, 1)
    return Request(
        prompt,
        limit,
        sampling,
        stops,
        stopping.ignore_eos_token,
        constraint,
        prompt_logprobs=request.prefill_logprobs,
        output_kind="lockstep",
        adapter=adapter,
    )


def _sampling(model: ServedModel, p: pb.NextTokenChooserParameters, top_n_tokens: int) -> Sampling:
    for name in ("temperature", "top_p", "typical_p", "repetition_penalty", "frequency_penalty"):
        value = getattr(p, name)
        if not math.isfinite(value) or (value < 0 and name != "frequency_penalty"):
            raise RequestError(f"parameters.{name} cannot be {value}.")
    if top_n_tokens > MAX_TOP_LOGPROBS:
        raise RequestError(f"top_n_tokens must be at most {MAX_TOP_LOGPROBS}.")
    # A field that a client leaves out reads as 0, which routers never send: take it as neutral.
    temperature, top_p, typical_p = p.temperature or 1, p.top_p or 1, p.typical_p or 1
    do_sample = tgi_rules.is_sampling(p.do_sample, temperature, p.top_k, top_p, typical_p)
    return Sampling(
        watermark=model.watermark if p.watermark else None,
        repetition_penalty=p.repetition_penalty or 1,
        relative_frequency_penalty=p.frequency_penalty,
        temperature=temperature if do_sample else 0,
        top_k=p.top_k,
        top_p=top_p,
        typical_p=typical_p,
        seed=p.seed,
        logprobs="processed",
        top_logprobs=top_n_tokens,
    )


def _grammar(p: pb.NextTokenChooserParameters) -> Grammar:
    if p.grammar_type == pb.GRAMMAR_TYPE_JSON:
        return Grammar.from_schema(p.grammar, "grammar")
    if p.grammar_type == pb.GRAMMAR_TYPE_REGEX:
        return Grammar.from_regex(p.grammar, "grammar")
    raise RequestError("parameters.grammar needs a grammar_type of JSON or REGEX.")

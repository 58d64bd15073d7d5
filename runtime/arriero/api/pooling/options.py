"""Reads a request's prompt and truncation, in each API's terms."""

from arriero.api.http.bodies import note_ignored
from arriero.api.pooling.errors import PoolingRequestError
from arriero.api.pooling.inputs import InputOptions, Keep
from arriero.api.pooling.model import PoolingModel
from arriero.api.pooling.schema import TeiTruncation, VllmTruncation
from arriero.model.pooling.config import PoolingConfig

# The prompts that sentence-transformers' encode_query and encode_document look for.
_QUERY, _DOCUMENT = ("query",), ("document", "passage", "corpus")
_PROMPTS_BY_INPUT_TYPE = {
    **dict.fromkeys(("query", "search_query"), _QUERY),
    **dict.fromkeys(("document", "search_document", "passage"), _DOCUMENT),
}


def vllm_options(
    model: PoolingModel, body: VllmTruncation, field: str, input_type: str | None = None
) -> InputOptions:
    limit, asked = model.limits.max_input_tokens, body.truncate_prompt_tokens
    if asked is not None and asked != -1:
        least = model.special_tokens + 1
        if not least <= asked <= limit:
            raise PoolingRequestError(
                f"truncate_prompt_tokens must be from {least} to {limit}, or -1 for {limit}.",
                "truncate_prompt_tokens",
            )
    return InputOptions(
        field,
        "set truncate_prompt_tokens to -1",
        prompt_named(model.config, body.prompt_name, input_type),
        limit if asked == -1 else asked,
        _kept_side(body.truncation_side),
        names_prompt=bool(body.prompt_name or input_type),
    )


def tei_options(model: PoolingModel, body: TeiTruncation, field: str) -> InputOptions:
    return InputOptions(
        field,
        "set truncate to true",
        prompt_named(model.config, body.prompt_name),
        model.limits.max_input_tokens if body.truncate else None,
        _kept_side(body.truncation_direction),
        names_prompt=bool(body.prompt_name),
    )


def _kept_side(cut_side: str) -> Keep:
    return "end" if cut_side.lower() == "left" else "start"


def prompt_named(config: PoolingConfig, name: str | None, input_type: str | None = None) -> str:
    prompts, param = config.prompts, "prompt_name"
    if input_type is not None:
        if name is not None:
            message = "prompt_name and input_type both pick a prompt; give only one."
            raise PoolingRequestError(message, "input_type")
        name, param = input_type, "input_type"
        if not prompts.get(name) and name in _PROMPTS_BY_INPUT_TYPE:
            known = [each for each in _PROMPTS_BY_INPUT_TYPE[name] if each in prompts]
            # sentence-transformers gives every model a "query" and a "document", maybe empty.
            name = next(filter(prompts.get, known), known[0] if known else None)
            if not (name and prompts[name]):
                note_ignored("an input_type for which the model has no prompt")
    if name is None:
        return prompts.get(config.default_prompt or "", "")
    if name not in prompts:
        remedy = f"use one of {', '.join(prompts)}" if prompts else "leave it out, as it has none"
        raise PoolingRequestError(f"{param} names no prompt of this model; {remedy}.", param)
    return prompts[name]

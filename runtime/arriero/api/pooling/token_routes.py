"""/tokenize and /detokenize, in the forms of Text Embeddings Inference, vLLM and llama-server."""

from functools import partial
from typing import Annotated, Any, ClassVar, Self

import pydantic
from fastapi import APIRouter, Request, Response
from pydantic import Field

from arriero.api.http.bodies import Body, as_list
from arriero.api.http.responses import json_response
from arriero.api.pooling.context import PoolingContext
from arriero.api.pooling.errors import InputTooLongError
from arriero.api.pooling.inputs import check_count
from arriero.api.pooling.model import PoolingModel
from arriero.api.pooling.options import prompt_named
from arriero.api.pooling.schema import Texts
from arriero.api.tokenize import DetokenizeBody, check_ids, tokenized_limit

router = APIRouter(tags=["Tokens"])

_TOKEN_OBJECT_BYTES = 512  # In TEI's form: a dict, its strings, and its JSON.


class TokenizeBody(Body):
    """One of inputs (Text Embeddings Inference), prompt (vLLM) and content (llama-server)."""

    ignored_defaults: ClassVar = {"parse_special": True}

    model: str | None = Field(None, description="Any name selects the one served model")
    inputs: Annotated[Texts, pydantic.BeforeValidator(as_list)] | None = None
    prompt: str | None = None
    content: str | None = None
    add_special_tokens: bool | None = Field(
        None,
        validation_alias=pydantic.AliasChoices("add_special_tokens", "add_special"),
        description="By default true, except with content",
    )
    prompt_name: str | None = Field(None, description="By default, the model's default prompt")
    return_token_strs: bool = Field(False, description="With prompt")
    with_pieces: bool = Field(False, description="With content")

    @pydantic.model_validator(mode="after")
    def _check_form(self) -> Self:
        if [self.inputs, self.prompt, self.content].count(None) != 2:
            raise ValueError("Give one of inputs, prompt and content")
        return self


BODIES: dict[str, type[Body]] = {"/tokenize": TokenizeBody, "/detokenize": DetokenizeBody}


@router.post("/tokenize")
async def tokenize(request: Request) -> Response:
    """The tokens that the model would be given for a text, with no truncation."""
    context = PoolingContext.of(request)
    context.acquire()
    model, body = context.model, await context.parsed(TokenizeBody)
    texts = [body.prompt or body.content or ""] if body.inputs is None else body.inputs
    check_count(texts, "inputs")
    prompt, limit = prompt_named(model.config, body.prompt_name), tokenized_limit(model)
    replies, room = [], limit
    for index, text in enumerate(texts):
        part = prompt + await model.encoder.clip(text, limit, "start", f"input {index}")
        count, reply = await model.encoder.executor.run(len(part), partial(_of, model, body, part))
        if (room := room - count) < 0:
            raise InputTooLongError(f"The texts have over {limit} tokens; send less at a time.")
        context.memory.reserve(count * _TOKEN_OBJECT_BYTES)
        replies.append(reply)
    return json_response(replies[0] if body.inputs is None else replies)


def _of(model: PoolingModel, body: TokenizeBody, text: str) -> tuple[int, Any]:
    """The count of a text's tokens, and its part of the reply."""
    tokenizer, frame = model.tokenizer, model.encoder.frame
    whole = tokenizer.encode([text])[0].tokens
    own = range(len(frame.before), len(whole) - len(frame.after))
    is_framed = body.content is None if body.add_special_tokens is None else body.add_special_tokens
    tokens, spelling = whole if is_framed else frame.inside(whole), tokenizer.spelling
    if body.prompt is not None:
        return len(tokens), {
            "count": len(tokens),
            "max_model_len": model.limits.max_input_tokens,
            "tokens": tokens,
            "token_strs": list(map(spelling, tokens)) if body.return_token_strs else None,
        }
    if body.content is not None:
        pieces = ({"id": token, "piece": spelling(token)} for token in tokens)
        return len(tokens), {"tokens": list(pieces) if body.with_pieces else tokens}
    data, spans, described = text.encode(), tokenizer.offsets(text), []
    for at in range(len(whole)) if is_framed else own:
        start, stop = spans[at] if at in own else (None, None)
        piece = data[start:stop].decode(errors="replace") if at in own else spelling(whole[at])
        described.append(
            {"id": whole[at], "text": piece, "special": at not in own, "start": start, "stop": stop}
        )
    return len(tokens), described


@router.post("/detokenize")
async def detokenize(request: Request) -> Response:
    """The text of tokens, special ones included: as vLLM's prompt and llama-server's content."""
    context = PoolingContext.of(request)
    context.acquire()
    model, tokens = context.model, (await context.parsed(DetokenizeBody)).tokens

    def decode() -> str:
        check_ids(tokens, model.tokenizer.size, tokenized_limit(model))
        return model.tokenizer.decode(tokens)

    text = await model.encoder.executor.run(len(tokens), decode)
    return json_response({"prompt": text, "content": text})

"""/tokenize and /detokenize, in the forms of TGI, vLLM and llama-server."""

from functools import partial
from typing import Any, ClassVar

import pydantic
from fastapi import APIRouter, Request, Response
from pydantic import Field

from arriero.api.chat import encode_chat, off_loop
from arriero.api.http.bodies import Body, TokenIds
from arriero.api.http.context import RequestContext
from arriero.api.http.responses import json_response
from arriero.api.openai.convert import to_chat_request
from arriero.api.openai.schema import ChatInput
from arriero.api.served_model import Served, ServedModel
from arriero.api.tgi.schema import TokenizeBody as InputsBody
from arriero.errors import RequestError

MAX_TOKENIZED = 65_536  # Or the longest prompt, if that is more.

router = APIRouter(tags=["Tokens"])


class _ForModel(Body):
    model: str | None = Field(None, description="The model or one of its adapters")


class _VllmBody(_ForModel):
    return_token_strs: bool = Field(False, description="With prompt or messages")


class PromptBody(_VllmBody):
    prompt: str
    add_special_tokens: bool = Field(True, description="With prompt: adds the model's BOS")


class MessagesBody(_VllmBody, ChatInput):
    # A chat's prompt has one BOS if the model wants it, whether or not the template writes it.
    ignored_defaults: ClassVar = ChatInput.ignored_defaults | {"add_special_tokens": ...}


class ContentBody(_ForModel):
    content: str
    add_special: bool = Field(False, description="With content: adds the model's BOS")
    parse_special: bool = Field(True, description="With content: false reads all of it as text")
    with_pieces: bool = Field(False, description="With content: gives each token's text too")


class DetokenizeBody(_ForModel):
    tokens: TokenIds


_Form = InputsBody | PromptBody | MessagesBody | ContentBody
# TGI's is first, as it ignores keys that it does not know.
_FORMS: dict[str, type[_Form]] = {
    "inputs": InputsBody,
    "prompt": PromptBody,
    "messages": MessagesBody,
    "content": ContentBody,
}


class _Chosen(Body):
    """Validates a body as the form whose key it has, so that an error is about that form alone."""

    form: _Form

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _choose(cls, data: dict[str, Any], _handler: object) -> "_Chosen":
        for key, form in _FORMS.items():
            if data.get(key) is not None:
                return cls.model_construct(form=form.model_validate(data))
        raise RequestError("There is no text; give one of inputs, prompt, messages and content.")


def _require_one_form(schema: dict[str, Any]) -> None:
    del schema["required"]
    schema["anyOf"] = [{"required": [key]} for key in _FORMS]


class _Documented(ContentBody, MessagesBody, PromptBody, InputsBody):
    """One of inputs (TGI), prompt or messages (vLLM), and content (llama-server)."""

    model_config = pydantic.ConfigDict(title="TokenizeBody", json_schema_extra=_require_one_form)


BODIES: dict[str, type[Body]] = {"/tokenize": _Documented, "/detokenize": DetokenizeBody}


def tokenized_limit(model: Served) -> int:
    return max(MAX_TOKENIZED, model.limits.max_input_tokens)


@router.post("/tokenize")
async def tokenize(request: Request) -> Response:
    """The tokens of a text or a chat, in the reply of the server whose body was sent."""
    context = RequestContext.of(request)
    context.acquire()
    model, body = context.model, (await context.parsed(_Chosen)).form
    encoder, limit = model.encoder, tokenized_limit(model)
    if isinstance(body, InputsBody):
        return await encoder.run(body.inputs, partial(_tgi_reply, model, body.inputs))
    model.adapters.check_name(body.model)
    if isinstance(body, ContentBody):
        pieces = [body.content]
        if not body.parse_special:
            pieces = await encoder.run(body.content, partial(model.chat_format.as_text, *pieces))
        tokens = await encoder.encode_pieces(pieces, limit, body.add_special)
        return await off_loop(context, partial(_llama_server_reply, model, body, tokens))
    if isinstance(body, PromptBody):
        tokens = await encoder.encode_pieces([body.prompt], limit, body.add_special_tokens)
    else:
        chat = await off_loop(context, partial(to_chat_request, body))
        tokens = await encode_chat(context, chat, limit)
    return await off_loop(context, partial(_vllm_reply, model, body, tokens))


def _tgi_reply(model: ServedModel, text: str) -> Response:
    tokens = model.encoder.encode(text, tokenized_limit(model))
    spans, data = model.encoder.offsets(text), text.encode()
    spans = [(0, 0)] * (len(tokens) - len(spans)) + spans  # An added BOS has an empty span.
    return json_response(
        [
            {"id": token, "text": data[a:b].decode(errors="replace"), "start": a, "stop": b}
            for token, (a, b) in zip(tokens, spans, strict=True)
        ]
    )


def _vllm_reply(model: ServedModel, body: _VllmBody, tokens: list[int]) -> Response:
    spelling = model.tokenizer.spelling
    return json_response(
        {
            "count": len(tokens),
            "max_model_len": model.limits.max_total_tokens,
            "tokens": tokens,
            "token_strs": list(map(spelling, tokens)) if body.return_token_strs else None,
        }
    )


def _llama_server_reply(model: ServedModel, body: ContentBody, tokens: list[int]) -> Response:
    if not body.with_pieces:
        return json_response({"tokens": tokens})
    piece = model.tokenizer.piece
    return json_response({"tokens": [{"id": t, "piece": _text_or_bytes(piece(t))} for t in tokens]})


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


@router.post("/detokenize")
async def detokenize(request: Request) -> Response:
    """The text of tokens, special ones included: as vLLM's prompt and llama-server's content."""
    context = RequestContext.of(request)
    context.acquire()
    body = await context.parsed(DetokenizeBody)
    context.model.adapters.check_name(body.model)
    return await off_loop(context, partial(_detokenized, context.model, body.tokens))


def check_ids(tokens: list[int], size: int, limit: int) -> None:
    if len(tokens) > limit:
        raise RequestError(f"tokens has {len(tokens)} ids; send at most {limit}.", "tokens")
    for index, token in enumerate(tokens):
        if not 0 <= token < size:
            raise RequestError(
                f"tokens.{index} is outside the vocabulary; use ids from 0 to {size - 1}.", "tokens"
            )


def _detokenized(model: ServedModel, tokens: list[int]) -> Response:
    tokenizer = model.tokenizer
    check_ids(tokens, tokenizer.size, tokenized_limit(model))
    text = tokenizer.decode(tokens)
    # SentencePiece puts a space before a text. vLLM takes it off again, and llama-server does not.
    prefix = tokenizer.decode(tokenizer.vocabulary.encode("a")).removesuffix("a")
    return json_response({"prompt": text.removeprefix(prefix), "content": text})

"""POST /v1/chat/completions."""

import secrets
from collections.abc import Iterator
from functools import partial

from starlette.responses import Response

from arriero.api.http.context import RequestContext
from arriero.api.openai import common, tools
from arriero.api.openai.common import Json
from arriero.api.openai.schema import ChatBody
from arriero.api.openai.tool_parser import CallPiece, Form, ToolCallParser
from arriero.engine.request import Token, Update
from arriero.errors import RequestError
from arriero.model.tokenizer.base import Tokenizer


async def chat(context: RequestContext, body: ChatBody) -> Response:
    model = context.model
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    style = tools.style_of(model.chat_template)
    executor = model.heavy_work if context.memory.is_large else model.light_work
    build = partial(tools.grammar_for, body, style)
    grammar = await executor.run(build) if context.memory.is_large else build()

    async def encode() -> list[list[int]]:
        # A template is a program of the model's, and may be slow on a long conversation.
        text = await executor.run(partial(tools.render_prompt, model.chat_template, body, style))
        return [await model.encode(text)]

    ticket = await common.ticket_for(model, body, "chatcmpl", 1, encode)
    top_logprobs = body.top_logprobs if body.logprobs else None
    await common.start_sequences(context, body, ticket, grammar, top_logprobs)
    # A grammar checks calls in its own form. Any other is free text to it, and must stay so.
    form: Form = "any" if grammar is None else "bare" if style == "llama" else "tagged"
    writers = [_ChoiceWriter(model.tokenizer, body, form) for _ in range(body.n)]
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return await common.respond(context, body, ticket, kind, lambda u: writers[u.index].write(u))


class _ChoiceWriter:
    def __init__(self, tokenizer: Tokenizer, body: ChatBody, form: Form) -> None:
        self._tokenizer = tokenizer
        self._body = body
        self._started = False
        names = {tool.function.name for tool in body.tools if body.tool_choice != "none"}
        self._parser = (
            ToolCallParser(names, body.parallel_tool_calls, form, body.stream) if names else None
        )

    def write(self, update: Update) -> Iterator[Json]:
        content, calls, reason = update.text, [], common.finish_reason(update)
        if self._parser:
            content, pieces = self._parser.push(content, final=update.finish is not None)
            calls = [self._call(piece) for piece in pieces]
            if reason == "stop" and self._parser.calls:
                reason = "tool_calls"
        logprobs = None
        if self._body.logprobs:
            logprobs = {"content": [self._entry(token) for token in update.tokens], "refusal": None}

        message: Json = {"tool_calls": calls} if calls else {}
        choice = {"index": update.index, "logprobs": None, "finish_reason": None}
        if not self._body.stream:
            message |= {"role": "assistant", "content": content or (None if calls else "")}
            yield choice | {"message": message, "logprobs": logprobs, "finish_reason": reason}
            return
        if content:
            message["content"] = content
        if not self._started:
            self._started = True
            yield choice | {"delta": {"role": "assistant", "content": ""}}
        if message or logprobs:
            yield choice | {"delta": message, "logprobs": logprobs}
        if reason:
            yield choice | {"delta": {}, "finish_reason": reason}

    def _call(self, piece: CallPiece) -> Json:
        call: Json = {"index": piece.index} if self._body.stream else {}
        call["function"] = {"arguments": piece.arguments}
        if piece.name:
            call["function"]["name"] = piece.name
            call |= {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
        return call

    def _entry(self, token: Token) -> Json:
        top = [self._scored(other, logprob) for other, logprob in token.top]
        return self._scored(token.id, token.logprob) | {"top_logprobs": top}

    def _scored(self, token: int, logprob: float | None) -> Json:
        piece = self._tokenizer.piece(token)
        label = common.token_label(piece)
        return {"token": label, "logprob": common.finite(logprob), "bytes": list(piece)}

"""POST /v1/chat/completions."""

import secrets
from collections.abc import Iterator

from starlette.responses import Response

from arriero.api.http.context import RequestContext
from arriero.api.openai import common, convert
from arriero.api.openai.common import Json
from arriero.api.openai.schema import ChatBody
from arriero.chat.grammar import build_grammar
from arriero.chat.render import render_prompt
from arriero.chat.tool_parser import ToolCallDelta, ToolCallParser, create_parser
from arriero.chat.tools import tool_style
from arriero.engine.grammar import Grammar
from arriero.engine.request import Token, Update
from arriero.errors import RequestError
from arriero.model.tokenizer.base import Tokenizer


async def chat(context: RequestContext, body: ChatBody) -> Response:
    model = context.model
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    tools, style = convert.to_tool_config(body), tool_style(model.chat_template)
    executor = model.large_executor if context.memory.is_large else model.small_executor

    def reply_grammar() -> Grammar | None:
        return build_grammar(tools, style, body.response_format.grammar("response_format"))

    def render() -> str:
        return render_prompt(model.chat_template, convert.to_conversation(body), tools)

    async def encode() -> list[list[int]]:
        return [await model.encoder.encode_prompt(await executor.run(render))]

    grammar = await executor.run(reply_grammar) if context.memory.is_large else reply_grammar()
    ticket = await common.ticket_for(model, body, "chatcmpl", 1, encode)
    top_logprobs = body.top_logprobs if body.logprobs else None
    await common.start_sequences(context, body, ticket, grammar, top_logprobs)
    parsers = (
        create_parser(tools, style, constrained=grammar is not None, stream=body.stream)
        for _ in range(body.n)
    )
    writers = [_ChoiceWriter(model.tokenizer, body, parser) for parser in parsers]
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return await common.respond(context, body, ticket, kind, lambda u: writers[u.index].write(u))


class _ChoiceWriter:
    """Turns one sequence's updates into a choice, or into the chunks of a streamed one."""

    def __init__(self, tokenizer: Tokenizer, body: ChatBody, parser: ToolCallParser | None) -> None:
        self._tokenizer = tokenizer
        self._body = body
        self._started = False
        self._parser = parser

    def write(self, update: Update) -> Iterator[Json]:
        content, calls, reason = update.text, [], common.finish_reason(update)
        if self._parser:
            content, deltas = self._parser.push(content, final=update.finish is not None)
            calls = [self._tool_call(delta) for delta in deltas]
            if reason == "stop" and self._parser.calls:
                reason = "tool_calls"
        logprobs = None
        if self._body.logprobs:
            logprobs = {
                "content": [self._logprob_entry(token) for token in update.tokens],
                "refusal": None,
            }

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

    def _tool_call(self, delta: ToolCallDelta) -> Json:
        call: Json = {"index": delta.index} if self._body.stream else {}
        call["function"] = {"arguments": delta.arguments}
        if delta.name:
            call["function"]["name"] = delta.name
            call |= {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
        return call

    def _logprob_entry(self, token: Token) -> Json:
        top = [self._token_logprob(other, logprob) for other, logprob in token.top]
        return self._token_logprob(token.id, token.logprob) | {"top_logprobs": top}

    def _token_logprob(self, token: int, logprob: float | None) -> Json:
        piece = self._tokenizer.piece(token)
        label = common.token_label(piece)
        return {"token": label, "logprob": common.finite(logprob), "bytes": list(piece)}

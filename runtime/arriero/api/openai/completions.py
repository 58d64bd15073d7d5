"""POST /v1/completions."""

from collections.abc import Iterator, Sequence

from starlette.responses import Response

from arriero.api.http.context import RequestContext
from arriero.api.http.sequences import start_sequences, ticket_for
from arriero.api.openai import common
from arriero.api.openai.common import Json
from arriero.api.openai.schema import CompletionBody
from arriero.engine.detokenizer import Detokenizer
from arriero.engine.request import Update
from arriero.errors import RequestError
from arriero.model.tokenizer.base import Tokenizer

MAX_PROMPT_LOGPROBS = 256 * 4096 * 2  # The largest batch of 4,096 tokens each, as lm-eval asks.


async def complete(context: RequestContext, body: CompletionBody) -> Response:
    model = context.model

    async def encode() -> list[list[int]]:
        return [
            await model.encoder.encode_prompt(p) if isinstance(p, str) else p for p in body.prompt
        ]

    ticket = await ticket_for(context, body, "cmpl-", len(body.prompt), encode)
    prompts = ticket.prompts
    answer = body.answer_builder()
    grammar = await model.grammars.build(answer) if answer else None
    prompt_logprobs = body.echo and body.logprobs is not None
    scores = sum(map(len, prompts)) * body.n * ((body.logprobs or 0) + 1)
    if body.echo and scores > MAX_PROMPT_LOGPROBS:
        raise RequestError(
            f"With echo, prompt tokens times n times (logprobs + 1) is {scores}; "
            f"keep it within {MAX_PROMPT_LOGPROBS}.",
            "logprobs" if prompt_logprobs else "echo",
        )
    await start_sequences(context, body, ticket, grammar, body.logprobs, prompt_logprobs)
    writers = [
        _ChoiceWriter(model.tokenizer, body, given, tokens)
        for given, tokens in zip(body.prompt, prompts, strict=True)
        for _ in range(body.n)
    ]
    return await common.respond(
        context, body, ticket, "text_completion", lambda u: writers[u.index].write(u)
    )


class _Logprobs:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._piece = tokenizer.piece
        self.columns: dict[str, list[object]] = {
            name: [] for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        }

    def add(
        self, token: int, logprob: float | None, top: Sequence[tuple[int, float]], offset: int
    ) -> None:
        likeliest: dict[str, float | None] | None = None
        if logprob is not None:
            likeliest = {}
            for other, value in (*top, (token, logprob)):
                likeliest.setdefault(common.token_label(self._piece(other)), common.finite(value))
        row = (common.token_label(self._piece(token)), common.finite(logprob), likeliest, offset)
        for column, cell in zip(self.columns.values(), row, strict=True):
            column.append(cell)


class _ChoiceWriter:
    """Turns one sequence's updates into choices. Offsets count characters of the returned text."""

    def __init__(
        self, tokenizer: Tokenizer, body: CompletionBody, given: str | list[int], prompt: list[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._with_logprobs = body.logprobs is not None
        self._skip_special = body.skip_special_tokens
        self._to_echo = given if body.echo else None
        self._prompt = prompt
        self._offset = 0

    def write(self, update: Update) -> Iterator[Json]:
        logprobs = _Logprobs(self._tokenizer) if self._with_logprobs else None
        text = self._echo(update, logprobs) + update.text
        if logprobs:
            # An end token keeps its entry: lm-eval always drops the last one.
            for token in update.tokens:
                logprobs.add(token.id, token.logprob, token.top, self._offset)
                self._offset += 0 if token.special and self._skip_special else len(token.text)
        if text or logprobs or update.finish:
            yield {
                "index": update.index,
                "text": text,
                "logprobs": logprobs and logprobs.columns,
                "finish_reason": common.finish_reason(update),
            }

    def _echo(self, update: Update, logprobs: _Logprobs | None) -> str:
        given, self._to_echo = self._to_echo, None
        if given is None:
            return ""
        if isinstance(given, str) and not logprobs:
            return given
        pieces = list(map(Detokenizer(self._tokenizer).push, self._prompt))
        text = given if isinstance(given, str) else "".join(pieces)
        if logprobs:
            # What tokenizing put in front, a BOS or a space, is not in the text.
            offset = len(text) - sum(map(len, pieces))
            logprobs.add(self._prompt[0], None, (), 0)
            for choice, before in zip(update.prompt_logprobs or (), pieces, strict=False):
                offset += len(before)
                logprobs.add(choice.token, choice.logprob, choice.top, max(0, offset))
        self._offset = len(text)
        return text

"""One chat turn for any protocol: from a `ChatRequest` to the parts of the model's replies."""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from arriero.api.http.context import RequestContext
from arriero.api.http.options import GenerationOptions
from arriero.api.http.resume import Ticket
from arriero.api.http.sequences import start_sequences, ticket_for
from arriero.api.limits import MAX_COUNTED_TOKENS
from arriero.chat.format import ReplyPlan
from arriero.chat.parts import Part, ToolCallDelta
from arriero.chat.request import ChatRequest
from arriero.engine.request import Update

T = TypeVar("T")


class Reply:
    """Reads one sequence's updates as thoughts, content and calls."""

    def __init__(self, plan: ReplyPlan, identity: str) -> None:
        self.calls = 0
        self.reasoning_tokens = 0
        self._parser = plan.new_parser()
        self._identity = identity

    def read(self, update: Update) -> list[Part]:
        """The new parts. They are the same however tokens are grouped into updates.

        So a whole reply, a stream and a resumed stream agree, even in their count of parts.
        """
        parser, parts, released = self._parser, [], 0
        for token in update.tokens:
            was_thinking = parser.thinking
            parts += parser.push(token.released)
            self.reasoning_tokens += was_thinking or parser.thinking
            released += len(token.released)
        if update.finish:
            cut = update.finish.reason == "length"
            if update.finish.reason == "stop":
                cut = not parser.closes_calls(update.finish.stop_string or update.tokens[-1].text)
            parts += parser.finish(update.text[released:], cut)
        self.calls += len([p for p in parts if isinstance(p, ToolCallDelta) and p.name is not None])
        return parts

    @property
    def has_cut_call(self) -> bool:
        """Whether the limit or a stop has left the last call unfinished."""
        return self._parser.has_cut_call

    @property
    def awaits_results(self) -> bool:
        return bool(self.calls) and not self.has_cut_call

    def item_id(self, prefix: str, index: int) -> str:
        """A unique id for a call or an item, which another replica would give it too."""
        digest = hashlib.blake2b(f"{self._identity} {prefix} {index}".encode(), digest_size=12)
        return prefix + digest.hexdigest()


async def off_loop(context: RequestContext, work: Callable[[], T]) -> T:
    """Runs a step of preparing a request. A small request never waits for a large one."""
    model = context.model
    return await (model.large_executor if context.memory.is_large else model.small_executor).run(
        work
    )


async def encode_chat(
    context: RequestContext, request: ChatRequest, limit: int | None = None, add_bos: bool = True
) -> list[int]:
    """The prompt's tokens. More than `limit` is an error; by default, the longest prompt."""
    model = context.model
    pieces = await off_loop(context, partial(model.chat_format.render, request))
    return await model.encoder.encode_pieces(pieces, limit, add_bos)


async def count_chat(context: RequestContext, convert: Callable[[], ChatRequest]) -> int:
    """The length of a prompt. A client may count one to learn that it is too long."""
    limit = max(MAX_COUNTED_TOKENS, context.model.limits.max_input_tokens)
    return len(await encode_chat(context, await off_loop(context, convert), limit))


async def start_chat(
    context: RequestContext,
    options: GenerationOptions,
    convert: Callable[[], ChatRequest],
    id_prefix: str,
    top_logprobs: int | None = None,
) -> tuple[Ticket, list[Reply]]:
    """Starts generating, and returns a `Reply` for each choice.

    A resumed request's prompt comes from its ticket, so its earlier messages are not read.
    """
    model = context.model
    request = await off_loop(context, convert) if context.memory.is_large else convert()

    async def encode() -> list[list[int]]:
        return [await encode_chat(context, request)]

    ticket = await ticket_for(context, options, id_prefix, 1, encode)
    work = partial(model.chat_format.plan, request, ticket.prompts[0])
    plan = await (model.grammars.build(work) if request.is_constrained else off_loop(context, work))
    await start_sequences(
        context,
        options,
        ticket,
        plan.grammar,
        top_logprobs,
        visible_tokens=plan.visible_tokens,
        thinking_budget=plan.thinking_budget,
        mid_turn=request.conversation.messages[-1].role in ("tool", "ipython"),
    )
    return ticket, [Reply(plan, f"{ticket.id} {index}") for index in range(options.choices)]

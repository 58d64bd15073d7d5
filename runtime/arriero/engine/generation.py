"""Turns the backend's results for one sequence into its client's updates: text, stops, finish."""

import time
from collections.abc import Callable, Iterable
from typing import Literal

from arriero.backends.contract import Choice, Chunk, ChunkResult
from arriero.engine.batching import ScheduledSequence
from arriero.engine.detokenizer import Detokenizer
from arriero.engine.prompt import Prompt
from arriero.engine.request import Finish, Request, Token, Update
from arriero.engine.sequence import SequenceGroup, SequenceState
from arriero.engine.spec_decode.ngram_proposer import AcceptanceStats, NgramProposer
from arriero.engine.stop_strings import StopMatcher, StopStrings
from arriero.engine.thinking_budget import ThoughtCloser
from arriero.errors import GenerationError, RequestError
from arriero.model.tokenizer.base import Tokenizer


class Generation(SequenceState):
    """The state of one `Request`. Outside the engine's thread it is only an opaque handle."""

    def __init__(
        self,
        request: Request,
        index: int,
        prompt: Prompt,
        stops: StopStrings,
        group: SequenceGroup["Generation"],
        deliver: Callable[[Update], None],
        tokenizer: Tokenizer,
        acceptance: AcceptanceStats,
    ) -> None:
        super().__init__(prompt, len(request.prompt) + request.max_new_tokens, group)
        self.pending_prompt_logprobs = range(
            len(request.prompt) - 1 if request.prompt_logprobs else 0
        )
        self.mid_turn = request.mid_turn
        self.request = request
        self.index = index
        self.deliver = deliver
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer)
        self._stops = StopMatcher(stops)
        self._has_stops = bool(stops.strings)
        self._min_length = self.prompt_length + request.min_tokens
        self._streams = request.output_kind == "stream"
        budget = request.thinking_budget
        self._closer = ThoughtCloser(budget, tokenizer) if budget else None
        self.proposer = NgramProposer(acceptance)
        self._prompt_logprobs: list[Choice] = []
        self._update = Update(
            index, prompt_logprobs=self._prompt_logprobs if request.prompt_logprobs else None
        )
        self._arrived = time.monotonic()
        self._started = self._first_token = 0.0
        self.replayed = (
            None if request.resumed_tokens is None else self._replay(request.resumed_tokens)
        )

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def _mask_bytes(self) -> int:
        return -(-self._tokenizer.size // 8)

    def chunk(self, scheduled: ScheduledSequence["Generation"]) -> Chunk:
        if not self._started:
            self._started = time.monotonic()
        request = self.request
        chunk = Chunk(
            scheduled.slot,
            self.tokens,
            scheduled.start,
            scheduled.end,
            self.prompt_length,
            request.sampling,
            scheduled.draw,
        )
        chunk.scored, chunk.adapter = scheduled.scored, request.adapter
        if not scheduled.draw:
            return chunk
        if request.constraint:
            chunk.allowed = request.constraint.allowed()
        if scheduled.end < self._min_length:
            chunk.allowed = self._without_endings(chunk.allowed)
        if self._closer:
            chunk.allowed = self._within_budget(self._closer, chunk.allowed)
        return chunk

    def max_drafts(self, limit: int) -> int:
        """Drafts may not carry thoughts past their budget."""
        if self._closer is None or self._closer.done:
            return limit
        return max(0, min(limit, self._closer.budget.tokens - self.output_length - 1))

    def _within_budget(self, closer: ThoughtCloser, allowed: bytes | None) -> bytes | None:
        if closer.done or self.output_length < closer.budget.tokens:
            return allowed
        token = closer.next_token(self.tokens[len(self.request.prompt) :])
        # A grammar allows no tag until a character is whole.
        if token is None or (allowed and not allowed[token // 8] >> token % 8 & 1):
            return allowed
        return (1 << token).to_bytes(self._mask_bytes, "little")

    def _without_endings(self, allowed: bytes | None) -> bytes | None:
        """Takes the tokens that would end the output from a mask, unless they are all it has."""
        mask = bytearray(allowed or b"\xff" * self._mask_bytes)
        for token in self._tokenizer.end_ids | self.request.stop_token_ids:
            mask[token // 8] &= ~(1 << token % 8)
        return allowed if mask.count(0) == len(mask) else bytes(mask)

    def advance(self, chunk: Chunk, result: ChunkResult, due: bool) -> Update | None:
        """Applies a step's result. Returns an update if the client should get one.

        A stream keeps its tokens for a later update unless it is `due`, or they are the first.
        """
        if result.error:
            raise GenerationError(result.error)
        if self.proposer.proposal:
            self.proposer.record_outcome([choice.token for choice in result.drawn])
        if result.scored:
            self._prompt_logprobs += result.scored
            self.pending_prompt_logprobs = self.pending_prompt_logprobs[len(result.scored) :]
        if chunk.end < len(self.tokens):
            return None

        if not self._first_token:
            self._first_token, due = time.monotonic(), True
        update = self._update
        self._extend(result.drawn, update)
        if self.lockstep:
            self.credits -= 1
            self.paused = not self.credits
        elif not (update.finish or (due and self._streams)):
            return None
        self._update = Update(self.index)
        return update

    def flush(self) -> Update | None:
        """The tokens that a stream has kept for its next turn, if any."""
        if not (self._streams and self._update.tokens):
            return None
        update, self._update = self._update, Update(self.index)
        return update

    def _replay(self, tokens: Iterable[int]) -> Update:
        """Rebuilds the text, stop and grammar state from tokens that another server generated."""
        update, choices = Update(self.index, replayed=True), [Choice(token) for token in tokens]
        self.pending_prompt_logprobs, self._update = range(0), Update(self.index)
        try:
            self._extend(choices, update)
        except GenerationError as error:
            raise RequestError(str(error)) from None
        if len(update.tokens) < len(choices) or len(self.tokens) > self.max_length:
            raise RequestError("The answer to resume goes on past its own end.")
        return update

    def _extend(self, choices: list[Choice], update: Update) -> None:
        reason: Literal["length", "eos", "stop"] | None = None
        for choice in choices:
            if reason := self._append(choice, update):
                break
        if reason is None and len(self.tokens) == self.max_length:
            reason = "length"
        if reason:
            self.proposer.release_text()  # This object may live until the other choices end.
            started = self._started or self._arrived
            update.text += self._stops.flush()
            update.finish = Finish(
                reason,
                generated_tokens=self.output_length,
                cached_tokens=min(self.num_cached_tokens or 0, len(self.request.prompt)),
                queue_seconds=started - self._arrived,
                inference_seconds=time.monotonic() - started,
                first_token_seconds=(self._first_token or started) - self._arrived,
                stop_string=self._stops.found,
            )

    def _append(self, choice: Choice, update: Update) -> Literal["eos", "stop"] | None:
        token, request = choice.token, self.request
        special = token in self._tokenizer.special_ids  # Every end token is.
        text = self._detokenizer.push(token)
        self.tokens.append(token)
        update.tokens.append(output := Token(token, text, special, choice.logprob, choice.top))
        # A grammar allows an end token only when it is complete, and nothing after it.
        ends = special and token in self._tokenizer.end_ids
        if ends and (request.constraint or not request.ignore_eos):
            return "eos"
        if token in request.stop_token_ids:
            return "stop"
        if request.constraint:
            request.constraint.accept(token)
        hidden = special and token not in request.visible_tokens
        if not self._has_stops or len(self.tokens) <= self._min_length:
            output.released = "" if hidden else text
        elif hidden:
            self._stops.push_special(text)
        else:
            output.released = self._stops.push(text)
        update.text += output.released
        return "stop" if self._stops.found else None

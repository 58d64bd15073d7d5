"""One request of a batch. It converts the engine's updates to the router's Generation messages."""

import asyncio
import math
from collections.abc import Callable, Sequence

from arriero.api import tgi_rules
from arriero.api.lora.residents import Lease
from arriero.api.shard.proto import generate_v3_pb2 as pb
from arriero.engine.generation import Generation
from arriero.engine.request import Finish, Request, Update
from arriero.model.tokenizer.base import Tokenizer

_REASONS = {
    "length": pb.FINISH_REASON_LENGTH,
    "eos_token": pb.FINISH_REASON_EOS_TOKEN,
    "stop_sequence": pb.FINISH_REASON_STOP_SEQUENCE,
}


def empty_generation(request_id: int, tokenizer: Tokenizer) -> pb.Generation:
    """Ends a request with no text. The protocol has no error for one request alone."""
    end = pb.Tokens(ids=[tokenizer.eos_id or 0], logprobs=[math.nan], texts=[""], is_special=[True])
    ending = pb.GeneratedText(generated_tokens=1, finish_reason=pb.FINISH_REASON_STOP_SEQUENCE)
    return pb.Generation(request_id=request_id, tokens=end, generated_text=ending)


class Entry:
    def __init__(
        self,
        request_id: int,
        request: Request,
        tokenizer: Tokenizer,
        asked_tokens: int,
        capped: bool,
        on_length: Callable[[str, int], None],
        lease: Lease,
    ) -> None:
        """`capped` says that our output limit applies, not the router's.

        `on_length` gets the output and its token count if the request finishes by length.
        """
        self.id = request_id
        self.request = request
        self.lease = lease
        """Closed when the entry starts, or is dropped."""
        self.max_tokens = len(request.prompt) + request.max_new_tokens
        self.updates: asyncio.Queue[Update] = asyncio.Queue()
        self.generation: Generation | None = None
        """None while it waits for a slot or for KV space."""
        self.is_chunked = False
        """Whether the router expects its prompt to take several calls."""
        self.has_answered = False
        """Whether a reply has carried its first token."""
        self.runs_ahead = False
        """Whether the engine computes one token more than the router has asked for."""
        self._tokenizer = tokenizer
        self._asked_tokens = asked_tokens
        self._capped = capped
        self._on_length = on_length
        self._texts: list[str] = []

    def write(self, update: Update, generation: pb.Generation) -> None:
        """Fills a message of the reply in place, which is quicker than copying one in."""
        self.has_answered = True
        generation.request_id, tokens, written = self.id, update.tokens, generation.tokens
        for token in tokens:
            self._texts.append("" if token.special else token.text)
            written.ids.append(token.id)
            written.logprobs.append(token.logprob or 0.0)
            written.texts.append(token.text)
            written.is_special.append(token.special)
        if self.request.sampling.top_logprobs:
            generation.top_tokens.extend(self._tokens(token.top) for token in tokens)
        if update.prompt_logprobs is not None:
            scores = [(choice.token, choice.logprob or 0.0) for choice in update.prompt_logprobs]
            prefill = self._tokens([(self.request.prompt[0], math.nan), *scores])
            generation.prefill_tokens.CopyFrom(prefill)
        if update.finish:
            self._end(generation, self._reason(update.finish))

    def write_failure(self) -> pb.Generation:
        """Ends the request after an error, with no more text."""
        self._texts.append("")
        generation = empty_generation(self.id, self._tokenizer)
        self._end(generation, "stop_sequence")
        return generation

    def _reason(self, finish: Finish) -> tgi_rules.TgiReason:
        if not self._capped:
            return tgi_rules.finish_reason(finish, self._asked_tokens)
        # TGI 3's routers resubmit a request that ends with LENGTH, which would undo our limit.
        return "eos_token" if finish.reason == "eos" else "stop_sequence"

    def _end(self, generation: pb.Generation, reason: tgi_rules.TgiReason) -> None:
        ending = generation.generated_text
        ending.text = "".join(self._texts)
        ending.generated_tokens = len(self._texts)
        ending.finish_reason = _REASONS[reason]
        if self.request.sampling.temperature:
            ending.seed = self.request.sampling.seed
        if reason == "length":
            self._on_length(ending.text, ending.generated_tokens)

    def _tokens(self, scores: Sequence[tuple[int, float]]) -> pb.Tokens:
        ids = [token for token, _ in scores]
        return pb.Tokens(
            ids=ids,
            logprobs=[logprob for _, logprob in scores],
            texts=[self._tokenizer.decode([token]) for token in ids],
            is_special=[token in self._tokenizer.special_ids for token in ids],
        )

"""What every protocol needs of the served model: its limits, its defaults and its engine."""

import asyncio
import hmac
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from arriero.api.executor import SerialExecutor
from arriero.api.metrics import Metrics
from arriero.api.prompts import PromptEncoder
from arriero.api.request_memory import current_request_memory
from arriero.api.tracing import Tracing
from arriero.backends.contract import Sampling, Watermark
from arriero.engine.engine import Engine
from arriero.engine.grammar import Grammar, GrammarCompiler, Matcher
from arriero.errors import PromptTooLongError, RequestError, UnavailableError
from arriero.model.generation_config import GenerationConfig
from arriero.model.tokenizer.base import Tokenizer
from arriero.model.tokenizer.chat_template import ChatTemplate

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024  # Characters.
MAX_TOP_TOKENS = 20


@dataclass(frozen=True)
class Limits:
    max_input_tokens: int
    max_total_tokens: int
    max_new_tokens: int | None = None
    """The server-wide cap."""
    max_concurrent_requests: int = 128

    @property
    def max_concurrent_sequences(self) -> int:
        """Of all HTTP requests. Several of the largest always fit."""
        return max(1024, 16 * self.max_concurrent_requests)


@dataclass
class ServedModel:
    name: str
    engine: Engine
    tokenizer: Tokenizer
    chat_template: ChatTemplate
    limits: Limits
    defaults: GenerationConfig = field(default_factory=GenerationConfig)
    revision: str | None = None
    identity: str = ""
    """The same on all servers that may go on with each other's answers."""
    watermark: Watermark = field(default_factory=Watermark)
    api_key: str | None = field(default=None, repr=False)
    tracing: Tracing = field(default_factory=Tracing)
    draining: bool = False

    def __post_init__(self) -> None:
        self.metrics = Metrics(self.name, self.engine, self.limits.max_total_tokens)
        self.encoder = PromptEncoder(self.tokenizer)
        self.light_work, self.heavy_work = SerialExecutor("light"), SerialExecutor("heavy")
        """For parsing and rendering, by the size of the request."""
        self._grammars = GrammarCompiler(self.tokenizer)
        # Apart from the default executor, so that slow grammars delay only other grammars.
        self._grammar_threads = ThreadPoolExecutor(2, "grammar")

    def check_available(self) -> None:
        if problem := self.engine.failure or (self.draining and "The server is shutting down."):
            raise UnavailableError(problem)

    def accepts(self, authorization: str) -> bool:
        if self.api_key is None:
            return True
        scheme, _, key = authorization.partition(" ")
        right = hmac.compare_digest(key.strip().encode(), self.api_key.encode())
        return right and scheme.lower() == "bearer"

    async def encode(self, text: str, add_bos: bool = True, keep_last: int = 0) -> list[int]:
        encode = partial(self.encoder.encode, text, self.limits.max_input_tokens)
        tokens = await self.encoder.run(text, partial(encode, add_bos, keep_last))
        if memory := current_request_memory.get():
            memory.reserve_tokens(len(tokens))
        return tokens

    def output_limit(self, prompt: list[int], requested: int | None) -> int:
        """Asking for more than the cap or the context allows is no error."""
        limits = self.limits
        if not prompt:
            raise RequestError("The prompt is empty; give at least one token.", "prompt")
        if len(prompt) > limits.max_input_tokens:
            raise PromptTooLongError(len(prompt), limits.max_input_tokens)
        bounds = (requested, limits.max_new_tokens, limits.max_total_tokens - len(prompt))
        return min(bound for bound in bounds if bound is not None)

    def sampling(self, **requested: Any) -> Sampling:
        """A request's value wins, even 0. None falls back to the model's default."""
        values: dict[str, Any] = {"temperature": 1.0, **self.defaults.sampling_defaults()}
        values |= {name: value for name, value in requested.items() if value is not None}
        return Sampling(**values)

    async def constraints(self, grammar: Grammar | None, count: int) -> list[Matcher | None]:
        """One for each of `count` sequences."""
        if grammar is None:
            return [None] * count
        if memory := current_request_memory.get():
            memory.reserve(grammar.memory_bytes(count))

        def compile_all() -> list[Matcher | None]:
            first = self._grammars.compile(grammar)
            return [first, *(first.copy() for _ in range(count - 1))]

        return await asyncio.get_running_loop().run_in_executor(self._grammar_threads, compile_all)

"""The served model, as every protocol sees it: its engine, tokenizer, limits and defaults."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from arriero.api.adapters import Adapters
from arriero.api.executor import SerialExecutor
from arriero.api.grammars import AsyncGrammarCompiler
from arriero.api.limits import Limits
from arriero.api.metrics import BaseMetrics, Metrics
from arriero.api.prompts import PromptEncoder
from arriero.api.response_store import ResponseStore, store_bytes
from arriero.api.tracing import Tracing
from arriero.backends.contract import Sampling, Watermark
from arriero.chat.format import ChatFormat
from arriero.engine.engine import Engine
from arriero.engine.lifecycle import SHUTTING_DOWN, BaseEngine
from arriero.errors import RequestError, UnavailableError
from arriero.model.generation_config import GenerationConfig
from arriero.model.tokenizer.base import Tokenizer
from arriero.model.tokenizer.chat_template import ChatTemplate
from arriero.net.api_keys import ApiKeys
from arriero.planning.facts import Task


class Served:
    """What the server needs of any model, whatever its task."""

    task: Task
    name: str
    engine: BaseEngine
    limits: Limits
    metrics: BaseMetrics
    api_keys: ApiKeys | None
    tracing: Tracing
    draining: bool

    def __post_init__(self) -> None:
        # These parse bodies and render templates. A small request never waits for a large one.
        self.small_executor = SerialExecutor("small-requests")
        self.large_executor = SerialExecutor("large-requests")

    def check_available(self) -> None:
        if problem := self.engine.failure or (self.draining and SHUTTING_DOWN):
            raise UnavailableError(problem)

    def running(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self.engine.running()

    def stop_waiting(self) -> None:
        """Lets `running` begin without what it would wait for, as the process is told to stop."""


@dataclass
class ServedModel(Served):
    """A model that generates text."""

    task = "generate"

    name: str
    engine: Engine
    tokenizer: Tokenizer
    chat_template: ChatTemplate
    limits: Limits
    defaults: GenerationConfig = field(default_factory=GenerationConfig)
    revision: str | None = None
    identity: str = ""
    """A fingerprint of the model. A stream can be resumed only on a server with the same one."""
    watermark: Watermark = field(default_factory=Watermark)
    api_keys: ApiKeys | None = None
    """None if no key is needed."""
    tracing: Tracing = field(default_factory=Tracing)
    is_multimodal: bool = False
    """Whether its checkpoint has other towers. Only the language model is served."""
    parse_special_tokens: bool = False
    """Whether special tokens that are written in a chat's messages count as such."""
    draining: bool = False
    adapters: Adapters = field(default_factory=Adapters)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.metrics: Metrics = Metrics(self.name, self.engine, self.limits.max_total_tokens)
        self.adapters.register_metrics(self.metrics.registry)
        self.encoder = PromptEncoder(self.tokenizer, self.limits.max_input_tokens)
        self.chat_format = ChatFormat(self.chat_template, self.tokenizer, self.parse_special_tokens)
        self.grammars = AsyncGrammarCompiler(self.tokenizer)
        self.responses = ResponseStore(store_bytes(self.engine.description.device == "cpu"))

    def refuse_image(self) -> None:
        """For TGI's protocols, where something is an image only to a multimodal model."""
        if self.is_multimodal:
            raise RequestError(
                "Only the language model of this checkpoint is served, so it cannot see an image; "
                "send only text."
            )

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self.engine.running(), self.adapters.running():
            yield

    def stop_waiting(self) -> None:
        self.adapters.stop_waiting()

    def sampling(self, **requested: Any) -> Sampling:
        """Fills in the model's defaults for the values that are None. A requested 0 is kept."""
        values: dict[str, Any] = {"temperature": 1.0, **self.defaults.sampling_defaults()}
        values |= {name: value for name, value in requested.items() if value is not None}
        return Sampling(**values)

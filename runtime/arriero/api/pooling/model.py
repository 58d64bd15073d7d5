"""A served embedder or reranker."""

from dataclasses import dataclass, field

from arriero.api.limits import Limits
from arriero.api.pooling.inputs import InputEncoder
from arriero.api.pooling.metrics import PoolingMetrics
from arriero.api.served_model import Served
from arriero.api.tracing import Tracing
from arriero.engine.pooling.engine import PoolingEngine
from arriero.model.pooling.config import PoolingConfig, PoolingTokenizer
from arriero.net.api_keys import ApiKeys


@dataclass
class PoolingModel(Served):
    name: str
    engine: PoolingEngine
    tokenizer: PoolingTokenizer
    config: PoolingConfig
    limits: Limits
    revision: str | None = None
    api_keys: ApiKeys | None = None
    tracing: Tracing = field(default_factory=Tracing)
    draining: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.task = self.config.task
        self.metrics: PoolingMetrics = PoolingMetrics(self.name, self.engine)
        self.encoder = InputEncoder(self.tokenizer, self.limits.max_input_tokens)
        [empty] = self.tokenizer.encode([("", "")] if self.task == "rerank" else [""])
        self.special_tokens = len(empty.tokens)
        """How many every input has, which truncation keeps."""

"""The real pooling server and tokenizer, in this process, over a backend with no model."""

from array import array

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from arriero.api.limits import Limits
from arriero.api.pooling.model import PoolingModel
from arriero.backends.contract import Description
from arriero.backends.pooling.contract import PoolingCapacity
from arriero.engine.pooling.engine import PoolingEngine
from arriero.model.pooling.config import PoolingConfig
from arriero.model.pooling.tokenizer import from_fast
from arriero.net.api_keys import ApiKeys
from tests.support.scripted import ScriptedServer

CLS, SEP = 1, 2


def words(*ids):
    """The text of these tokens: from 3 to 99, a token's word is its id."""
    return " ".join(map(str, ids))


def summary(tokens):
    """A vector that tells of the length, the tokens and their order."""
    return [len(tokens), sum(tokens), sum(at * token for at, token in enumerate(tokens)), -1]


def relevance(tokens):
    """A logit that grows with the largest token."""
    return [(max(tokens) - 50) / 10]


class ScriptedPooling:
    """Fails the engine if a step breaks the contract."""

    description = Description("scripted", "cpu", "F32")

    def __init__(self, script=summary, longest=16, step_tokens=32, step_inputs=8):
        self.script = script
        self.capacity = PoolingCapacity(longest, step_tokens, step_inputs)
        self.steps = []

    @property
    def seen(self):
        return [each.tokens for step in self.steps for each in step]

    def pool(self, inputs):
        lengths = [len(each.tokens) for each in inputs]
        assert 0 < min(lengths) <= max(lengths) <= self.capacity.sequence_tokens
        assert sum(lengths) <= self.capacity.step_tokens
        assert len(lengths) <= self.capacity.step_inputs
        self.steps.append(list(inputs))
        return [array("f", self.script(each.tokens)) for each in inputs]


def _tokenizer(with_specials):
    texts = ["[UNK]", "[CLS]", "[SEP]", *map(str, range(3, 100))]
    fast = tokenizers.Tokenizer(models.WordPiece({text: at for at, text in enumerate(texts)}))
    fast.add_special_tokens(texts[:3])
    fast.pre_tokenizer, fast.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece()
    if with_specials:
        fast.post_processor = processors.BertProcessing(("[SEP]", SEP), ("[CLS]", CLS))
    return from_fast(fast, len(texts), True)


class PoolingServer(ScriptedServer):
    def __init__(
        self,
        task="embed",
        script=None,
        *,
        config=None,
        with_specials=True,
        step_timeout=600,
        requests=128,
        settings=None,
        api_key=None,
    ):
        embeds = task == "embed"
        self.backend = ScriptedPooling(script or (summary if embeds else relevance))
        self.engine = PoolingEngine(self.backend, step_timeout)
        usual = {"modes": ("mean",), "dimensions": 4 if embeds else 1}
        self.model = PoolingModel(
            "scripted",
            self.engine,
            _tokenizer(with_specials),
            PoolingConfig(task, **usual | (config or {})),
            Limits(16, 16, max_concurrent_requests=requests),
            api_keys=api_key and ApiKeys((api_key,)),
        )
        self._settings = settings or {}

    def post(self, path, status=200, **body):
        """Also forgets the steps of earlier requests."""
        self.backend.steps.clear()
        reply = self.http.post(path, json=body)
        assert reply.status_code == status, reply.text
        return reply.json()

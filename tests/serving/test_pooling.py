"""`arriero serve` on real embedders and a real reranker, against sentence-transformers."""

import signal
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import openai
import pytest

from tests.support import pooling
from tests.support.pooling import E5, MINILM, MS_MARCO, cosines, real_model
from tests.support.process import Serving

pytestmark = pytest.mark.slow

TEXTS = [*pooling.TEXTS, "", " ".join(pooling.TEXTS * 12)]  # The last must be truncated.
QUERY = "Who may copy it?"


@cache
def reference(name):
    return pooling.reference_embeddings(real_model(name), TEXTS)


@pytest.mark.parametrize("name", [MINILM, E5])
@pytest.mark.parametrize(("flags", "least"), [(["--dtype=float32"], 0.9999), ([], 0.999)])
def test_embeddings_match(name, flags, least):
    with Serving(real_model(name), "--device=cpu", "--max-new-tokens=9", *flags) as server:
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
            with pytest.raises(openai.BadRequestError, match="Input 7 is too long"):
                client.embeddings.create(model="any", input=TEXTS)
            reply = client.embeddings.create(
                model="any", input=TEXTS, extra_body={"truncate_prompt_tokens": -1}
            )
        ours = [each.embedding for each in reply.data]
        assert cosines(ours, reference(name)).min() >= least
        assert np.linalg.norm(ours, axis=1) == pytest.approx(1, abs=1e-6)
        assert "libtorch" not in Path(f"/proc/{server.popen.pid}/maps").read_text()
        server.popen.send_signal(signal.SIGTERM)
        assert server.wait() == 0
        assert "--max-new-tokens has no effect" in server.log


def test_scores_match_alone_and_batched():
    folder = real_model(MS_MARCO)
    theirs = pooling.reference_logits(folder, [(QUERY, text) for text in TEXTS])
    with Serving(folder, "--device=cpu", "--dtype=float32") as server:

        def logits(texts):
            body = {"query": QUERY, "texts": texts, "raw_scores": True, "truncate": True}
            ranks = server.http.post("/rerank", json=body).json()
            return [rank["score"] for rank in sorted(ranks, key=lambda rank: rank["index"])]

        alone = [logits([text])[0] for text in TEXTS]
        with ThreadPoolExecutor(3) as threads:
            for ours in (alone, *threads.map(logits, [TEXTS] * 3)):
                assert ours == pytest.approx(theirs, abs=0.01)
        body = {"query": QUERY, "documents": TEXTS, "max_tokens_per_doc": 4096}
        results = server.http.post("/v2/rerank", json=body).json()["results"]
    scores = {each["index"]: each["relevance_score"] for each in results}
    assert scores == pytest.approx(dict(enumerate(1 / (1 + np.exp(-theirs)))), rel=0.01)
    assert list(scores.values()) == sorted(scores.values(), reverse=True)

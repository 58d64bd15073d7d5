"""The clients' embedding and reranking calls, against real models."""

import cohere
import litellm
import numpy as np
import openai
import pytest

from tests.clients.notes import ANSWER, NEAREST, NOTES, QUESTION, RELATED
from tests.clients.rag import retrieval
from tests.clients.tides import API_KEY

MODEL = "any"


@pytest.fixture
def embedder(pooling_urls):
    return {"base_url": f"{pooling_urls[0]}/v1", "api_key": API_KEY}


@pytest.fixture
def reranker(pooling_urls):
    return {"base_url": pooling_urls[1], "api_key": API_KEY}


def check_embeddings(vectors):
    """Of the question and then the notes."""
    question, *notes = vectors = np.array(vectors)
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    assert NOTES[np.argmax(notes @ question)] == NEAREST


def test_openai(embedder):
    create, texts = openai.OpenAI(**embedder).embeddings.create, [QUESTION, *NOTES]
    decoded = create(model=MODEL, input=texts)  # The SDK asks for base64.
    floats = create(model=MODEL, input=texts, encoding_format="float")
    vectors = [[each.embedding for each in reply.data] for reply in (decoded, floats)]
    check_embeddings(vectors[0])
    assert np.allclose(*vectors, atol=1e-6)
    assert decoded.usage.prompt_tokens == decoded.usage.total_tokens > len(texts)
    assert len(create(model=MODEL, input=QUESTION, dimensions=64).data[0].embedding) == 64
    with pytest.raises(openai.BadRequestError, match="256"):
        create(model=MODEL, input=[QUESTION, "mule " * 300])


@pytest.mark.parametrize("client", [cohere.Client, cohere.ClientV2])
def test_cohere(reranker, client):
    ask = {"model": MODEL, "query": QUESTION, "documents": NOTES}
    first, second = client(**reranker).rerank(**ask, top_n=2).results
    assert NOTES[first.index] == ANSWER
    assert 1 >= first.relevance_score > second.relevance_score >= 0
    with pytest.raises(cohere.UnauthorizedError) as refusal:
        client(**reranker | {"api_key": "wrong"}).rerank(**ask)
    assert "key" in refusal.value.body["message"]


def test_langchain(embedder, reranker):
    ranking = {"base_url": reranker["base_url"], "cohere_api_key": API_KEY, "model": MODEL}
    state = retrieval(embedder | {"model": MODEL}, ranking).invoke(QUESTION)
    nearest, *others = (each.page_content for each in state["found"])
    assert (nearest, set(others)) == (NEAREST, {ANSWER, RELATED})
    assert state["best"].page_content == ANSWER


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm"])
def test_litellm_embeds(embedder, provider):
    where = {"api_base": embedder["base_url"], "api_key": API_KEY}
    reply = litellm.embedding(f"{provider}/{MODEL}", [QUESTION, *NOTES], **where)
    check_embeddings([each["embedding"] for each in reply.data])


@pytest.mark.parametrize("provider", ["cohere", "hosted_vllm"])
def test_litellm_reranks(reranker, provider):
    where = {"api_base": reranker["base_url"], "api_key": API_KEY}
    reply = litellm.rerank(f"{provider}/{MODEL}", QUESTION, NOTES, **where)
    assert NOTES[reply.results[0]["index"]] == ANSWER

import math

import pytest

from tests.support.pooling_server import CLS, SEP, PoolingServer, words

LONG = words(*range(10, 40))


@pytest.fixture(scope="module")
def reranker():
    with PoolingServer("rerank") as server:
        yield server


def score(logit):
    return pytest.approx(1 / (1 + math.exp(-logit)))


def pair(*document):
    return [CLS, 5, SEP, *document, SEP]


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_coheres_form(reranker, path):
    documents = ["30", {"text": "70", "url": 1}, "60", "70"]
    reply = reranker.post(path, model="any", query="5", documents=documents, top_n=3)
    expected = [(1, score(2)), (3, score(2)), (2, score(1))]
    assert reply["results"] == [{"index": i, "relevance_score": s} for i, s in expected]
    assert reply["usage"]["total_tokens"] == reply["meta"]["tokens"]["input_tokens"] == 20
    assert {each.first_segment for each in reranker.backend.steps[0]} == {3}
    reply = reranker.post(path, query="5", documents=documents[:2], return_documents=True, top_n=9)
    assert [each["document"] for each in reply["results"]] == [documents[1], {"text": "30"}]


def test_teis_form(reranker):
    body = {"query": "5", "texts": ["30", "70"]}
    ranks = [{"index": 1, "score": score(2)}, {"index": 0, "score": score(-2)}]
    assert reranker.post("/rerank", **body) == reranker.post("/", **body) == ranks
    [best] = reranker.post("/rerank", **body, top_n=1, raw_scores=True, return_text=True)
    assert best == {"index": 1, "text": "70", "score": 2}
    reranker.post("/rerank", query="5", texts=[LONG], truncate=True, truncation_direction="Left")
    assert reranker.backend.seen == [pair(*range(28, 40))]
    assert "set truncate" in reranker.post("/rerank", 413, query="5", texts=[LONG])["error"]
    assert reranker.post("/rerank", 400, query="5", texts=[])["error_type"] == "empty"


def test_logits_too_large_for_a_sigmoid_keep_their_order():
    with PoolingServer("rerank", lambda tokens: [(tokens[-2] - 50) * 1000]) as server:
        ranks = server.post("/rerank", query="5", texts=["10", "60", "20", "70"])
    assert [(each["index"], each["score"]) for each in ranks] == [(3, 1), (1, 1), (2, 0), (0, 0)]


@pytest.mark.parametrize(
    ("document", "fields", "seen"),
    [
        ("", {}, [pair()]),
        ("", {"max_tokens_per_doc": 2}, [pair()]),
        (LONG, {"max_tokens_per_doc": 2}, [pair(10, 11)]),
        (LONG, {"max_tokens_per_doc": 4096}, [pair(*range(10, 22))]),
        (LONG, {"truncate_prompt_tokens": 6}, [pair(10, 11)]),
        (LONG, {"max_chunks_per_doc": 2}, [pair(*range(10, 22)), pair(*range(22, 34))]),
        (
            LONG,
            {"max_chunks_per_doc": 9, "max_tokens_per_doc": 13},
            [pair(*range(10, 22)), pair(22)],
        ),
        ({"a": "6", "b": "7", "text": "8"}, {"rank_fields": ["b", "c", "a"]}, [pair(7, 6)]),
        ("6", {"rank_fields": ["a"]}, [pair(6)]),
    ],
    ids=range(9),
)
def test_what_the_model_is_given(reranker, document, fields, seen):
    reranker.post("/v1/rerank", query="5", documents=[document], **fields)
    assert sorted(reranker.backend.seen) == seen
    assert {each.first_segment for step in reranker.backend.steps for each in step} == {3}


@pytest.mark.parametrize("fields", [{}, {"truncate_prompt_tokens": 5}, {"max_tokens_per_doc": 1}])
def test_the_query_is_tokenized_once_for_all_documents(reranker, monkeypatch, fields):
    splitter, texts = reranker.model.tokenizer.splitter, []
    split = splitter.split
    monkeypatch.setattr(splitter, "split", lambda some: texts.extend(some) or split(some))
    query = " " * 20_000 + "5"
    reranker.post("/v1/rerank", query=query, documents=["6"] * 50, **fields)
    assert (texts.count(query), reranker.backend.seen) == (1, [pair(6)] * 50)


def test_a_document_scores_as_its_best_chunk(reranker):
    documents = [f"{LONG} 80 {LONG}", "60", f"90 {LONG}"]
    reply = reranker.post("/v1/rerank", query="5", documents=documents, max_chunks_per_doc=10)
    ranks = [(each["index"], each["relevance_score"]) for each in reply["results"]]
    assert ranks == [(2, score(4)), (0, score(3)), (1, score(1))]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"documents": ["6", LONG]}, "Input 1 is too long: 34 tokens > 16 maximum"),
        ({"documents": []}, "documents is empty"),
        ({"documents": ["6", {"title": "7"}]}, "Document 1 has no text"),
        ({"documents": [{"text": 7}]}, "Document 0 has no text"),
        ({"documents": [7]}, "documents.0"),
        ({"query": LONG, "max_tokens_per_doc": 3}, "The query is too long"),
        ({"max_tokens_per_doc": 3, "truncation_side": "left"}, "keep a document's start"),
        ({"truncate_prompt_tokens": 3}, "from 4 to 16"),
        ({"top_n": -1}, "top_n"),
        ({"overlap_tokens": 3}, "overlap_tokens is not supported"),
    ],
    ids=range(10),
)
def test_refusals_have_coheres_message(reranker, fields, message):
    error = reranker.post("/v2/rerank", 400, **{"query": "5", "documents": ["6"]} | fields)
    assert message in error["message"] == error["error"]["message"]

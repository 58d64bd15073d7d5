"""A reranker's routes: Cohere's and Text Embeddings Inference's."""

import itertools
import math
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pydantic
from fastapi import APIRouter, Request, Response

from arriero.api.http.bodies import Body
from arriero.api.http.responses import json_response
from arriero.api.pooling.context import PoolingContext
from arriero.api.pooling.errors import PoolingRequestError
from arriero.api.pooling.inputs import check_count
from arriero.api.pooling.options import tei_options, vllm_options
from arriero.api.pooling.schema import CohereRerankBody, TeiRerankBody

router = APIRouter()

BODIES: dict[str, type[Body]] = {
    "/v1/rerank": CohereRerankBody,
    "/v2/rerank": CohereRerankBody,
    "/rerank": TeiRerankBody,
    "/": TeiRerankBody,
}


class _Either(Body):
    """vLLM and llama-server serve Cohere's form at TEI's path, and their clients send it there."""

    form: CohereRerankBody | TeiRerankBody

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _choose(cls, data: dict[str, Any], _handler: object) -> "_Either":
        form = TeiRerankBody if data.get("documents") is None else CohereRerankBody
        return cls.model_construct(form=form.model_validate(data))


@router.post("/v2/rerank", tags=["Cohere"])
@router.post("/v1/rerank", tags=["Cohere"])
async def rerank_documents(request: Request) -> Response:
    """Orders documents by their relevance to a query."""
    context = PoolingContext.of(request)
    context.admit()
    version = "2" if request.scope["path"].startswith("/v2/") else "1"
    return await _as_cohere(context, await context.parsed(CohereRerankBody), version)


@router.post("/", tags=["Text Embeddings Inference"])
@router.post("/rerank", tags=["Text Embeddings Inference"])
async def rerank_texts(request: Request) -> Response:
    """Orders texts by their relevance to a query. With `documents`, it is /v1/rerank."""
    context = PoolingContext.of(request)
    context.admit()
    model, body = context.model, (await context.parsed(_Either)).form
    if isinstance(body, CohereRerankBody):
        return await _as_cohere(context, body, "1")
    check_count(body.texts, "texts")
    options = tei_options(model, body, "texts")
    inputs = await model.encoder.texts(body.texts, options, context.memory, body.query)
    logits = [vector[0] for vector in await context.pool(inputs, body.priority)]
    ranks = []
    for index in _best_first(logits, body.top_n):
        score = logits[index] if body.raw_scores else _sigmoid(logits[index])
        text = {"text": body.texts[index]} if body.return_text else {}
        ranks.append({"index": index, **text, "score": score})
    context.memory.release()
    return json_response(ranks)


async def _as_cohere(context: PoolingContext, body: CohereRerankBody, version: str) -> Response:
    check_count(body.documents, "documents")
    documents = [{"text": each} if isinstance(each, str) else each for each in body.documents]
    texts = [_text(each, body.rank_fields, index) for index, each in enumerate(body.documents)]
    logits = await _logits(context, body, texts)
    results = []
    for index in _best_first(logits, body.top_n):
        document = {"document": documents[index]} if body.return_documents else {}
        results.append({"index": index, "relevance_score": _sigmoid(logits[index]), **document})
    context.memory.release()
    return json_response(
        {
            "id": str(uuid.uuid4()),
            "results": results,
            "meta": {
                "api_version": {"version": version},
                "billed_units": {"search_units": 1},
                "tokens": {"input_tokens": context.tokens},
            },
            # Jina's and vLLM's clients read these two.
            "model": context.model.name,
            "usage": {"prompt_tokens": context.tokens, "total_tokens": context.tokens},
        }
    )


async def _logits(context: PoolingContext, body: CohereRerankBody, texts: list[str]) -> list[float]:
    model, memory = context.model, context.memory
    options = vllm_options(model, body, "documents")
    if not (body.max_tokens_per_doc or body.max_chunks_per_doc):
        options = replace(options, how_to_truncate="set max_tokens_per_doc")
        inputs = await model.encoder.texts(texts, options, memory, body.query)
        return [vector[0] for vector in await context.pool(inputs, body.priority)]
    if options.keep == "end":
        raise PoolingRequestError(
            "max_tokens_per_doc and max_chunks_per_doc keep a document's start; leave them or "
            "truncation_side out.",
            "truncation_side",
        )
    documents = await model.encoder.passages(
        texts, options, memory, body.query, body.max_tokens_per_doc, body.max_chunks_per_doc or 1
    )
    vectors = iter(await context.pool(list(itertools.chain(*documents)), body.priority))
    return [max(next(vectors)[0] for _ in chunks) for chunks in documents]


def _text(document: str | dict[str, Any], fields: list[str], index: int) -> str:
    if isinstance(document, str):
        return document
    values = [document[field] for field in dict.fromkeys(fields) if document.get(field) is not None]
    if not values or not all(isinstance(value, str) for value in values):
        raise PoolingRequestError(
            f"Document {index} has no text to rank; give it a string in `text`, or in each of "
            "the rank_fields that it has.",
            f"documents.{index}",
        )
    return "\n".join(values)


def _best_first(logits: Sequence[float], top_n: int) -> list[int]:
    """By logit, as large ones have equal sigmoids. Ties keep the request's order."""
    return sorted(range(len(logits)), key=logits.__getitem__, reverse=True)[: top_n or None]


def _sigmoid(logit: float) -> float:
    small = math.exp(-abs(logit))  # It cannot overflow.
    return (1 if logit >= 0 else small) / (1 + small)

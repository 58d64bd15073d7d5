"""What an embedder or a reranker tells of itself."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response

from arriero import __version__
from arriero.api.http.bodies import Body
from arriero.api.http.responses import json_response
from arriero.api.limits import MAX_POOLED_INPUTS
from arriero.api.pooling.context import PoolingContext
from arriero.api.pooling.model import PoolingModel

router = APIRouter()
BODIES: dict[str, type[Body]] = {}

_STARTED = int(time.time())


@router.get("/v1/models", tags=["OpenAI"])
async def models(request: Request) -> Response:
    """Lists the one model that is served."""
    return json_response({"object": "list", "data": [_card(PoolingContext.of(request).model)]})


@router.get("/v1/models/{name:path}", include_in_schema=False)
async def retrieve_model(request: Request) -> Response:
    return json_response(_card(PoolingContext.of(request).model))


def _card(model: PoolingModel) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "arriero",
        "max_model_len": model.limits.max_input_tokens,
        "task": model.task,
    }


@router.get("/info", tags=["Text Embeddings Inference"])
async def info(request: Request) -> Response:
    """The model, its prompts, and the limits that are in force."""
    model = PoolingContext.of(request).model
    config, engine = model.config, model.engine
    model_type: dict[str, Any] = {"embedding": {"pooling": "+".join(config.modes)}}
    if model.task == "rerank":
        model_type = {"reranker": {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}}
    return json_response(
        {
            "model_id": model.name,
            "model_sha": model.revision,
            "model_dtype": engine.description.dtype,
            "model_type": model_type,
            "max_concurrent_requests": model.limits.max_concurrent_requests,
            "max_input_length": model.limits.max_input_tokens,
            "max_batch_tokens": engine.capacity.step_tokens,
            "max_batch_requests": engine.capacity.step_inputs,
            "max_client_batch_size": MAX_POOLED_INPUTS,
            "auto_truncate": False,
            "tokenization_workers": 1,
            "version": __version__,
            "sha": None,
            "docker_label": None,
            # Text Embeddings Inference does not have the rest.
            "task": model.task,
            "max_input_tokens": model.limits.max_input_tokens,
            "dimensions": config.dimensions,
            "normalize": config.normalize,
            "prompts": dict(config.prompts),
            "default_prompt_name": config.default_prompt,
            "backend": engine.description.backend,
            "model_device_type": engine.description.device,
        }
    )

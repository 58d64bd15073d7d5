"""An embedder's routes: OpenAI's and Text Embeddings Inference's."""

import pydantic_core
from fastapi import APIRouter, Request, Response

from arriero.api.http.bodies import Body
from arriero.api.pooling.context import PoolingContext
from arriero.api.pooling.errors import PoolingRequestError, TooManyInputsError
from arriero.api.pooling.inputs import InputOptions, check_count
from arriero.api.pooling.model import PoolingModel
from arriero.api.pooling.options import tei_options, vllm_options
from arriero.api.pooling.schema import EmbedBody, EmbeddingsBody, Inputs
from arriero.api.pooling.vectors import VectorFormat, write_vectors
from arriero.model.pooling.config import Encoding

router = APIRouter()

BODIES: dict[str, type[Body]] = {
    "/v1/embeddings": EmbeddingsBody,
    "/embed": EmbedBody,
    "/": EmbedBody,
}

_OPENAI_ITEM = b'{"object":"embedding","index":%(index)d,"embedding":%(vector)b}'
_FLOAT32_BYTES = 4


@router.post("/v1/embeddings", tags=["OpenAI"])
async def embeddings(request: Request) -> Response:
    """Embeds texts or token ids."""
    context = PoolingContext.of(request)
    context.admit()
    model, body = context.model, await context.parsed(EmbeddingsBody)
    normalize = model.config.normalize if body.normalize is None else body.normalize
    dimensions = _dimensions(model, body.dimensions)
    form = VectorFormat(dimensions, normalize, body.encoding_format == "base64")
    options = vllm_options(model, body, "input", body.input_type)
    _reserve_reply(context, body.input, form, options.field)
    if body.add_special_tokens is False and isinstance(body.input[0], str):
        message = "add_special_tokens can be false only with token ids; leave it out."
        raise PoolingRequestError(message, "add_special_tokens")
    inputs = await _encode(context, body.input, options, body.add_special_tokens)
    vectors = await context.pool(inputs, body.priority)
    usage = {"prompt_tokens": context.tokens, "total_tokens": context.tokens}
    end = b'],"model":%b,"usage":%b}' % tuple(map(pydantic_core.to_json, (model.name, usage)))
    reply = await write_vectors(vectors, form, b'{"object":"list","data":[', _OPENAI_ITEM, end)
    context.memory.release()
    return Response(reply, media_type="application/json")


@router.post("/", tags=["Text Embeddings Inference"])
@router.post("/embed", tags=["Text Embeddings Inference"])
async def embed(request: Request) -> Response:
    """Embeds texts or token ids, and gives a list of vectors."""
    context = PoolingContext.of(request)
    context.admit()
    model, body = context.model, await context.parsed(EmbedBody)
    form = VectorFormat(_dimensions(model, body.dimensions), body.normalize)
    options = tei_options(model, body, "inputs")
    _reserve_reply(context, body.inputs, form, options.field)
    # As in TEI, ids are taken as they are. Its clients send no other model's.
    inputs = await _encode(context, body.inputs, options, add_to_ids=False)
    vectors = await context.pool(inputs, body.priority)
    reply = await write_vectors(vectors, form, b"[", b"%(vector)b", b"]")
    context.memory.release()
    return Response(reply, media_type="application/json")


def _dimensions(model: PoolingModel, asked: int | None) -> int:
    most = model.config.dimensions
    if asked and asked > most:
        message = f"dimensions is {asked}, and the model has {most}; lower it, or leave it out."
        raise PoolingRequestError(message, "dimensions")
    return asked or most


async def _encode(
    context: PoolingContext, inputs: Inputs, options: InputOptions, add_to_ids: bool | None
) -> list[Encoding]:
    encoder = context.model.encoder
    if isinstance(inputs[0], str):
        return await encoder.texts(inputs, options, context.memory)
    if options.prompt and options.names_prompt:
        message = "A prompt cannot be put before token ids; send texts, or name no prompt."
        raise PoolingRequestError(message, options.field)
    return encoder.ids(inputs, options, add_to_ids)


def _reserve_reply(context: PoolingContext, inputs: Inputs, form: VectorFormat, field: str) -> None:
    """A reply can be thousands of times its request's size, so it is charged before any work."""
    check_count(inputs, field)
    each = _FLOAT32_BYTES * context.model.config.dimensions + form.most_bytes
    if len(inputs) > (most := context.memory.room // each):
        raise TooManyInputsError(
            f"The reply for {len(inputs)} inputs would not fit a request's memory; send fewer "
            f"than {most} at a time.",
            field,
        )
    context.memory.reserve(len(inputs) * each)

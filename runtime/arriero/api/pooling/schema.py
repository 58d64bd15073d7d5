"""The request bodies of embedders and rerankers."""

from typing import Annotated, Any, ClassVar, Literal

import pydantic
from pydantic import Field

from arriero.api.http.bodies import Body, max_items

MAX_CHUNKS = 1024  # Of one document.
MAX_RANK_FIELDS = 64


def _as_inputs(value: object) -> object:
    """Checked here, as a union's error would be about the wrong member."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, list):
        kinds = set(map(type, value))
        if kinds == {int}:
            return [value]
        if kinds <= {str}:
            return value
        if kinds == {list} and all(set(map(type, ids)) <= {int} for ids in value):
            return value
    raise ValueError("Give a text, a list of texts, a list of token ids, or a list of such lists")


Inputs = Annotated[
    list[str] | list[list[int]],
    pydantic.PlainValidator(_as_inputs, str | list[str] | list[int] | list[list[int]]),
]
Texts = Annotated[list[str], Field(fail_fast=True)]


class PoolingBody(Body):
    ignored_defaults: ClassVar[dict[str, Any]] = dict.fromkeys(
        ("user", "request_id", "metadata", "cache_salt"), ...
    )

    model: str | None = Field(None, description="Any name selects the one served model")
    prompt_name: str | None = Field(None, description="One of the model's prompts, as in /info")
    priority: int = Field(0, ge=-(1 << 63), lt=1 << 63, description="Lower values are served first")


class VllmTruncation(PoolingBody):
    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, description="Cuts each input to this many tokens. -1: the model's limit"
    )
    truncation_side: Literal["left", "right"] = Field("right", description="The side that is cut")


class TeiTruncation(PoolingBody):
    truncate: bool = Field(False, description="Cuts each input to the model's limit")
    truncation_direction: Literal["left", "right", "Left", "Right"] = Field(
        "right", description="The side that is cut"
    )


class EmbeddingsBody(VllmTruncation):
    ignored_defaults: ClassVar = PoolingBody.ignored_defaults | {
        "embed_dtype": "float32",
        "endianness": ("native", "little"),
    }

    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1, description="Keeps this many leading values")
    normalize: bool | None = Field(None, description="By default, as the model's files say")
    input_type: str | None = Field(None, description="query or document: picks the model's prompt")
    add_special_tokens: bool | None = Field(
        None, description="For token ids that lack them: true adds them, and false does not"
    )


class EmbedBody(TeiTruncation):
    inputs: Inputs
    normalize: bool = True
    dimensions: int | None = Field(None, ge=1, description="Keeps this many leading values")


class CohereRerankBody(VllmTruncation):
    query: str
    documents: Annotated[list[str | dict[str, Any]], Field(fail_fast=True)]
    top_n: int = Field(0, ge=0, description="0: all")
    return_documents: bool = False
    rank_fields: Annotated[list[str], max_items(MAX_RANK_FIELDS)] = Field(
        ["text"], min_length=1, description="The fields of an object to read, in order"
    )
    max_tokens_per_doc: int | None = Field(None, ge=1, description="Cuts each document to this")
    max_chunks_per_doc: int | None = Field(
        None, ge=1, le=MAX_CHUNKS, description="A long document scores as the best of its chunks"
    )


class TeiRerankBody(TeiTruncation):
    query: str
    texts: Texts
    raw_scores: bool = Field(False, description="Gives logits, not their sigmoid")
    return_text: bool = False
    top_n: int = Field(0, ge=0, description="0: all. TEI lacks it, but LiteLLM sends it")

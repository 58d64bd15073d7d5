"""Request bodies. Unlike TGI's, they take temperature 0 and top_p 1."""

from typing import Any

import pydantic
from pydantic import Field

from arriero.api.http.bodies import Body, StopStrings
from arriero.api.http.grammar_spec import GrammarSpec
from arriero.api.limits import MAX_TOP_TOKENS
from arriero.engine.request import MAX_CACHE_SALT
from arriero.errors import RequestError

MAX_BEST_OF = 8


class Parameters(Body):
    do_sample: bool = False
    temperature: float | None = Field(None, ge=0, le=1000)
    top_k: int | None = Field(None, gt=0)
    top_p: float | None = Field(None, gt=0, le=1)
    typical_p: float | None = Field(None, gt=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    max_new_tokens: int | None = Field(None, gt=0)
    stop: StopStrings = []
    truncate: int | None = Field(None, gt=0, description="Keeps the end of the prompt")
    seed: int | None = Field(None, ge=0, lt=1 << 64)
    best_of: int = Field(1, ge=1, le=MAX_BEST_OF)
    top_n_tokens: int = Field(0, ge=0, le=MAX_TOP_TOKENS)
    return_full_text: bool | None = None
    details: bool = False
    decoder_input_details: bool = False
    watermark: bool = False
    grammar: GrammarSpec = GrammarSpec(type="text")
    cache_salt: str | None = Field(None, min_length=1, max_length=MAX_CACHE_SALT)
    adapter_id: str | None = Field(None, description="An adapter's name. tgi is the model itself")


class TokenizeBody(Body):
    # Clients of the hosted Inference API add keys such as `options`, which TGI ignores too.
    model_config = pydantic.ConfigDict(extra="ignore")

    inputs: str

    @pydantic.model_validator(mode="before")
    @classmethod
    def _reject_misplaced(cls, data: Any) -> Any:
        for name in Parameters.model_fields:
            if isinstance(data, dict) and data.get(name) is not None:
                raise RequestError(f"{name} belongs in parameters; move it there.", name)
        return data


class GenerateBody(TokenizeBody):
    inputs: str = Field(min_length=1)
    parameters: Parameters = Parameters(do_sample=True)  # As in TGI.
    stream: bool = Field(False, description="Used only by POST /")
    model: Any = Field(None, description="With adapters, the default for parameters.adapter_id")

"""The sampling defaults and the output cap that a model ships with."""

from typing import Any

import pydantic

from arriero.errors import ModelError, Setting

_GGUF_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class GenerationConfig(pydantic.BaseModel):
    """The values of generation_config.json. A field is None if the model does not set it."""

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False)

    temperature: float | None = pydantic.Field(None, ge=0)
    top_k: int | None = pydantic.Field(None, ge=-1, lt=1 << 31)
    top_p: float | None = pydantic.Field(None, ge=0, le=1)
    min_p: float | None = pydantic.Field(None, ge=0, le=1)
    repetition_penalty: float | None = pydantic.Field(None, gt=0)
    max_new_tokens: int | None = pydantic.Field(None, gt=0)

    def sampling_defaults(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, exclude={"max_new_tokens"})


def parse_generation_config(raw: dict[str, Any]) -> GenerationConfig:
    try:
        return GenerationConfig.model_validate(raw)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ModelError(
            f"{first['loc'][0]} in the generation config is wrong ({first['msg'].lower()}); "
            "fix it, or pass ",
            Setting("generation_config", "none"),
            ".",
        ) from error


def generation_config_from_gguf(metadata: dict[str, Any]) -> GenerationConfig:
    stored = {name: metadata.get(f"general.sampling.{key}") for name, key in _GGUF_KEYS.items()}
    # The file holds float32, in which 0.6 reads back as 0.60000002.
    return parse_generation_config(
        {name: round(v, 6) if isinstance(v, float) else v for name, v in stored.items()}
    )


def generation_config_to_gguf(config: GenerationConfig) -> dict[str, float | int]:
    values = config.sampling_defaults()
    return {f"general.sampling.{_GGUF_KEYS[name]}": value for name, value in values.items()}

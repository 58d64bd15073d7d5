"""Rotary position embedding (RoPE): its settings, their overrides, and the frequencies."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, cast, get_args

import pydantic

from arriero.errors import ModelError, OptionError, Setting

RopeType = Literal["none", "linear", "yarn", "llama3"]
ROPE_TYPES: tuple[str, ...] = get_args(RopeType)
MAX_POSITIONS = (1 << 31) - 1  # Backends hold positions in an int32.
Positions = Annotated[int, pydantic.Field(gt=0, le=MAX_POSITIONS)]


@dataclass(frozen=True)
class Rope:
    theta: float
    type: RopeType = "none"
    factor: float = 1.0
    original_context: int = 0
    """Positions that the model was trained on before scaling; 0 if it does not say."""
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    attention_factor: float | None = None
    """The YaRN scale on queries and keys; None means the paper's default."""

    def llama3_divisors(self, head_dim: int) -> list[float]:
        """The divisor that `llama3` scaling applies to each of the head_dim / 2 frequencies."""
        low, high = self.low_freq_factor, self.high_freq_factor
        divisors = []
        for index in range(0, head_dim, 2):
            rotations = self.original_context * self.theta ** (-index / head_dim) / math.tau
            smooth = min(1.0, max(0.0, (rotations - low) / (high - low)))
            divisors.append(1 / (smooth + (1 - smooth) / self.factor))
        return divisors

    def frequencies(self, head_dim: int) -> list[float]:
        """The head_dim / 2 inverse frequencies (`inv_freq`), in radians per position."""
        unscaled = [self.theta ** (-index / head_dim) for index in range(0, head_dim, 2)]
        if self.type == "llama3":
            divisors = self.llama3_divisors(head_dim)
        else:
            yarn = self.type == "yarn"
            divisors = self._yarn_divisors(head_dim) if yarn else [self.factor] * len(unscaled)
        return [frequency / divisor for frequency, divisor in zip(unscaled, divisors, strict=True)]

    def _yarn_divisors(self, head_dim: int) -> list[float]:
        def correction_dim(rotations: int) -> float:
            period = self.original_context / (rotations * math.tau)
            return head_dim * math.log(period) / (2 * math.log(self.theta))

        low = max(math.floor(correction_dim(32)), 0)
        high = min(math.ceil(correction_dim(1)), head_dim - 1)
        ramp = (min(1, max(0, (n - low) / (high - low or 0.001))) for n in range(head_dim // 2))
        return [1 / (1 - scaled + scaled / self.factor) for scaled in ramp]

    @property
    def attention_scale(self) -> float:
        """The factor that queries and keys are multiplied by."""
        if self.type != "yarn":
            return 1.0
        return self.attention_factor or 1 + 0.1 * math.log(self.factor)

    def context_length(self, declared: int) -> int:
        """The positions that the model can use, given what its config declares."""
        if self.type == "yarn":
            # Qwen's instructions add yarn and leave max_position_embeddings as it was.
            return max(declared, int(self.original_context * self.factor))
        return declared


@dataclass(frozen=True)
class RopeOverride:
    """The user's rope_scaling and rope_factor options, which replace the model's settings."""

    type: str | None = None
    factor: float | None = None

    @classmethod
    def of(cls, scaling: str | None, factor: float | None) -> "RopeOverride":
        return cls(scaling.strip().lower() if scaling else None, factor)

    def __post_init__(self) -> None:
        if self.type is not None and self.type not in ROPE_TYPES:
            raise OptionError(
                f"RoPE scaling {self.type!r} is not supported; use one of {', '.join(ROPE_TYPES)}."
            )
        if self.factor is not None and not 1 <= self.factor <= 1024:
            raise OptionError(
                Setting("rope_factor"), f" is {self.factor}; give a number from 1 to 1024."
            )
        if self.type == "none" and self.factor not in (None, 1):
            raise OptionError(
                Setting("rope_factor"),
                " has no effect with ",
                Setting("rope_scaling", "none"),
                "; drop one.",
            )

    def __bool__(self) -> bool:
        return self.type is not None or self.factor is not None

    def apply(self, rope: Rope, context: int) -> tuple[Rope, int]:
        """The settings and the context length that replace the model's own."""
        if not self:
            return rope, context
        kind = cast(RopeType, self.type or (rope.type if rope.type != "none" else "linear"))
        if self.factor is None and kind not in ("none", rope.type):
            raise OptionError(
                Setting("rope_scaling", kind), " needs a factor; add ", Setting("rope_factor"), "."
            )
        factor = 1.0 if kind == "none" else self.factor or rope.factor
        original = rope.original_context or int(context / rope.factor)
        base = rope if kind == rope.type else Rope(rope.theta)
        changed = replace(base, type=kind, factor=factor, original_context=original)
        # Llama 3.1's context is not its original length times its factor, so it never shrinks.
        return changed, max(int(original * factor), context if kind == rope.type == "llama3" else 0)


class _RopeScalingJson(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(allow_inf_nan=False)

    rope_theta: float | None = pydantic.Field(None, gt=1, lt=1e38)  # Stored as a float32.
    factor: float | None = pydantic.Field(None, ge=1, le=1024)
    original_max_position_embeddings: Positions | None = None
    low_freq_factor: pydantic.PositiveFloat = 1.0
    high_freq_factor: pydantic.PositiveFloat = 4.0
    attention_factor: float | None = pydantic.Field(None, gt=0, le=1024)


# Keys that change the result, each with the only value that all backends support.
_REQUIRED_VALUES = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "mscale": None,
    "mscale_all_dim": None,
    "partial_rotary_factor": 1,
}


def rope_from_config(
    settings: dict[str, Any], context: int, override: RopeOverride
) -> tuple[Rope, int]:
    """`settings` is config.json's rope_scaling, or else its rope_parameters."""
    if any(isinstance(value, dict) for value in settings.values()):
        raise ModelError("RoPE settings that differ by layer are not supported; give all the same.")
    scaling = _RopeScalingJson.model_validate(settings)
    theta = scaling.rope_theta or 10000.0
    kind = str(settings.get("rope_type") or settings.get("type") or "none").lower()
    if kind in ("default", "none") or (kind not in ROPE_TYPES and override.type):
        return override.apply(Rope(theta), context)
    if kind not in ROPE_TYPES:
        raise ModelError(
            f"RoPE scaling {kind!r} in config.json is not supported; replace it with ",
            Setting("rope_scaling"),
            f" ({', '.join(ROPE_TYPES)}).",
        )
    for key, value in _REQUIRED_VALUES.items():
        if settings.get(key) not in (None, value):
            raise ModelError(f"The RoPE setting {key}={settings[key]} is not supported; remove it.")
    original = scaling.original_max_position_embeddings
    if scaling.factor is None:
        raise ModelError(f"RoPE scaling {kind!r} in config.json has no factor; add one.")
    if scaling.high_freq_factor <= scaling.low_freq_factor:
        raise ModelError("high_freq_factor must exceed low_freq_factor; fix config.json.")
    rope = Rope(
        theta,
        cast(RopeType, kind),
        scaling.factor,
        original or (0 if kind == "linear" else context),
        scaling.low_freq_factor,
        scaling.high_freq_factor,
        scaling.attention_factor,
    )
    return override.apply(rope, rope.context_length(context))

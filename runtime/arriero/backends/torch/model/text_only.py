"""What it takes to load the language model of a multimodal checkpoint as a causal LM."""

import functools
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import conversion_mapping
from transformers.modeling_outputs import CausalLMOutput

# transformers has these decoders only inside a multimodal model, whose `model_type` comes second.
HEADLESS = {
    "glm4v_moe_text": ("Glm4vMoeTextModel", "glm4v_moe"),
    "glm4v_text": ("Glm4vTextModel", "glm4v"),
    "step3p5": ("Step3p7TextModel", "step3p7"),
}
UNMAPPED = {"mistral4": "Mistral4ForCausalLM"}
"""Causal LMs that transformers' Auto classes leave out."""


def causal_lm_class(config: Any) -> Any:
    if config.model_type in HEADLESS:
        return _with_head(config.model_type)
    if config.model_type in UNMAPPED:
        return getattr(transformers, UNMAPPED[config.model_type])
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


@functools.cache
def _with_head(family: str) -> Any:
    name, whole = HEADLESS[family]
    decoder = getattr(transformers, name)
    base: Any = decoder.__base__

    class TextOnlyForCausalLM(base):  # type: ignore[misc]
        config_class = decoder.config_class
        _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}
        _tp_plan = {"lm_head": "colwise_gather_output"}

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.model = decoder(config)
            self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
            self.post_init()

        def forward(
            self, input_ids: Tensor, logits_to_keep: int | Tensor = 0, **kwargs: Any
        ) -> CausalLMOutput:
            hidden = self.model(input_ids, **kwargs).last_hidden_state
            is_count = isinstance(logits_to_keep, int)
            kept = slice(-logits_to_keep, None) if is_count else logits_to_keep
            return CausalLMOutput(logits=self.lm_head(hidden[:, kept]))

    # transformers reads a class's module to learn if its attention and experts can be replaced.
    TextOnlyForCausalLM.__module__ = decoder.__module__
    # The anchored patterns move the decoder into the multimodal model.
    conversions = conversion_mapping.get_checkpoint_conversion_mapping(whole) or []
    inner = [each for each in conversions if not each.source_patterns[0].startswith("^")]
    conversion_mapping.register_checkpoint_conversion_mapping(family, inner, overwrite=True)
    return TextOnlyForCausalLM


class Transposed:
    """A lazy [experts, rows, columns] tensor, of one that is stored [experts, columns, rows]."""

    def __init__(self, stored: Any) -> None:
        self.stored = stored

    def get_shape(self) -> list[int]:
        experts, columns, rows = self.stored.get_shape()
        return [experts, rows, columns]

    def __getitem__(self, index: Any) -> Tensor:
        parts = () if index is ... else index if isinstance(index, tuple) else (index,)
        experts, rows, columns = [*parts, *[slice(None)] * (3 - len(parts))][:3]
        stored: Tensor = self.stored[experts, columns, rows]
        return stored.mT.contiguous()


def with_experts_transposed(tensors: dict[str, Any], config: Any) -> dict[str, Any]:
    """Qwen3-VL-MoE is published with each expert's inputs first, and saved with them last."""
    tensors = dict(tensors)
    for name in [name for name in tensors if name.endswith(".experts.gate_up_proj")]:
        pair = (name, name.replace("gate_up_proj", "down_proj"))
        hidden, inner = config.hidden_size, config.moe_intermediate_size
        # Either matrix may be square, but not both.
        shapes = [list(tensors[each].get_shape()[1:]) for each in pair if each in tensors]
        if shapes == [[hidden, 2 * inner], [inner, hidden]]:
            tensors |= {each: Transposed(tensors[each]) for each in pair}
    return tensors

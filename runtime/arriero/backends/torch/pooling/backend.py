"""Implements `PoolingBackend` on a transformers model."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from arriero.backends.contract import Description
from arriero.backends.pooling.contract import PoolingCapacity
from arriero.backends.torch.devices.base import Device
from arriero.backends.torch.pooling.grouping import group_by_length
from arriero.backends.torch.pooling.pooler import head_on, pool
from arriero.model.pooling.config import Encoding, PoolingMode
from arriero.model.pooling.weights import Dense

# What one more call costs, in tokens: on a CPU a pass over the weights, on a GPU the launches.
_CALL_TOKENS = {"cpu": 24, "gpu": 2048}


class TorchPooling:
    def __init__(
        self,
        model: Any,
        modes: Sequence[PoolingMode],
        head: Sequence[Dense] | None,
        device: Device,
        capacity: PoolingCapacity,
        weight_type: str,
    ) -> None:
        """With no `head`, the model is a classifier, and its logits are the result."""
        self.capacity = capacity
        self.description = Description("torch", device.kind, weight_type)
        self._model = model
        self._modes = modes
        self._head = None if head is None else head_on(device.target, head)
        self._device = device
        padding = getattr(model.config, "pad_token_id", None)
        self._padding = padding if padding in range(model.config.vocab_size) else 0
        # A decoder's classifier finds each input's last token by the padding.
        self.pads = head is not None or self._padding == padding
        """If not, each input runs alone."""

    @torch.inference_mode()
    def pool(self, inputs: Sequence[Encoding]) -> list["array[float]"]:
        lengths = [len(each.tokens) for each in inputs]
        step_tokens = self.capacity.step_tokens if self.pads else 0
        groups = group_by_length(lengths, step_tokens, _CALL_TOKENS[self._device.kind])
        results = torch.cat([self._run([inputs[number] for number in group]) for group in groups])
        rows = results.cpu().numpy()[np.argsort(np.concatenate(groups))]
        return [array("f", row.tobytes()) for row in rows]

    def _run(self, group: Sequence[Encoding]) -> Tensor:
        """Pads on the right, which leaves every token's position as it is alone."""
        lengths = np.array([len(each.tokens) for each in group])
        positions, send = np.arange(lengths.max()), self._device.send
        real = positions < lengths[:, None]
        tokens = np.full(real.shape, self._padding)
        tokens[real] = np.concatenate([each.tokens for each in group])
        # Even with no padding: without a mask, some models take their padding token for padding.
        arguments = {"input_ids": tokens, "attention_mask": real.astype(np.int64)}
        if any(each.first_segment is not None for each in group):
            seconds = [
                len(positions) if e.first_segment is None else e.first_segment for e in group
            ]
            arguments["token_type_ids"] = (real & (positions >= np.c_[seconds])).astype(np.int64)
        output = self._model(**{name: send(values) for name, values in arguments.items()})
        if self._head is None:
            logits: Tensor = output.logits
            return logits.float()
        first, end = send(np.minimum([e.unpooled for e in group], lengths - 1)), send(lengths)
        pooled = [pool(output.last_hidden_state, first, end, mode) for mode in self._modes]
        result: Tensor = self._head(torch.cat(pooled, 1))
        return result

    def close(self) -> None:
        self._model = self._head = None

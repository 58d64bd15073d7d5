"""Copies a model out of its mapped files, so that changing or deleting them cannot affect it."""

from typing import Any

import torch

from arriero.backends.torch.model.fusion import local


@torch.no_grad()
def unmap(model: Any) -> None:
    """Copies the tensors that are still views of a safetensors file, which is then unmapped."""
    for tensor in map(local, (*model.parameters(), *model.buffers())):
        # Only memory that torch did not allocate itself cannot be resized.
        if tensor.is_cpu and not tensor.is_mkldnn and not tensor.untyped_storage().resizable():
            tensor.data = tensor.clone()

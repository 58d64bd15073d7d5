"""Holds LoRA adapters in float16, laid out as `Lora` in csrc/arriero.h says."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from arriero.backends.native import arena, library
from arriero.errors import ModelError
from arriero.model.adapters.adapter import Adapter, LoraModule
from arriero.model.conversion.tensors import permute_qk


@dataclass(frozen=True)
class Target:
    """A matrix of the program that an adapter may change."""

    part: int
    """Its number, as in `Linear.first_part`."""
    inputs: int
    outputs: int
    permuted_head_dim: int
    """The head size, if its rows are in the order of GGUF's llama. Otherwise 0."""


class PackedAdapters:
    def __init__(self, targets: Mapping[str, Target], parts: int, panel_rows: int) -> None:
        """`targets` are by module name. `parts` counts all matrices of the program."""
        self._targets, self._parts, self._panel_rows = targets, parts, panel_rows
        self._loaded: dict[int, tuple[ctypes.Array[library.Lora], NDArray[np.float16]]] = {}

    def address(self, adapter_id: int) -> int:
        """For `LoraRun.parts`."""
        return ctypes.addressof(self._loaded[adapter_id][0])

    def add(self, adapter_id: int, adapter: Adapter) -> None:
        # In the order of use, so that each matrix's prefetches run on into the next.
        modules = sorted(adapter.modules, key=lambda module: self._target(module).part)
        sizes = np.array([self._sizes(module) for module in modules]).T  # All of A, then all of B.
        try:  # A mapping of its own, which removal gives back to the system.
            memory = arena.mapped(2 * int(sizes.sum()), huge_pages=True).view(np.float16)
        except OSError as error:
            raise ModelError("There is no memory for the adapter; allow more memory.") from error
        pieces = np.split(memory, sizes.cumsum()[:-1])
        table = (library.Lora * self._parts)()
        for module, a, b in zip(modules, pieces, pieces[len(modules) :], strict=False):
            self._pack(adapter, module, a, b)
            part = self._target(module).part
            table[part] = library.Lora(a.ctypes.data, b.ctypes.data, module.rank)
        self._loaded[adapter_id] = table, memory

    def remove(self, adapter_id: int) -> None:
        del self._loaded[adapter_id]

    def _target(self, module: LoraModule) -> Target:
        target = self._targets.get(module.name)
        if not target or (target.inputs, target.outputs) != (module.inputs, module.outputs):
            raise ModelError(
                f"The model has no linear layer {module.name} with {module.inputs} inputs and "
                f"{module.outputs} outputs; use an adapter that was trained on this model."
            )
        return target

    def _sizes(self, module: LoraModule) -> tuple[int, int]:
        inputs = module.inputs + -module.inputs % library.GROUP
        outputs = module.outputs + -module.outputs % self._panel_rows
        return module.rank * inputs, module.rank * outputs

    def _pack(
        self, adapter: Adapter, module: LoraModule, a: NDArray[np.float16], b: NDArray[np.float16]
    ) -> None:
        own_a, own_b = map(np.asarray, adapter.read(module))
        a.reshape(module.rank, -1)[:, : module.inputs] = own_a
        if head_dim := self._target(module).permuted_head_dim:
            own_b = permute_qk(own_b, head_dim)
        rows = self._panel_rows
        panels = np.pad(own_b, ((0, -module.outputs % rows), (0, 0))).reshape(-1, rows, module.rank)
        b.reshape(-1, module.rank, rows)[:] = panels.swapaxes(1, 2)

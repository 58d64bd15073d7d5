"""Builds the list of operations that the C library runs for each step.

The kernels trust their arguments, so every shape is checked here.
"""

import ctypes
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from arriero.backends.native import library
from arriero.backends.native.arena import Arena
from arriero.backends.native.library import Matrix, Norm, Tensor


class KvCache:
    """Laid out as `Attention` in csrc/arriero.h says. Pages take memory once they are used."""

    def __init__(self, pages: int, layers: int | None, kv_heads: int, head_dim: int) -> None:
        """Without `layers`, each layer overwrites the one before. Steps must hold whole inputs."""
        self.layers, self.kv_heads, self.head_dim = layers, kv_heads, head_dim
        self._layer_values = kv_heads * library.EXTENT_PAGES * 2 * library.PAGE_TOKENS * head_dim
        self.extent_stride = (layers or 1) * self._layer_values
        values = -(-pages // library.EXTENT_PAGES) * self.extent_stride + library.CACHE_SLACK
        self._memory = Arena(huge_pages=True).take(2 * values)

    def address(self, layer: int) -> int:
        if self.layers is None:
            return self._memory.ctypes.data
        _require(0 <= layer < self.layers)
        return self._memory.ctypes.data + 2 * layer * self._layer_values


class Program:
    """A tensor has one row for each of the step's tokens, until `select_outputs`."""

    def __init__(self, step_tokens: int, step_outputs: int, wide_inputs: bool = False) -> None:
        """With `wide_inputs`, Q8_0 matrices get their inputs in 16 bits, and not in 8."""
        self.step_tokens, self.step_outputs = step_tokens, step_outputs
        self.logits: NDArray[np.float32]
        """[step_outputs, vocabulary], once `sample` has been added."""
        self.parts: list[Matrix] = []
        """The matrices of all linear layers, in order."""
        self._arena = Arena(huge_pages=False)  # Most steps touch only the first rows.
        self._wide_inputs = wide_inputs
        self._has_selected = False
        self._arrays: dict[int, NDArray[np.float32]] = {}
        self._operations: list[ctypes.Structure] = []

    def ops(self) -> ctypes.Array[library.Op]:
        kinds = library.OP_KINDS
        ops = [library.Op(kinds.index(type(op)), ctypes.addressof(op)) for op in self._operations]
        return (library.Op * len(ops))(*ops)

    def tensor(self, width: int) -> Tensor:
        stride = width + -width % library.GROUP + library.ROW_SLACK
        rows = self.step_outputs if self._has_selected else self.step_tokens
        array = self._arena.take(4 * rows * stride).view(np.float32).reshape(-1, stride)
        self._arrays[array.ctypes.data] = array[:, :width]
        return Tensor(array.ctypes.data, width, stride)

    def array(self, tensor: Tensor) -> NDArray[np.float32]:
        """A view of the tensor as [rows, width]."""
        return self._arrays[tensor.data]

    def embed(self, table: Matrix, output: Tensor) -> None:
        _require(table.columns == output.width)
        self._operations.append(library.Embed(table, output))

    def add_rows(self, table: Matrix, output: Tensor) -> NDArray[np.int32]:
        """Adds a row of the table to each token's. Before a step, number them in the result."""
        _require(table.columns == output.width)
        ids = self._arena.take(4 * self.step_tokens).view(np.int32)
        self._operations.append(library.Embed(table, output, ids.ctypes.data))
        return ids

    def linear(self, x: Tensor, norm: Norm | None, *parts: tuple[Matrix, Tensor]) -> None:
        """Sets each part's tensor to its matrix times x, after the norm if there is one."""
        self._linear(library.LINEAR_STORE, x, norm, parts)

    def add_linear(self, x: Tensor, matrix: Matrix, output: Tensor) -> None:
        self._linear(library.LINEAR_ADD, x, None, [(matrix, output)])

    def swiglu(self, x: Tensor, norm: Norm, gate: Matrix, up: Matrix, output: Tensor) -> None:
        self._linear(library.LINEAR_SWIGLU, x, norm, [(gate, output), (up, output)])

    def gelu(self, x: Tensor, matrix: Matrix, output: Tensor, form: Literal["erf", "tanh"]) -> None:
        mode = library.LINEAR_GELU_ERF if form == "erf" else library.LINEAR_GELU_TANH
        self._linear(mode, x, None, [(matrix, output)])

    def _linear(
        self, mode: int, x: Tensor, norm: Norm | None, parts: Sequence[tuple[Matrix, Tensor]]
    ) -> None:
        _require(all((m.rows, m.columns) == (output.width, x.width) for m, output in parts))
        matrices, outputs = zip(*parts, strict=True)
        linear = library.Linear(x, norm or Norm(), mode, len(parts), matrices, outputs)
        linear.first_part, linear.wide_input = len(self.parts), self._wide_inputs
        self._operations.append(linear)
        self.parts += matrices

    def head_norm(self, heads: Tensor, norm: Norm, head_dim: int) -> None:
        _require(heads.width % head_dim == 0)
        self._operations.append(library.HeadNorm(heads, norm, head_dim))

    def layer_norm(self, rows: Tensor, norm: Norm, bias: int) -> None:
        self._operations.append(library.LayerNorm(rows, norm.weight, bias, norm.epsilon))

    def angles(self, frequencies: Sequence[float], scale: float) -> Tensor:
        """RoPE's cosines and sines at each token's position, for all layers to share."""
        stored = self._arena.take(8 * len(frequencies)).view(np.float64)
        stored[:] = frequencies
        output = self.tensor(2 * len(frequencies))
        self._operations.append(library.Angles(stored.ctypes.data, output, scale))
        return output

    def rope(self, queries: Tensor, keys: Tensor, angles: Tensor, interleaved: bool) -> None:
        _require(queries.width % angles.width == keys.width % angles.width == 0)
        self._operations.append(library.Rope(queries, keys, angles, interleaved))

    def attention(
        self,
        qkv: Sequence[Tensor],
        output: Tensor,
        cache: KvCache,
        layer: int,
        window: int | None,
        bidirectional: bool = False,
    ) -> None:
        (queries, keys, values), size = qkv, cache.head_dim
        _require(not self._has_selected and not (bidirectional and window))
        _require(keys.width == values.width == cache.kv_heads * size)
        _require(queries.width == output.width and queries.width % keys.width == 0)
        where = cache.address(layer), cache.extent_stride
        self._operations.append(
            library.Attention(*qkv, output, *where, size, window or 0, size**-0.5, bidirectional)
        )

    def select_outputs(self, first: Tensor, second: Tensor) -> None:
        """Keeps the rows whose results are wanted. Only these two tensors stay valid."""
        self._operations.append(library.SelectOutputs((first, second)))
        self._has_selected = True

    def sample(self, logits: Tensor) -> None:
        self.logits = self.array(logits)
        self._operations.append(library.Sample(logits))


def _require(shapes_agree: bool) -> None:
    if not shapes_agree:
        raise ValueError("The shapes of an operation's arguments do not agree.")

"""Reads a model's tensors into memory, packed for the kernels. No file is needed afterwards."""

import abc
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from arriero.backends.native import library
from arriero.backends.native.arena import Arena
from arriero.backends.native.library import Matrix, Norm
from arriero.errors import ModelError
from arriero.model.formats.gguf_header import GgufTensor
from arriero.model.sources.folder import reading
from arriero.model.weights import GgufWeights
from arriero.units import MIB

_READ_BYTES = MIB  # Each thread holds about this much of the file at a time.


class PackedWeights(abc.ABC):
    """Takes transformers' names for modules. The source has checked their shapes."""

    permutes_qk: bool
    """Whether the rows of q_proj and k_proj are in the order of GGUF's llama."""

    def __init__(
        self, kernels: int, shapes: Mapping[str, tuple[int, ...]], norm_eps: float
    ) -> None:
        self._kernels, self._shapes, self._norm_eps = kernels, shapes, norm_eps
        self.panel_rows: int = library.functions().arriero_panel_rows(kernels)
        self.matrices: dict[str, Matrix] = {}
        self._arena = Arena(huge_pages=True)
        self._unread: list[Callable[[], None]] = []

    def norm(self, module: str) -> Norm:
        return Norm(self._vector(f"{module}.weight"), self._norm_eps)

    def layer_norm(self, module: str) -> tuple[Norm, int]:
        """With the address of its bias."""
        return self.norm(module), self._vector(f"{module}.bias")

    def matrix(self, module: str) -> Matrix:
        """Reserves the memory, which `read` fills."""
        if module not in self.matrices:
            self.matrices[module] = matrix = self._reserve(f"{module}.weight")
            if f"{module}.bias" in self._shapes:
                matrix.bias = self._vector(f"{module}.bias")
        return self.matrices[module]

    def read(self, threads: int) -> None:
        with ThreadPoolExecutor(threads, "weights") as pool:
            list(pool.map(lambda read: read(), self._unread))
        self._unread = []

    @abc.abstractmethod
    def _values(self, name: str) -> NDArray[np.float32]:
        """A norm's weight or a bias, in the order of its matrix's rows."""

    @abc.abstractmethod
    def _reserve(self, name: str) -> Matrix:
        """Also adds what fills the matrix to `_unread`."""

    def _vector(self, name: str) -> int:
        values = self._values(name)
        padded = self._arena.take(4 * (len(values) + -len(values) % library.GROUP))
        padded.view(np.float32)[: len(values)] = values
        return padded.ctypes.data

    def _packed_bytes(self, kind: int, rows: int, columns: int) -> int:
        return int(library.functions().arriero_packed_bytes(self._kernels, kind, rows, columns))

    def _pack(self, data: NDArray[np.uint8], whole: Matrix, first: int, rows: int) -> None:
        """`data` is rows of `whole` as a GGUF stores them. `first` starts a panel."""
        target = whole.data + self._packed_bytes(whole.type, first, whole.columns)
        shape = whole.type, rows, whole.columns
        library.functions().arriero_pack(self._kernels, *shape, data.ctypes.data, target)

    def _reserve_as_stored(self, name: str, path: Path, tensor: GgufTensor) -> Matrix:
        kind, (rows, columns) = gguf.GGMLQuantizationType[tensor.type], tensor.shape
        if not (nbytes := self._packed_bytes(kind, rows, columns)):
            raise ModelError(
                f"The native backend cannot run {name} in {tensor.type} with {columns} columns; "
                "use the llamacpp backend."
            )
        matrix = Matrix(self._arena.take(nbytes).ctypes.data, None, kind, rows, columns)
        row_bytes = tensor.nbytes // rows
        run = max(1, _READ_BYTES // (self.panel_rows * row_bytes)) * self.panel_rows

        def read_run(first: int, count: int) -> None:
            offset = tensor.offset + first * row_bytes
            with reading(path):
                data = np.fromfile(path, np.uint8, count * row_bytes, offset=offset)
            if len(data) < count * row_bytes:
                raise ModelError(f"{path} is truncated; download or copy it again.")
            self._pack(data, matrix, first, count)

        self._unread += [partial(read_run, n, min(run, rows - n)) for n in range(0, rows, run)]
        return matrix


class PackedGguf(PackedWeights):
    """A generative model's weights, each in the type that its GGUF has."""

    def __init__(self, source: GgufWeights, kernels: int) -> None:
        super().__init__(kernels, source.config.tensor_shapes(), source.config.norm_eps)
        self._source = source
        self.permutes_qk = source.config.family == "llama"

    def _values(self, name: str) -> NDArray[np.float32]:
        return self._source.vector(name)

    def _reserve(self, name: str) -> Matrix:
        return self._reserve_as_stored(name, self._source.path(name), self._source.stored(name))

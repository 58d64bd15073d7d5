"""Reads a GGUF's tensors into memory, packed for the kernels. The file is not needed afterwards."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from arriero.backends.native import library
from arriero.backends.native.arena import Arena
from arriero.errors import ModelError
from arriero.model.sources.folder import reading
from arriero.model.weights import GgufWeights
from arriero.units import MIB

_READ_BYTES = MIB  # Each thread holds about this much of the file at a time.


class PackedWeights:
    """Takes transformers' names for modules. `GgufWeights` has checked their shapes."""

    def __init__(self, source: GgufWeights, kernels: int) -> None:
        self._source = source
        self._kernels = kernels
        self._arena = Arena(huge_pages=True)
        self._matrices: dict[str, library.Matrix] = {}
        self._unread: list[tuple[Path, int, int, library.Matrix]] = []
        """Runs of rows: the file, an offset and a size in it, and where they go."""

    def norm(self, module: str) -> library.Norm:
        return library.Norm(self._vector(f"{module}.weight"), self._source.config.norm_eps)

    def matrix(self, module: str) -> library.Matrix:
        """Reserves the memory, which `read` fills."""
        if module not in self._matrices:
            self._matrices[module] = matrix = self._reserve(f"{module}.weight")
            if module.rpartition(".")[2] in self._source.config.biased:
                matrix.bias = self._vector(f"{module}.bias")
        return self._matrices[module]

    @property
    def matrices(self) -> Mapping[str, library.Matrix]:
        return self._matrices

    def read(self, threads: int) -> None:
        with ThreadPoolExecutor(threads, "weights") as pool:
            list(pool.map(lambda run: self._read_run(*run), self._unread))
        self._unread = []

    def _vector(self, name: str) -> int:
        values = self._source.vector(name)
        padded = self._arena.take(4 * (len(values) + -len(values) % library.GROUP))
        padded.view(np.float32)[: len(values)] = values
        return padded.ctypes.data

    def _reserve(self, name: str) -> library.Matrix:
        tensor, functions = self._source.stored(name), library.functions()
        kind, (rows, columns) = gguf.GGMLQuantizationType[tensor.type], tensor.shape

        def packed_bytes(count: int) -> int:
            return int(functions.arriero_packed_bytes(self._kernels, kind, count, columns))

        if not packed_bytes(rows):
            raise ModelError(
                f"The native backend cannot run {name} in {tensor.type} with {columns} columns; "
                "use the llamacpp backend."
            )
        start, path = self._arena.take(packed_bytes(rows)).ctypes.data, self._source.path(name)
        row_bytes, panel = tensor.nbytes // rows, functions.arriero_panel_rows(self._kernels)
        run = max(1, _READ_BYTES // (panel * row_bytes)) * panel
        for first in range(0, rows, run):
            count = min(run, rows - first)
            target = library.Matrix(start + packed_bytes(first), None, kind, count, columns)
            self._unread.append(
                (path, tensor.offset + first * row_bytes, count * row_bytes, target)
            )
        return library.Matrix(start, None, kind, rows, columns)

    def _read_run(self, path: Path, offset: int, nbytes: int, target: library.Matrix) -> None:
        with reading(path):
            data: NDArray[np.uint8] = np.fromfile(path, np.uint8, nbytes, offset=offset)
        if len(data) < nbytes:
            raise ModelError(f"{path} is truncated; download or copy it again.")
        shape = target.type, target.rows, target.columns
        library.functions().arriero_pack(self._kernels, *shape, data.ctypes.data, target.data)

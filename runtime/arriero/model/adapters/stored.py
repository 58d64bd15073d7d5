"""An adapter's files in either format: its headers, and its weights once they are checked."""

import abc
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from arriero.errors import ModelError
from arriero.model.adapters.adapter import Adapter, LoraModule
from arriero.model.adapters.base_model import head_dim_of
from arriero.model.adapters.peft_config import MERGE
from arriero.model.checkpoint import Checkpoint
from arriero.model.formats.gguf_checkpoint import GgufCheckpoint
from arriero.model.sources.base import ModelFiles
from arriero.model.sources.folder import reading
from arriero.model.tokenizer.gguf_tokenizer import chat_templates_from_gguf
from arriero.model.tokenizer.tokenizer_json import chat_templates_in

Matrices = tuple[NDArray[np.float32], NDArray[np.float32]]


class StoredAdapter(abc.ABC):
    """Opening one reads only its headers."""

    is_gguf = False

    def __init__(self, files: ModelFiles, file: str, name: str) -> None:
        self.files, self.file, self.name = files, file, name
        self.label = f"{files.label}/{file}"
        self.modules: list[LoraModule] = []
        self.base_model: str | None = None
        """The base as the adapter names it: a Hub id, or a path where it was trained."""
        self.base_revision: str | None = None

    @property
    def revision(self) -> str | None:
        return self.files.revision

    @property
    def rank(self) -> int:
        return max(module.rank for module in self.modules)

    @abc.abstractmethod
    def check(self, base: Checkpoint) -> None:
        """Raises `ModelError` if the headers show that it was not made for this base."""

    @abc.abstractmethod
    def read(self, path: Path, module: LoraModule, head_dim: int) -> Matrices:
        """As `Adapter.read`, from the downloaded file."""

    def own_chat_template(self, base: Checkpoint) -> str | None:
        """The template that was saved with the adapter, unless it is the base's."""
        own = None if self.is_gguf else chat_templates_in(self.files).get("default")
        if not own:
            return None
        if isinstance(base, GgufCheckpoint):
            bases = chat_templates_from_gguf(base.metadata)
        else:
            bases = chat_templates_in(base.files)
        return own if own.strip() != bases.get("default", "").strip() else None

    def _unsupported_tensor(self, key: str) -> ModelError:
        return ModelError(
            f"{self.label} has the tensor {key[:120]}, but only LoRA of the linear layers "
            f"in a decoder's layers is supported; {MERGE}."
        )

    def fetch(self) -> Path:
        return self.files.fetch(self.file)

    def load(self, base: Checkpoint) -> Adapter:
        """Downloads the weights and reads them all once, so that a backend meets no bad value."""
        self.check(base)
        path = self.fetch()
        head_dim = head_dim_of(base)
        weights = _Weights(self, path, self.files.identity(self.file), head_dim)
        digest, largest = hashlib.sha256(), float(np.finfo(np.float16).max)
        for module in self.modules:
            digest.update(module.name.encode())
            for matrix in weights.read(module):
                if not np.abs(matrix).max() <= largest:  # NaN fails this too.
                    raise ModelError(
                        f"{module.name} in {self.label} has values that are not finite, or too "
                        "large for float16; use an undamaged adapter."
                    )
                digest.update(matrix.data)
        return _Checked(self.modules, self.rank, digest.hexdigest()[:32], self.revision, weights)


@dataclass(frozen=True)
class _Weights:
    stored: StoredAdapter
    path: Path
    file_identity: str
    head_dim: int

    def read(self, module: LoraModule) -> Matrices:
        stored = self.stored
        changed = ModelError(f"{stored.label} changed while it was being loaded; load it again.")
        try:
            with reading(self.path), np.errstate(all="ignore"):
                a, b = stored.read(self.path, module, self.head_dim)
        except ValueError as error:  # The file is now too short.
            raise changed from error
        if stored.files.identity(stored.file) != self.file_identity:
            raise changed
        return np.ascontiguousarray(a), np.ascontiguousarray(b)


@dataclass(frozen=True)
class _Checked:
    modules: Sequence[LoraModule]
    rank: int
    identity: str
    revision: str | None
    weights: _Weights

    def read(self, module: LoraModule) -> tuple[memoryview, memoryview]:
        a, b = self.weights.read(module)
        return a.data, b.data


def module_of(
    label: str, name: str, a: Sequence[int] | None, b: Sequence[int] | None
) -> LoraModule:
    """From the shapes of its two tensors, either of which the file may lack."""
    if not (a and b and len(a) == len(b) == 2 and a[0] == b[1] and all([*a, *b])):
        raise ModelError(
            f"{name[:100]} in {label} is not a pair of matrices of one rank; save it again."
        )
    return LoraModule(name, rank=a[0], inputs=a[1], outputs=b[0])

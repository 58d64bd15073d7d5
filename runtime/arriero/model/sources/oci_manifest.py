"""Finds a model's files in the layers of an OCI artifact."""

import io
import posixpath
import re
import tarfile
from collections.abc import Callable
from typing import Any

import pydantic

from arriero.errors import ModelError
from arriero.model.sources.snapshots import StoredFile
from arriero.model.sources.untrusted import is_safe_name
from arriero.units import MIB

_NAME_ANNOTATIONS = (
    "org.cncf.model.filepath",
    "org.cnai.model.filepath",
    "org.opencontainers.image.title",
)
_GGUF_TYPES = ("application/vnd.docker.ai.gguf.v3", "application/vnd.ollama.image.model")
_UNUSED_TYPES = re.compile(r"\.(docs?|dataset|license|mmproj|projector)\b")
_ADAPTER_TYPES = re.compile(r"\.(lora|adapter)$")
# Verifying a file in an archive reads the rest of that archive.
_MAX_SHARED_TAR_BYTES = 64 * MIB
_HOW_TO_PUSH = "in the model's folder, push it with `oras push REGISTRY/REPO:TAG $(find * -type f)`"

ReadBlob = Callable[[int, int], bytes]


class Descriptor(pydantic.BaseModel):
    media_type: str = pydantic.Field("", alias="mediaType")
    digest: str = pydantic.Field(pattern=r"^sha256:[0-9a-f]{64}$")
    size: int = pydantic.Field(ge=0)
    annotations: dict[str, str] | None = None
    platform: dict[str, Any] | None = None

    @property
    def name(self) -> str | None:
        return next(filter(None, map((self.annotations or {}).get, _NAME_ANNOTATIONS)), None)


class Manifest(pydantic.BaseModel):
    """An image manifest, which has layers, or an index, which has manifests."""

    layers: list[Descriptor] = []
    manifests: list[Descriptor] = []


def parse_manifest(content: bytes, label: str) -> Manifest:
    try:
        return Manifest.model_validate_json(content)
    except pydantic.ValidationError:
        raise ModelError(f"{label} has no valid OCI manifest; {_HOW_TO_PUSH}.") from None


def only_entry(index: Manifest, label: str) -> str:
    """The digest of the model in an index. Weights are the same on every platform."""
    entries = [
        e for e in index.manifests if "vnd.docker.reference.type" not in (e.annotations or {})
    ]
    platforms = {str(entry.platform) for entry in entries if entry.platform}
    if len(entries) == 1 or len(platforms) == len(entries) > 0:
        return entries[0].digest
    raise ModelError(
        f"{label} is an index of several artifacts; name one by its digest, "
        f"such as @{index.manifests[0].digest}."
    )


def files_in(
    manifest: Manifest, label: str, reader_of: Callable[[Descriptor], ReadBlob]
) -> dict[str, StoredFile]:
    layers = [layer for layer in manifest.layers if not _UNUSED_TYPES.search(layer.media_type)]
    ggufs = [layer for layer in layers if layer.media_type in _GGUF_TYPES]
    if len(layers) == 1 and _ADAPTER_TYPES.search(layers[0].media_type):
        return {"adapter.gguf": StoredFile(size=layers[0].size, version=layers[0].digest)}
    files: dict[str, StoredFile] = {}
    for layer in layers:
        kind, whole = layer.media_type, StoredFile(size=layer.size, version=layer.digest)
        if _ADAPTER_TYPES.search(kind):
            raise ModelError(
                f"{label} has a LoRA adapter among its layers; merge it into the weights, or push "
                "it as an artifact of its own."
            )
        if layer in ggufs:  # They may have no names. Parts come in their order.
            part = f"-{ggufs.index(layer) + 1:05}-of-{len(ggufs):05}" if len(ggufs) > 1 else ""
            files[f"model{part}.gguf"] = whole
        elif re.search(r"\.(image\.layer|rootfs\.diff)\.", kind) and not layer.name:
            raise ModelError(f"{label} is a container image and not an artifact; {_HOW_TO_PUSH}.")
        elif kind.endswith(("gzip", "zstd")):
            raise ModelError(f"{label} has compressed layers; {_HOW_TO_PUSH}.")
        # ORAS gives a plain file the type of an image's tar layer.
        elif kind.endswith(".tar") and ".image.layer." not in kind:
            files |= _files_in_tar(layer, label, reader_of(layer))
        elif layer.name:
            files[layer.name] = whole
    files = {posixpath.normpath(name): file for name, file in files.items()}
    if not all(map(is_safe_name, files)):
        raise ModelError(f"{label} has a file whose path leaves its folder; {_HOW_TO_PUSH}.")
    weights = [name for name in files if name.lower().endswith((".safetensors", ".gguf"))]
    if not weights:
        raise ModelError(f"{label} has no safetensors or GGUF weights; {_HOW_TO_PUSH}.")
    # Files that were pushed from outside their folder all have its name in front.
    top = posixpath.commonpath([posixpath.dirname(name) for name in weights])
    top = posixpath.join(top, "")
    return {name.removeprefix(top): file for name, file in files.items() if name.startswith(top)}


def _files_in_tar(layer: Descriptor, label: str, read: ReadBlob) -> dict[str, StoredFile]:
    """Reads only the archive's headers."""
    files: dict[str, StoredFile] = {}
    try:
        with tarfile.open(fileobj=io.BufferedReader(_Blob(read, layer.size)), mode="r:") as archive:
            for member in filter(lambda m: m.isfile() and not m.issparse(), archive):
                if files and layer.size > _MAX_SHARED_TAR_BYTES:
                    raise ModelError(f"{label} has a large layer of many files; {_HOW_TO_PUSH}.")
                files[member.name] = StoredFile(
                    size=member.size,
                    version=layer.digest,
                    offset=member.offset_data,
                    trailing=layer.size - member.offset_data - member.size,
                )
    except tarfile.TarError:
        raise ModelError(f"{label} has a layer that is no plain tar; {_HOW_TO_PUSH}.") from None
    return files


class _Blob(io.RawIOBase):
    def __init__(self, read: ReadBlob, size: int) -> None:
        self._read, self._size, self._position = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._position)
        data = self._read(self._position, length) if length > 0 else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

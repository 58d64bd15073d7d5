"""A model in S3, Google Cloud Storage or Azure Blob Storage: a folder, or a GGUF file."""

import contextlib
import functools
import hashlib
import json
import posixpath
import re
from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass
from io import BufferedReader
from typing import TYPE_CHECKING

from arriero.errors import ModelError, OptionError, Reason, Setting
from arriero.model.cache import Cache
from arriero.model.formats.gguf_names import choose_gguf, is_gguf, part_names
from arriero.model.sources.base import MODULE_FOLDER, is_model_folder
from arriero.model.sources.bucket import Bucket, translating_store_errors
from arriero.model.sources.download import RemoteFiles
from arriero.model.sources.remote_file import Body, RemoteFile
from arriero.model.sources.retry import retrying
from arriero.model.sources.snapshots import Snapshot, Snapshots, StoredFile, key_of
from arriero.model.sources.store_config import StoreConfig
from arriero.model.sources.store_errors import StoreError, objects_changed
from arriero.model.sources.untrusted import is_safe_name
from arriero.units import MIB

if TYPE_CHECKING:
    from obstore import GetOptions, GetResult, ObjectMeta

# What a revision covers. Changing this would void the revisions that clusters have recorded.
_WHOLE_MODEL = ("model.safetensors", "model.safetensors.index.json")
_CHECKPOINT_FILE = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens"
    r"|chat_template|model\.safetensors\.index)\.json|.+\.(safetensors|jinja|py)"
)
# Earlier releases left these out, and also the modules' folders.
_ADDED_FILE = re.compile(
    r"(adapter_config|modules|config_sentence_transformers|sentence_[-a-z]+_config)\.json"
    rf"|{MODULE_FOLDER.pattern}/(config\.json|model\.safetensors)"
)


class ObjectFiles(RemoteFiles):
    def __init__(self, address: str, revision: str | None, cache: Cache) -> None:
        if revision and not re.fullmatch(r"[0-9a-f]{40}", revision):
            raise OptionError(
                Setting("revision"),
                " for a store must be one that `arriero inspect` reported; or leave it out.",
                reason=Reason.REVISION_NOT_FOUND,
            )
        config = StoreConfig(address)
        self._bucket = Bucket(config)
        self._folder, name = posixpath.split(config.path)
        self.gguf_file = name if config.is_file else None
        if not self.gguf_file:
            self._folder = config.path
        self.label = f"{config.root}/{self._folder}".rstrip("/")

        def fetch() -> Snapshot:
            files = self._current()
            # A revision that an earlier release recorded still stands for the files that it saw.
            earlier = {
                name: file for name, file in files.items() if not _ADDED_FILE.fullmatch(name)
            }
            for snapshot in map(_snapshot, (files, earlier)):
                if revision in (None, "", snapshot.revision):
                    return snapshot
            raise objects_changed(config.label, str(revision))

        snapshots = Snapshots(cache.stores, config.location, config.label)
        snapshot = snapshots.resolve(revision or "latest", fetch)
        self.revision = snapshot.revision
        self._cached_at = snapshots.folder_of(snapshot)
        super().__init__({name: self._remote(name, file) for name, file in snapshot.files.items()})

    def identity(self, name: str) -> str:
        return f"{self._cached_at.parent.name}@{self.revision}/{name}"

    def _remote(self, name: str, file: StoredFile) -> RemoteFile:
        label = f"{self.label}/{name}"
        origin = _Object(self._bucket, self._key(name), label, file, self.revision)
        return RemoteFile(origin, label, self._cached_at / name, file.size, verify=origin.matches)

    def _key(self, name: str) -> str:
        return posixpath.join(self._folder, name)

    def _current(self) -> dict[str, StoredFile]:
        if self.gguf_file:
            return {name: self._describe(name) for name in part_names(self.gguf_file)}
        return self._list()

    def _describe(self, name: str) -> StoredFile:
        """It needs no right to list. The refusal of a GET has a reason, unlike that of a HEAD."""
        with _wording_errors(self._bucket, f"{self.label}/{name}"):
            return _stored(_get(self._bucket, self._key(name), {"range": (0, 1)}).meta)

    def _list(self) -> dict[str, StoredFile]:
        files, folders = self._list_folder(self._folder)
        for folder in filter(is_model_folder, folders):
            files |= self._list_folder(self._key(folder))[0]
        if not any(is_gguf(name) or name.endswith(".safetensors") for name in files):
            choices = f", such as {self.label}/{folders[0]}/" if folders else ""
            raise ModelError(
                f"{self.label} has no safetensors or GGUF weights; "
                f"name a model's folder or its .gguf file{choices}.",
                reason=Reason.MODEL_NOT_FOUND,
            )
        return {name: files[name] for name in _used(files.keys(), self.label) if name in files}

    def _list_folder(self, prefix: str) -> tuple[dict[str, StoredFile], list[str]]:
        """One level only, as there may be millions of objects below."""
        with _wording_errors(self._bucket, self.label):
            found = self._bucket.request(lambda store: store.list_with_delimiter(prefix or None))
        named = {meta["path"].removeprefix(self._key("")): meta for meta in found["objects"]}
        # macOS leaves a "._name" file beside each file that it copies to another system.
        files = {
            name: _stored(meta)
            for name, meta in named.items()
            if is_safe_name(name) and not posixpath.basename(name).startswith("._")
        }
        return files, [posixpath.basename(folder) for folder in found["common_prefixes"]]


@dataclass
class _Object:
    """The bytes of one version of an object."""

    bucket: Bucket
    key: str
    label: str
    file: StoredFile
    revision: str

    @contextlib.contextmanager
    def open(self, start: int, end: int | None, version: str | None) -> Iterator[Body]:
        end = self.file.size if end is None else min(end, self.file.size)
        blocks = self._blocks(start, end)
        with contextlib.closing(blocks):
            yield Body(blocks, size=self.file.size, version=self.revision)

    def matches(self, file: BufferedReader) -> bool:
        """Checks a download against the ETag, if that has the form of an MD5."""
        if not re.fullmatch(r"[0-9a-f]{32}", self.file.version):
            return True
        md5 = functools.partial(hashlib.md5, usedforsecurity=False)
        ours = hashlib.file_digest(file, md5).hexdigest()
        return ours == self.file.version or ours == retrying(self._md5, self.label)

    def _md5(self) -> str:
        """With a KMS key an ETag only looks like an MD5, so a second reading has the last word."""
        digest = hashlib.md5(usedforsecurity=False)
        for block in self._blocks(0, self.file.size):
            digest.update(block)
        return digest.hexdigest()

    def _blocks(self, start: int, end: int) -> Generator[bytes, None, None]:
        if start >= end:
            return
        options: GetOptions = {"range": (start, end)}
        if self.file.version:
            options["if_match"] = f'"{self.file.version}"'
        try:
            result = _get(self.bucket, self.key, options)
            if _stored(result.meta) != self.file:  # A store may ignore If-Match.
                raise objects_changed(self.label, self.revision)
            with translating_store_errors():
                yield from map(bytes, result.stream(min_chunk_size=MIB))
        except StoreError as error:
            if error.status in (404, 412, 416):
                raise objects_changed(self.label, self.revision) from None
            raise error.error(self.bucket.config, self.label) from None


def _used(names: Collection[str], label: str) -> list[str]:
    """The files that the model is made of, so that a new README is no new revision."""
    if any(name in names for name in _WHOLE_MODEL) or not any(map(is_gguf, names)):
        return [name for name in names if _is_checkpoint_file(name)]
    return part_names(choose_gguf(names, None, label))


def _is_checkpoint_file(name: str) -> bool:
    in_module = MODULE_FOLDER.fullmatch(posixpath.dirname(name))
    return bool(_ADDED_FILE.fullmatch(name) or (_CHECKPOINT_FILE.fullmatch(name) and not in_module))


def _snapshot(files: dict[str, StoredFile]) -> Snapshot:
    listing = sorted((name, file.size, file.version) for name, file in files.items())
    return Snapshot(revision=key_of(json.dumps(listing)), files=files)


def _get(bucket: Bucket, key: str, options: "GetOptions") -> "GetResult":
    return bucket.request(lambda store: store.get(key, options=options))


def _stored(meta: "ObjectMeta") -> StoredFile:
    # Azure quotes an ETag in a header, and not in a listing.
    return StoredFile(size=meta["size"], version=(meta["e_tag"] or "").strip('"'))


@contextlib.contextmanager
def _wording_errors(bucket: Bucket, label: str) -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise error.error(bucket.config, label) from None

"""The interface to a model's files, whether local or remote."""

import codecs
import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, Protocol

from arriero.errors import ModelError

# The only subfolders that a checkpoint has: transformers' and sentence-transformers'.
TEMPLATE_FOLDER = "additional_chat_templates"
MODULE_FOLDER = re.compile(r"\d+_(Pooling|Dense|Normalize)")

_URL_SECRETS = re.compile(r"(?<=//)[^/\s]*@|\?\S+")


class ModelFiles(Protocol):
    @property
    def label(self) -> str:
        """The location as shown in messages, without credentials or a query string."""

    @property
    def revision(self) -> str | None:
        """What pins the version, such as the commit of a Hub repository."""

    @property
    def names(self) -> Collection[str]:
        """The files' relative paths, with forward slashes."""

    def size(self, name: str) -> int: ...

    def read(self, name: str, start: int, length: int) -> bytes:
        """Reads up to `length` bytes, without downloading the rest of the file."""

    def fetch(self, name: str) -> Path:
        """The local path of the file, which is downloaded first if necessary."""

    def fetch_all(self, names: Iterable[str]) -> list[Path]:
        """Like `fetch`, but the files are downloaded together, with one figure of progress."""

    def identity(self, name: str) -> str:
        """A cache key that changes whenever the file's content does."""


def is_model_folder(name: str) -> bool:
    """Whether a subfolder of this name is part of the checkpoint, and so must be listed."""
    return name == TEMPLATE_FOLDER or bool(MODULE_FOLDER.fullmatch(name))


def redact_urls(text: str) -> str:
    """The text without the credentials and query strings of any URLs in it."""
    return _URL_SECRETS.sub("", text)


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Editors on Windows add a BOM, and PowerShell's redirection writes UTF-16."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig", errors)


def read_text(files: ModelFiles, name: str) -> str:
    try:
        return decode_text(files.fetch(name).read_bytes()).replace("\r\n", "\n")
    except (OSError, UnicodeDecodeError) as error:
        raise ModelError(
            f"Cannot read {name} in {files.label} ({error}); it must be a readable UTF-8 file."
        ) from error


def read_json(files: ModelFiles, name: str) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    if name not in files.names:
        return {}
    try:
        content = json.loads(read_text(files, name))
    except (ValueError, RecursionError) as error:
        raise ModelError(
            f"{name} in {files.label} is not valid JSON ({error}); fix or replace it."
        ) from error
    if not isinstance(content, dict):
        raise ModelError(f"{name} in {files.label} must hold a JSON object; fix or replace it.")
    return content

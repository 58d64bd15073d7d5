"""The tokens that a checkpoint declares outside tokenizer.json, read as transformers reads them."""

import logging
from typing import Any, TypeVar

import pydantic
import tokenizers

from arriero.errors import ArrieroError, ModelError
from arriero.model.sources.base import ModelFiles, read_json

log = logging.getLogger(__name__)

_CONFIG, _MAP, _ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
_STANDARD_NAMES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]

_T = TypeVar("_T")


class _Entry(pydantic.BaseModel):
    content: str
    special: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: object) -> object:
        return {"content": value} if isinstance(value, str) else value

    def token(self, special: bool) -> tokenizers.AddedToken:
        fields = self.model_dump(exclude_none=True)
        fields["special"] = special or self.special
        return tokenizers.AddedToken(**fields)


def _read_added(files: ModelFiles) -> dict[str, Any]:
    """Earlier releases did not download this file, and their caches must open with no network."""
    try:
        if _ADDED in files.names:
            files.fetch(_ADDED)
    except ArrieroError as error:
        log.warning("Going on without any tokens that only %s declares: %s", _ADDED, error)
        return {}
    return read_json(files, _ADDED)


class AddedTokens:
    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        config, mapping = read_json(files, _CONFIG), read_json(files, _MAP)
        # A config with this table is complete. The two other files are from before it existed.
        self._is_legacy = "added_tokens_decoder" not in config
        self._numbered = self._parse(dict[int, _Entry], config.get("added_tokens_decoder") or {})
        self._named, self._unnamed = self._special_tokens(config, _CONFIG)
        if self._is_legacy:
            if self._unnamed:
                mapping.pop("additional_special_tokens", None)
            named, unnamed = self._special_tokens(mapping, _MAP)
            self._named |= named
            self._unnamed += unnamed
            ids = self._parse(dict[str, int], _read_added(files), _ADDED)
            self._numbered = {token: _Entry(content=text) for text, token in ids.items()}
        self.settings = config | mapping if self._is_legacy else mapping | config
        """The config and the map as one."""

    @property
    def named(self) -> dict[str, str]:
        """Such as `{"pad_token": "<pad>"}`."""
        return {name: entry.content for name, entry in self._named.items()}

    @property
    def numbered(self) -> dict[int, tokenizers.AddedToken]:
        return {token: entry.token(special=False) for token, entry in self._numbered.items()}

    def add_to(self, fast: tokenizers.Tokenizer, size: int) -> None:
        """New tokens take the next ids. One with no row among the model's `size` stays text."""
        present = {token.content: token for token in fast.get_added_tokens_decoder().values()}
        # A token is special if any file says so, or gives it a name.
        special = {*self.named.values(), *(text for text in present if present[text].special)}
        if self._is_legacy:
            special |= {entry.content for entry in self._unnamed if entry.content not in present}
        wanted = {
            entry.content: entry.token(entry.content in special)
            for _, entry in sorted(self._numbered.items())
            if not (self._is_legacy and entry.content in present)
        }
        standard = (self._named[name] for name in _STANDARD_NAMES if name in self._named)
        for entry in (*standard, *self._named.values(), *self._unnamed):
            if (old := present.get(entry.content)) is None:
                wanted.setdefault(entry.content, entry.token(special=True))
            elif entry.content in special:
                same = _Entry.model_validate(old, from_attributes=True)
                wanted.setdefault(entry.content, same.token(special=True))

        new = [text for text in wanted if text and fast.token_to_id(text) is None]
        without_row = set(new[max(0, size - fast.get_vocab_size()) :])
        fast.add_tokens(
            [
                token
                for text, token in wanted.items()
                if text not in without_row and token != present.get(text)
            ]
        )

    def _special_tokens(
        self, settings: dict[str, Any], file: str
    ) -> tuple[dict[str, _Entry], list[_Entry]]:
        """Those with a name, and those without."""
        named = {
            name: value
            for name, value in settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        unnamed = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
        if isinstance(unnamed, dict):
            named, unnamed = named | unnamed, settings.get("additional_special_tokens")
        return (
            self._parse(dict[str, _Entry], named, file),
            self._parse(list[_Entry], unnamed or [], file),
        )

    def _parse(self, shape: type[_T], value: object, file: str = _CONFIG) -> _T:
        try:
            return pydantic.TypeAdapter(shape).validate_python(value)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise ModelError(
                f"{file} in {self._files.label} declares a token wrongly, at "
                f"{first['input']!r:.60}; fix or replace it."
            ) from error

"""The tokenizer and chat template of a safetensors checkpoint."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import tokenizers

from arriero.errors import ModelError
from arriero.model.files.base import ModelFiles, read_json, read_text
from arriero.model.text.fast_vocabulary import FastVocabulary
from arriero.model.text.tokenizer import Tokenizer


def stages(component: Any) -> Iterator[dict[str, Any]]:
    """The steps of a normalizer, pre-tokenizer or decoder in JSON, with sequences flattened."""
    if component and component["type"] == "Sequence":
        for inner in next(value for value in component.values() if isinstance(value, list)):
            yield from stages(inner)
    elif component:
        yield component


class TokenizerFiles:
    def __init__(self, files: ModelFiles, vocab_size: int) -> None:
        if "tokenizer.json" not in files.names:
            raise ModelError(
                f"{files.label} has no tokenizer.json; make one with transformers' "
                "AutoTokenizer.save_pretrained, or use a GGUF file."
            )
        self._files = files
        self._vocab_size = vocab_size
        self._config = read_json(files, "special_tokens_map.json") | read_json(
            files, "tokenizer_config.json"
        )

    @cached_property
    def fast(self) -> tokenizers.Tokenizer:
        text = read_text(self._files, "tokenizer.json")
        try:
            return tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing narrower.
            raise ModelError(
                f"tokenizer.json in {self._files.label} cannot be read ({error}); replace it."
            ) from error

    @cached_property
    def byte_level(self) -> bool:
        decoder = self.fast.decoder
        kinds = {s["type"] for s in stages(decoder and json.loads(decoder.__getstate__()))}
        if not kinds & {"ByteLevel", "ByteFallback", "Metaspace"}:
            raise ModelError(
                f"The tokenizer of {self._files.label} is neither byte-level nor SentencePiece "
                "BPE, so it is not supported; use a GGUF file."
            )
        return "ByteLevel" in kinds

    def tokenizer(self) -> Tokenizer:
        configs = [read_json(self._files, n) for n in ("config.json", "generation_config.json")]
        added = self.fast.encode("a", add_special_tokens=True)
        # tokenizer.json's post-processor decides, as it does in transformers.
        adds_bos = added.special_tokens_mask[:1] == [1]
        return Tokenizer(
            FastVocabulary(self.fast, self.byte_level),
            size=self._vocab_size,
            bos_id=added.ids[0] if adds_bos else self.named_token("bos", configs[0]),
            adds_bos=adds_bos,
            eos_id=self.named_token("eos", configs[0]),
            end_ids=[token for config in configs for token in _ids(config.get("eos_token_id"))],
        )

    def named_token(self, role: str, config: dict[str, Any] | None = None) -> int | None:
        entry = self._config.get(f"{role}_token")
        text = entry.get("content") if isinstance(entry, dict) else entry
        token = self.fast.token_to_id(text) if isinstance(text, str) else None
        if token is None and config:
            token = next(iter(_ids(config.get(f"{role}_token_id"))), None)
        return token

    def chat_templates(self) -> dict[str, str]:
        """By name, in transformers' order of precedence."""
        if "chat_template.jinja" in self._files.names:
            return {"default": read_text(self._files, "chat_template.jinja")}
        stored = self._config.get("chat_template") or read_json(
            self._files, "chat_template.json"
        ).get("chat_template")
        if isinstance(stored, list):
            entries = (entry for entry in stored if isinstance(entry, dict))
            return {str(entry.get("name")): str(entry.get("template")) for entry in entries}
        return {"default": stored} if isinstance(stored, str) else {}


def _ids(value: object) -> list[int]:
    listed = value if isinstance(value, list) else [value]
    return [token for token in listed if isinstance(token, int) and token >= 0]

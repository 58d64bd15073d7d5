"""The tokenizer and chat template of a safetensors checkpoint."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import pydantic
import tokenizers

from arriero.errors import ModelError
from arriero.model.architectures.text_model import is_multimodal
from arriero.model.sources.base import TEMPLATE_FOLDER, ModelFiles, read_json, read_text
from arriero.model.tokenizer.added_tokens import AddedTokens
from arriero.model.tokenizer.base import Tokenizer
from arriero.model.tokenizer.fast_vocabulary import FastVocabulary
from arriero.model.tokenizer.kimi_tiktoken import has_kimi_tokenizer, kimi_tokenizer

PROCESSOR_CONFIG = "processor_config.json"

_IDS = pydantic.TypeAdapter(list[int | None])


def flatten_steps(component: Any) -> Iterator[dict[str, Any]]:
    """The steps of a normalizer, pre-tokenizer or decoder in JSON, with sequences flattened."""
    if component and component["type"] == "Sequence":
        for inner in next(value for value in component.values() if isinstance(value, list)):
            yield from flatten_steps(inner)
    elif component:
        yield component


def template_files(files: ModelFiles) -> dict[str, str]:
    """The chat templates that have a file of their own, by name."""
    named = (re.fullmatch(rf"{TEMPLATE_FOLDER}/([^/]+)\.jinja", n) for n in sorted(files.names))
    default = {"default": "chat_template.jinja"} if "chat_template.jinja" in files.names else {}
    return default | {match[1]: match[0] for match in named if match}


def chat_templates_in(files: ModelFiles) -> dict[str, str]:
    """The chat templates by name, looked for in the same order as in transformers."""
    templates = _tokenizer_templates(files)
    if not is_multimodal(read_json(files, "config.json")):
        return templates
    own = read_json(files, "chat_template.json").get("chat_template")
    if not own and not template_files(files):
        own = read_json(files, PROCESSOR_CONFIG).get("chat_template")
    if not isinstance(own, str):
        return templates
    # The processor's comes first. Only the tokenizer's may know tools, as in Qwen2.5-VL.
    if "tools" in templates.get("default", "") and "tools" not in own:
        templates.setdefault("tool_use", templates["default"])
    return templates | {"default": own}


def _tokenizer_templates(files: ModelFiles) -> dict[str, str]:
    if separate := template_files(files):
        return {name: read_text(files, file) for name, file in separate.items()}
    stored = read_json(files, "tokenizer_config.json").get("chat_template")
    stored = stored or read_json(files, "chat_template.json").get("chat_template")
    if isinstance(stored, list):
        entries = (entry for entry in stored if isinstance(entry, dict))
        return {str(entry.get("name")): str(entry.get("template")) for entry in entries}
    return {"default": stored} if isinstance(stored, str) else {}


def check_has_tokenizer(files: ModelFiles) -> None:
    if "tokenizer.json" not in files.names and not has_kimi_tokenizer(files):
        raise ModelError(
            f"{files.label} has no tokenizer.json; make one with transformers' "
            "AutoTokenizer.save_pretrained."
        )


def _read_tokenizer(files: ModelFiles) -> tokenizers.Tokenizer:
    text = read_text(files, "tokenizer.json")
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(
            f"tokenizer.json in {files.label} cannot be read ({error}); replace it."
        ) from error


class TokenizerFiles:
    def __init__(self, files: ModelFiles, vocab_size: int) -> None:
        check_has_tokenizer(files)
        self._files = files
        self._vocab_size = vocab_size
        self._added = AddedTokens(files)
        self._config = self._added.settings

    @cached_property
    def fast(self) -> tokenizers.Tokenizer:
        if "tokenizer.json" in self._files.names:
            fast = _read_tokenizer(self._files)
        else:
            fast = kimi_tokenizer(self._files, self._added.numbered)
        self._added.add_to(fast, self._vocab_size)
        return fast

    @cached_property
    def byte_level(self) -> bool:
        decoder = self.fast.decoder
        kinds = {s["type"] for s in flatten_steps(decoder and json.loads(decoder.__getstate__()))}
        if not kinds & {"ByteLevel", "ByteFallback", "Metaspace"}:
            raise ModelError(
                f"The tokenizer of {self._files.label} is neither byte-level nor SentencePiece "
                "BPE, so it is not supported; use another model."
            )
        return "ByteLevel" in kinds

    def tokenizer(self) -> Tokenizer:
        added = self.fast.encode("a", add_special_tokens=True)
        # tokenizer.json's post-processor decides, as it does in transformers.
        adds_bos = added.special_tokens_mask[:1] == [1]
        return Tokenizer(
            FastVocabulary(self.fast, self.byte_level),
            size=self._vocab_size,
            bos_id=added.ids[0] if adds_bos else self._special_id("bos"),
            adds_bos=adds_bos,
            eos_id=self._special_id("eos"),
            end_ids=self._end_ids(),
            named_tokens={
                name: text
                for name, text in self._added.named.items()
                if name not in ("bos_token", "eos_token")
            },
            spelling=lambda token: self.fast.id_to_token(token) or "",
        )

    def _end_ids(self) -> Iterator[int]:
        for file in ("config.json", "generation_config.json"):
            yield from self._ids(file, "eos")
        for file in ("tokenizer_config.json", "special_tokens_map.json"):
            if (token := self._id_of(read_json(self._files, file).get("eos_token"))) is not None:
                yield token

    def named_token(self, role: str) -> int | None:
        return self._id_of(self._config.get(f"{role}_token"))

    def _id_of(self, entry: object) -> int | None:
        text = entry.get("content") if isinstance(entry, dict) else entry
        return self.fast.token_to_id(text) if isinstance(text, str) else None

    def _special_id(self, role: str) -> int | None:
        # Qwen's tokenizer says that there is no BOS, though its config.json gives one an id.
        if self._config.get(f"{role}_token", "") is None:
            return None
        token = self.named_token(role)
        return next(iter(self._ids("config.json", role)), None) if token is None else token

    def _ids(self, file: str, role: str) -> list[int]:
        config, key, ids = read_json(self._files, file), f"{role}_token_id", []
        for section in (config, config.get("text_config")):
            value = section.get(key) if isinstance(section, dict) else None
            try:
                ids += _IDS.validate_python(value if isinstance(value, list) else [value])
            except pydantic.ValidationError as error:
                raise ModelError(
                    f"{key} in {file} is {value!r}; make it a token id, or a list of them."
                ) from error
        return [token for token in ids if token is not None and token >= 0]

    def response_template(self) -> dict[str, Any] | None:
        """transformers' description of how to parse the model's replies."""
        template = self._config.get("response_template")
        return template if isinstance(template, dict) else None

    def chat_templates(self) -> dict[str, str]:
        return chat_templates_in(self._files)

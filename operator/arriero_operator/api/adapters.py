"""A LoRA adapter, as model.adapters lists it and as status.adapters reports it."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from arriero.planning.adapters import MAX_ADAPTERS, NAME_PATTERN, NAME_RULE
from arriero_operator.api.schema import Model, Rule, keyed_by, matching
from arriero_operator.api.sources import PRINTABLE, Source, claim_and_path


class Adapter(Model):
    name: Annotated[str, Field(max_length=128), matching(NAME_PATTERN, f"use {NAME_RULE}")]
    """What a request gives as its model, to be answered with this adapter."""
    source: Source
    """As model.source: a folder in PEFT's layout, or a GGUF file."""
    revision: (
        Annotated[
            str,
            Field(max_length=256),
            matching(f"{PRINTABLE}+", "must be one line, and not empty"),
        ]
        | None
    ) = None
    """The branch, tag or commit of an hf:// source. It is resolved once, and pinned."""

    rules = (
        Rule(
            "!has(self.revision) || self.source.startsWith('hf://')",
            lambda self: not self.revision or self.source.startswith("hf://"),
            "remove revision: only an hf:// source has one",
        ),
    )

    @property
    def claim(self) -> str | None:
        parts = claim_and_path(self.source)
        return parts[0] if parts else None


def _distinct(adapters: list[Adapter]) -> list[Adapter]:
    """The API server checks this by the list's key."""
    names = [adapter.name for adapter in adapters]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f'rename one of the adapters that are named "{twice}"')
    return adapters


Adapters = Annotated[
    list[Adapter],
    Field(max_length=MAX_ADAPTERS, json_schema_extra=keyed_by("name")),
    AfterValidator(_distinct),
]


class AdapterStatus(Model):
    name: str
    """The adapter's name in model.adapters."""
    state: Literal["Loading", "Ready", "Failed"]
    """Ready once every serving replica has it, and Failed if one cannot load it."""
    ready_replicas: int = 0
    """How many replicas serve it."""
    rank: int | None = None
    """What it takes of limits.maxTotalLoraRank."""
    revision: str | None = None
    """The commit, or the version in a store or a registry, that every replica loads."""
    reason: str | None = None
    """Why it is not Ready, as one CamelCase word."""
    message: str | None = None
    """Why it is not Ready, as a human-readable message."""
    observed_for: str = ""
    """A digest of the entry that this describes, and of the arriero.dev/replace annotation."""

"""The tools that a request offers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    """A JSON Schema for the arguments. None means that it takes none."""
    strict: bool = False
    """Whether a grammar enforces `parameters`, even where a call is optional."""


@dataclass(frozen=True)
class NamedTool:
    """A tool choice that forces exactly one call, of this tool."""

    name: str


ToolChoice = Literal["none", "auto", "required"] | NamedTool


@dataclass(frozen=True)
class ToolConfig:
    tools: Sequence[Tool] = ()
    choice: ToolChoice = "auto"
    parallel_calls: bool = True
    """Whether one reply may hold several calls."""

    @property
    def offered(self) -> Sequence[Tool]:
        """The tools that the model is told about."""
        return () if self.choice == "none" else self.tools

    @property
    def is_forced(self) -> bool:
        return self.choice not in ("none", "auto")

    @property
    def is_constrained(self) -> bool:
        return self.is_forced or any(tool.strict for tool in self.offered)

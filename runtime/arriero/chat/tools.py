"""The tools that a request offers, and the format in which a model calls them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from arriero.model.tokenizer.chat_template import ChatTemplate

OPEN_TAG = "<tool_call>"
CLOSE_TAG = "</tool_call>"

ToolStyle = Literal["llama", "tagged", "prompted"]
"""How a model is told about tools, and how it calls them.

llama: its template lists the tools, and it writes bare JSON, as Llama 3.1 does.
tagged: its template lists the tools, and it writes JSON in <tool_call> tags, as Hermes does.
prompted: its template has neither format, so we list the tools in the prompt and ask for tags.
"""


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


def tool_style(template: ChatTemplate) -> ToolStyle:
    """Detects the style from the template's source, as no model file states it."""
    source = template.tool_source
    if "tools" in source and OPEN_TAG in source and "<function=" not in source:
        return "tagged"
    if "tools" in source and ("ipython" in source or '"parameters": ' in source):
        return "llama"
    return "prompted"

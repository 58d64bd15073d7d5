"""What a protocol asks of `arriero.chat`."""

from collections.abc import Callable
from dataclasses import dataclass, field

from arriero.chat.messages import Conversation
from arriero.chat.tools import ToolConfig
from arriero.engine.grammar import Grammar


@dataclass(frozen=True)
class ChatRequest:
    conversation: Conversation
    tools: ToolConfig = field(default_factory=ToolConfig)
    answer: Callable[[], Grammar | None] | None = None
    """Builds the grammar of a reply that calls no tool, which may take seconds."""
    thinking_budget: int | None = None
    """The most tokens of thoughts."""

    @property
    def is_constrained(self) -> bool:
        return self.answer is not None or self.tools.is_constrained

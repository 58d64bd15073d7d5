"""What a protocol asks of `arriero.chat`."""

from dataclasses import dataclass, field

from arriero.chat.messages import Conversation
from arriero.chat.tools import ToolConfig
from arriero.engine.grammar import Grammar


@dataclass(frozen=True)
class ChatRequest:
    conversation: Conversation
    tools: ToolConfig = field(default_factory=ToolConfig)
    answer: Grammar | None = None
    """The grammar of a reply that calls no tool. It starts after any thoughts."""

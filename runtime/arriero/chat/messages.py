"""The messages of a conversation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["system", "user", "assistant", "tool", "ipython"]
"""The roles that chat templates know. "ipython" is Llama 3.1's name for "tool"."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that the assistant made in an earlier turn."""

    name: str
    arguments: Any
    """A decoded JSON value, because templates encode it themselves."""
    id: str = ""


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: str = ""
    tool_calls: Sequence[ToolCall] = ()
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Other keys for the template, such as tool_call_id, name and reasoning_content."""


@dataclass(frozen=True)
class Conversation:
    """At least one message, and the options of transformers' `apply_chat_template`."""

    messages: Sequence[Message]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_variables: dict[str, Any] = field(default_factory=dict)

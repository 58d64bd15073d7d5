"""The messages of a conversation."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import pydantic_core

Role = Literal["system", "user", "assistant", "tool", "ipython"]
"""The roles that chat templates know. "ipython" is Llama 3.1's name for "tool"."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that the assistant made in an earlier turn."""

    name: str
    arguments: Any
    """A decoded JSON value, because templates encode it themselves."""
    id: str = ""

    @classmethod
    def decoded(cls, name: str, arguments: object, id: str) -> Self:
        """A call whose arguments may be JSON text, as OpenAI's APIs have them."""
        if isinstance(arguments, str):
            # The model itself may have written invalid JSON.
            with contextlib.suppress(ValueError):
                # Unlike json.loads, this rejects half a surrogate pair, which no tokenizer accepts.
                arguments = pydantic_core.from_json(arguments or "{}", allow_inf_nan=False)
        return cls(name, arguments, id)


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: str = ""
    tool_calls: Sequence[ToolCall] = ()
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Other keys for the template, such as tool_call_id and name."""
    reasoning: str = ""
    """An assistant's thoughts."""


@dataclass(frozen=True)
class Conversation:
    """At least one message, and the options of transformers' `apply_chat_template`."""

    messages: Sequence[Message]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_variables: dict[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    """As in OpenAI's API. "none" asks the template for no thoughts, and any other for some."""
    thinking: bool | None = None
    """Asks for thoughts or for none, whatever the effort. None leaves it to the effort."""

"""The content blocks of a request's messages."""

import base64
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from arriero.api.http.bodies import Body, max_items

MAX_BLOCKS = 4096  # In one message.

_CARRIED = "thoughts."  # Starts a signature that holds the thoughts which a reply left out.


class _Block(Body):
    # Clients replay our blocks with keys of their own, and put cache_control on any.
    model_config = pydantic.ConfigDict(extra="ignore")


def _blocks(*kinds: str) -> Any:
    """Lets a text stand for one block, and refuses by name a block of any type but `kinds`."""

    def check(content: object) -> object:
        if isinstance(content, str):
            return [{"type": "text", "text": content}]
        if not isinstance(content, list):
            raise ValueError("Give a text or a list of content blocks")
        for block in content[:MAX_BLOCKS]:
            if isinstance(block, dict) and block.get("type") not in (None, *kinds):
                raise ValueError(
                    f"A block of the type {str(block['type'])[:40]} is not supported here; "
                    f"use {' or '.join(kinds)}"
                )
        return content

    return pydantic.BeforeValidator(check)


class TextBlock(_Block):
    type: Literal["text"]
    text: str


class ThinkingBlock(_Block):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""

    @property
    def thoughts(self) -> str:
        if self.thinking or not self.signature.startswith(_CARRIED):
            return self.thinking
        try:
            return base64.b64decode(self.signature.removeprefix(_CARRIED)).decode()
        except ValueError:
            return ""


def signature_carrying(thoughts: str) -> str:
    """Lets the model read its thoughts in a later turn, though the client is not shown them."""
    return _CARRIED + base64.b64encode(thoughts.encode()).decode()


class RedactedThinkingBlock(_Block):
    """Only Anthropic can read one, so it is left out of the prompt."""

    type: Literal["redacted_thinking"]


class ToolUseBlock(_Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Any = {}


class ToolReferenceBlock(_Block):
    """What a client's tool search finds. The model is told of deferred tools from the start."""

    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


class ToolResultBlock(_Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        list[Annotated[TextBlock | ToolReferenceBlock, Field(discriminator="type")]],
        max_items(MAX_BLOCKS),
        _blocks("text", "tool_reference"),
    ] = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


TextBlocks = Annotated[list[TextBlock], max_items(MAX_BLOCKS), _blocks("text")]
UserBlocks = Annotated[
    list[Annotated[TextBlock | ToolResultBlock, Field(discriminator="type")]],
    max_items(MAX_BLOCKS),
    _blocks("text", "tool_result"),
]
AssistantBlocks = Annotated[
    list[
        Annotated[
            TextBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock,
            Field(discriminator="type"),
        ]
    ],
    max_items(MAX_BLOCKS),
    _blocks("text", "thinking", "redacted_thinking", "tool_use"),
]

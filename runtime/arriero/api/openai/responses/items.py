"""The items of a conversation, as clients send them and as the store keeps them."""

import base64
import contextlib
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import pydantic

from arriero.api.http.bodies import Body
from arriero.api.openai.schema import TextParts

_SEAL = "arriero1."


def sealed(thoughts: str) -> str:
    """A reasoning item's `encrypted_content`. It needs no key, as the item shows the same text."""
    return _SEAL + base64.urlsafe_b64encode(thoughts.encode()).decode()


def _unsealed(text: object) -> str:
    """Empty for another provider's, which a conversation may hold after a change of model."""
    if isinstance(text, str) and text.startswith(_SEAL):
        with contextlib.suppress(ValueError):
            return base64.urlsafe_b64decode(text.removeprefix(_SEAL)).decode()
    return ""


class _Item(Body):
    # Clients replay whole items, with ids, statuses and keys of their own.
    model_config = pydantic.ConfigDict(extra="ignore")


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: TextParts


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: TextParts = ""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _find_thoughts(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Each client replays its own choice of the three."""
        kept = data.get("content") or _unsealed(data.get("encrypted_content"))
        return data | {"content": kept or data.get("summary") or ""}


class CallItem(_Item):
    type: Literal["function_call"]
    call_id: str = ""
    name: str
    arguments: str = ""


class CallOutputItem(_Item):
    type: Literal["function_call_output"]
    call_id: str = ""
    output: TextParts


class ItemReference(_Item):
    type: Literal["item_reference"] = "item_reference"
    id: str


Item = MessageItem | ReasoningItem | CallItem | CallOutputItem

_TYPES: dict[str, type[_Item]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": CallItem,
    "function_call_output": CallOutputItem,
    "item_reference": ItemReference,
}


def read_item(value: object) -> Any:
    """Picks the model by `type`, which a message and a reference may leave out."""
    if not isinstance(value, dict):
        raise ValueError("An item must be an object")
    implied = "item_reference" if value.keys() - {"type"} == {"id"} else "message"
    kind = str(value.get("type") or implied)
    if kind not in _TYPES:
        raise ValueError(f"Items of the type {kind[:40]} are not supported; leave them out")
    return _TYPES[kind].model_validate(value)


InputItem = Annotated[
    Item | ItemReference,
    pydantic.PlainValidator(read_item, json_schema_input_type=Item | ItemReference),
]

_STORED = pydantic.TypeAdapter(list[Annotated[Item, pydantic.Field(discriminator="type")]])


def dump_items(items: Iterable[Item]) -> bytes:
    return _STORED.dump_json(list(items))


def load_items(data: bytes) -> list[Item]:
    return _STORED.validate_json(data)

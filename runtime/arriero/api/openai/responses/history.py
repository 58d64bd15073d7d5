"""Reads a request with the stored items that it refers to, and stores its response."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from arriero.api.chat import off_loop
from arriero.api.http.adapter_choice import check_model
from arriero.api.http.context import RequestContext
from arriero.api.http.options import MAX_MESSAGES
from arriero.api.openai.common import Json
from arriero.api.openai.responses.items import (
    Item,
    ItemReference,
    MessageItem,
    dump_items,
    load_items,
    read_item,
)
from arriero.api.openai.responses.schema import ResponseBody
from arriero.api.response_store import Kind, ResponseStore
from arriero.errors import RequestError

_COPIES = 4  # No text is estimated at less than this many times its size.
_WHY = "is not in this replica's store"


class NotStoredError(RequestError):
    def __init__(self, message: str, param: str | None, code: str, status: int) -> None:
        super().__init__(message, param)
        self.code = code
        self.status = status


def no_such_response() -> NotStoredError:
    return NotStoredError(f"The response {_WHY}; check its id.", None, "item_not_found", 404)


def _missing(kind: Kind, position: int) -> NotStoredError:
    if kind == "history":
        param = "previous_response_id"
        advice = f"The response in {param} {_WHY}; send the whole conversation in input."
        return NotStoredError(advice, param, "previous_response_not_found", 400)
    advice = f"The item in input.{position} {_WHY}; set store to false and send whole items."
    return NotStoredError(advice, f"input.{position}", "item_not_found", 404)


@dataclass(frozen=True)
class History:
    items: Sequence[Item]
    """The conversation before the response, without instructions."""
    whole: bool = True
    """False for a resumed request that refers to what another replica had stored."""


async def read_request(context: RequestContext) -> tuple[ResponseBody, History]:
    """Stored items count toward the limits as if the client had sent them."""
    sent = context.body
    body = await context.parsed(ResponseBody)
    check_model(context, body.model)
    wanted: list[tuple[Kind, str, int]] = []
    if body.previous_response_id:
        wanted.append(("history", body.previous_response_id, -1))
    wanted += [
        ("item", x.id, at) for at, x in enumerate(body.input) if isinstance(x, ItemReference)
    ]

    stored: dict[int, bytes] = {}
    for kind, id, position in wanted:
        if data := context.model.responses.get(kind, id):
            stored[position] = data
        elif body.arriero_resume:
            # The ticket has the prompt, so any message can stand for the conversation.
            return body, History([MessageItem(role="user", content="")], whole=False)
        else:
            context.count_as_lookup()
            raise _missing(kind, position)
    if not stored:
        return body, History(_resolved(body, stored))
    # First a lower bound, as many references to one large item would be too much to join.
    context.memory.reserve(_COPIES * sum(map(len, stored.values())))
    context.memory.reserve_body(b"".join([sent, *stored.values()]))
    return body, History(await off_loop(context, partial(_resolved, body, stored)))


def _resolved(body: ResponseBody, stored: dict[int, bytes]) -> list[Item]:
    """`stored` is by position in the input. The previous response is at -1."""
    items = load_items(stored[-1]) if -1 in stored else []
    for position, item in enumerate(body.input):
        items += load_items(stored[position]) if isinstance(item, ItemReference) else [item]
    if len(items) > MAX_MESSAGES:
        raise RequestError(
            f"The conversation has {len(items)} items and the limit is {MAX_MESSAGES}; "
            "start a new one.",
            "previous_response_id",
        )
    return items


def save(store: ResponseStore, history: History, response: Json, encoded: bytes) -> None:
    """Stores a finished response. `encoded` is its JSON."""
    id, output = response["id"], [read_item(item) for item in response["output"]]
    store.put("response", id, id, encoded)
    for given, item in zip(response["output"], output, strict=True):
        store.put("item", given["id"], id, dump_items([item]))
    if history.whole:
        store.put("history", id, id, dump_items([*history.items, *output]))

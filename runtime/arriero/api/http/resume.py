"""Lets the gateway move a stream to another replica. docs/gateway.md describes the protocol.

A resumable stream reports its progress in SSE comments, which clients ignore.
"""

from typing import Annotated, Literal

import pydantic
from pydantic import Field

from arriero.api.http.bodies import Body, TokenIds, check_entries, max_items
from arriero.api.limits import MAX_SEQUENCES
from arriero.api.served_model import ServedModel
from arriero.engine.request import Update
from arriero.errors import RequestError

HEADER = "Arriero-Resume"
VERSION = "1"
HANDOVER = b":handover\n\n"
"""Marks the next error as this replica's fault, so that another may resume the stream."""

_FIELD = "arriero_resume"


class Ticket(Body):
    """The values fixed when a request arrived, which another replica must reuse to resume it."""

    model: str
    id: str = Field(max_length=64)
    created: int = Field(ge=0, lt=1 << 63)
    seed: int = Field(ge=0, lt=1 << 64)
    prompts: Annotated[list[TokenIds], max_items(MAX_SEQUENCES)]
    limits: Annotated[list[int], max_items(MAX_SEQUENCES)]
    """The output limit for each prompt, in tokens."""
    adapter: str | None = Field(None, max_length=64)
    """`Adapter.identity`. It is left out for a bare model, as older releases refuse new keys."""

    def comment(self) -> bytes:
        return b":ticket %b\n\n" % self.model_dump_json(exclude_none=True).encode()


class Resume(Body):
    version: Literal[1]
    ticket: Ticket
    said: Annotated[
        dict[int, TokenIds], pydantic.BeforeValidator(lambda v: check_entries(v, MAX_SEQUENCES))
    ]
    """The tokens already sent, by choice index. A choice with no update yet is absent."""

    def check(self, model: ServedModel, prompts: int, n: int) -> None:
        ticket = self.ticket
        if ticket.model != model.identity:
            raise RequestError("The answer was begun by another model.", _FIELD)
        matches = prompts == len(ticket.prompts) == len(ticket.limits)
        if not (matches and all(0 <= index < prompts * n for index in self.said)):
            raise RequestError("The answer was begun for another request.", _FIELD)
        if ticket.limits != list(map(model.limits.output_limit, ticket.prompts, ticket.limits)):
            raise RequestError("The answer was begun under higher token limits.", _FIELD)

    def check_adapter(self, identity: str | None) -> None:
        if self.ticket.adapter != identity:
            raise RequestError("The answer was begun by another adapter.", _FIELD)


def progress(update: Update) -> bytes:
    """The comment with an update's tokens. It must follow their events in the same write."""
    return b":said %d %b\n\n" % (update.index, b",".join([b"%d" % t.id for t in update.tokens]))

"""Lets the gateway move a stream to another replica. docs/gateway.md describes the protocol.

A stream that is asked to be resumable notes its progress in comments, which clients ignore.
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
"""The error that follows is this server's own, so another may go on."""

_FIELD = "arriero_resume"


class Ticket(Body):
    """All that was decided when a request arrived, and might be decided otherwise later."""

    model: str
    id: str = Field(max_length=64)
    created: int = Field(ge=0, lt=1 << 63)
    seed: int = Field(ge=0, lt=1 << 64)
    prompts: Annotated[list[TokenIds], max_items(MAX_SEQUENCES)]
    limits: Annotated[list[int], max_items(MAX_SEQUENCES)]
    """Of each prompt's output."""

    def comment(self) -> bytes:
        return b":ticket %b\n\n" % self.model_dump_json().encode()


class Resume(Body):
    version: Literal[1]
    ticket: Ticket
    said: Annotated[
        dict[int, TokenIds], pydantic.BeforeValidator(lambda v: check_entries(v, MAX_SEQUENCES))
    ]
    """By choice. One that has had no update is absent."""

    def check(self, model: ServedModel, prompts: int, n: int) -> None:
        ticket = self.ticket
        if ticket.model != model.identity:
            raise RequestError("The answer was begun by another model.", _FIELD)
        matches = prompts == len(ticket.prompts) == len(ticket.limits)
        if not (matches and all(0 <= index < prompts * n for index in self.said)):
            raise RequestError("The answer was begun for another request.", _FIELD)
        if ticket.limits != list(map(model.limits.output_limit, ticket.prompts, ticket.limits)):
            raise RequestError("The answer was begun under higher token limits.", _FIELD)


def progress(update: Update) -> bytes:
    """Comes after the update's events, and in the same write."""
    return b":said %d %b\n\n" % (update.index, b",".join([b"%d" % t.id for t in update.tokens]))

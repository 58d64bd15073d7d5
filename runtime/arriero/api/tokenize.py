"""Routes."""

from fastapi import APIRouter

from arriero.api.http.bodies import Body

router = APIRouter(tags=["Tokens"])

BODIES: dict[str, type[Body]] = {}

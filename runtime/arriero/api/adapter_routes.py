"""Reports the state of adapters."""

from fastapi import APIRouter

from arriero.api.http.bodies import Body

router = APIRouter(tags=["Operations"])
BODIES: dict[str, type[Body]] = {}

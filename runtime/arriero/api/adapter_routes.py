"""Reports the state of adapters."""

from fastapi import APIRouter, Request, Response

from arriero.api.http.bodies import Body
from arriero.api.http.context import RequestContext
from arriero.planning.adapters import STATES_PATH, encode_states

router = APIRouter(tags=["Operations"])
BODIES: dict[str, type[Body]] = {}


@router.get(STATES_PATH)
async def adapter_states(request: Request) -> Response:
    """The state of each adapter of --lora-file whose `id` is given, as ?id=...&id=..."""
    ids = dict.fromkeys(request.query_params.getlist("id"))
    states = RequestContext.of(request).model.adapters.states(ids)
    return Response(encode_states(states), media_type="application/json")

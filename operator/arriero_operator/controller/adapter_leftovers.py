"""Keeps what pods have for adapters that were removed, until they restart for another reason.

That is a claim, or the room itself: server-side apply drops model.adapters with its last entry.
"""

from dataclasses import replace

from arriero_operator.api.health import BlockedError
from arriero_operator.api.records import Placement
from arriero_operator.api.spec import InvalidSpecError
from arriero_operator.config import Config
from arriero_operator.controller.claims import is_tied_to_one_node, read_claims
from arriero_operator.kube.client import Kube
from arriero_operator.objects import pods
from arriero_operator.objects.names import Json, Key
from arriero_operator.placement.sizing import PlacementRequest
from arriero_operator.render.adapters import claims_of, list_of
from arriero_operator.render.limits import added_limits
from arriero_operator.render.pod import render_pod


def with_leftovers(
    kube: Kube,
    config: Config,
    key: Key,
    request: PlacementRequest,
    placement: Placement | None,
    templates: list[Json],
) -> PlacementRequest:
    """The request with the least added that renders one of the running `templates`, if any does."""
    has_room, needed = bool(request.spec.lora_ranks), request.spec.adapter_claims

    def surplus(template: Json) -> int:
        return len(claims_of(template) - needed) + bool(list_of(template) and not has_room)

    sufficient = [each for each in templates if needed <= claims_of(each)]
    if not (any(map(surplus, sufficient)) and placement and (pool := placement.pool)):
        return request
    is_released = not has_room and placement.replace != request.replace_digest
    if is_released or request.pools or request.plan_error(pool):
        return request
    for template in sorted(sufficient, key=surplus):
        kept = _mounting(kube, key, request, claims_of(template)) if surplus(template) else request
        if kept:
            rendered = render_pod(key[1], kept, pool, config, added_limits(template))
            if pods.digest(rendered) == pods.digest(template):
                return kept
    return request


def _mounting(
    kube: Kube, key: Key, request: PlacementRequest, names: set[str]
) -> PlacementRequest | None:
    """None if a new pod could not mount these claims. One being deleted waits for our pods."""
    spec = request.spec.with_adapter_claims(names)
    try:
        claims = read_claims(kube, key[0], spec)
    except (BlockedError, InvalidSpecError):
        return None
    if any("deletionTimestamp" in claims[name]["metadata"] for name in names):
        return None
    return replace(request, spec=spec, one_node=is_tied_to_one_node(claims))

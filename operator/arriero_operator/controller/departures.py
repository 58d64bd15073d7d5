"""Takes up a pod's report that it cannot follow its plan, as on a node with an old GPU driver.

Such a pod exits before it downloads anything, and its termination message says what it can run.
The service is then sized for that, so that the requests and the status match what serves.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from arriero.planning import reports
from arriero_operator.api.records import Departure, Placement
from arriero_operator.objects import names, pods
from arriero_operator.objects.names import Json
from arriero_operator.placement.sizing import PlacementRequest

_MAX_NAME_LENGTH = 64
_MAX_REASON_LENGTH = 512


def with_departure(
    request: PlacementRequest, current: Placement | None, own_pods: Iterable[Json]
) -> PlacementRequest:
    """Adds the departure that a pod has just reported, or else the one on record."""
    if not (current and current.pool) or current.replace != request.replace:
        return request
    request, pool = replace(request, departure=current.departure), current.pool
    reported = list(_reported(own_pods))
    if not reported or request.plan_error(pool):
        return request
    told, planned = request.size(pool).expected, request.plan(pool)
    for report in reported:
        if report.plan.id == told.id:  # Any other is about an earlier spec or plan.
            plan = f"{planned.backend.name} with {planned.weight_type} weights"
            departure = Departure(
                backend=report.plan.backend[:_MAX_NAME_LENGTH],
                weight_type=report.plan.weight_type[:_MAX_NAME_LENGTH],
                reason=f"The plan was {plan}, but {report.why[:_MAX_REASON_LENGTH]}.",
                key=request.plan_key(pool),
            )
            return replace(request, departure=departure)
    return request


def _reported(own_pods: Iterable[Json]) -> Iterator[reports.Departure]:
    for pod in own_pods:
        if not pods.is_server(pod) or pods.is_ready(pod):
            continue
        for container in pods.containers(pod):
            if container["name"] == names.CONTAINER and (ended := pods.last_termination(container)):
                report = reports.decode_error(ended.get("message", ""))
                if report and report.departure:
                    yield report.departure

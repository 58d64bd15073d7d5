"""Collects pods' reports that they cannot follow their plan, as on a node with an old GPU driver.

Such a pod exits before it downloads any weights, and its termination message says what it can run.
The service is then sized for that, so that the requests and the status match what serves.
"""

from collections.abc import Iterable, Iterator

from arriero.planning import reports
from arriero_operator.api.records import Departure, Placement
from arriero_operator.objects import names, pods
from arriero_operator.objects.names import Json
from arriero_operator.placement.planning import departure_key, plan_id, plan_key_in

_MAX_DEPARTURES = 16
_MAX_NAME_LENGTH = 64
_MAX_REASON_LENGTH = 512


def known_departures(current: Placement | None, own_pods: Iterable[Json]) -> tuple[Departure, ...]:
    """Those on record in the placement that the pods run under, and any that they now report."""
    if current is None:
        return ()
    recorded = filter(None, [*(current.other_departures or ()), current.departure])
    known = {departure.key: departure for departure in recorded}
    for report in _reported(own_pods):
        told, plan_key = report.told, plan_key_in(report.told.id)
        key = departure_key(plan_key, current.replace)
        if told.id == plan_id(plan_key, known.get(key)):  # If not, it has been acted on already.
            reason = (
                f"The plan was {told.backend} with {told.weight_type} weights, but {report.why}"
            )
            known[key] = Departure(
                backend=report.backend[:_MAX_NAME_LENGTH],
                weight_type=report.weight_type[:_MAX_NAME_LENGTH],
                reason=reason[:_MAX_REASON_LENGTH] + ".",
                key=key,
            )
    return tuple(known.values())[-_MAX_DEPARTURES:]


def _reported(own_pods: Iterable[Json]) -> Iterator[reports.Departure]:
    for pod in own_pods:
        if not pods.is_server(pod) or pods.is_ready(pod):
            continue
        for container in pods.containers(pod):
            if container["name"] == names.CONTAINER and (ended := pods.last_termination(container)):
                report = reports.decode_error(ended.get("message", ""))
                if report and report.departure:
                    yield report.departure

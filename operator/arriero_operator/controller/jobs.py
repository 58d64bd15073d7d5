"""Starts a service's short Jobs, and finds their pods."""

from arriero_operator.kube.children import Children
from arriero_operator.objects import pods
from arriero_operator.objects.names import Json

_JOB_LABEL = "batch.kubernetes.io/controller-uid"


def start(children: Children, job: Json, suffix: str) -> Json:
    """Creates the Job unless it exists, and returns the live one, which may have finished."""
    live = children.cached("Job", suffix)
    if live and pods.digest(live) != pods.digest(job):  # A Job's template cannot be changed.
        children.remove("Job", job["metadata"]["name"])
        live = None
    return live or children.apply([job])[0]


def pods_of(job: Json, all_pods: list[Json]) -> list[Json]:
    uid = job["metadata"]["uid"]
    return [pod for pod in all_pods if pod["metadata"].get("labels", {}).get(_JOB_LABEL) == uid]


def is_over(job: Json) -> bool:
    return any(pods.condition(job, end).get("status") == "True" for end in ("Complete", "Failed"))

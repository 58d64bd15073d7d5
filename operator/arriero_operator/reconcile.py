"""One reconcile of one InferenceService: read, render, apply, report. Safe to repeat."""

import logging
from datetime import UTC, datetime

from arriero_operator import drift, names
from arriero_operator.config import Config
from arriero_operator.diagnosis import Phase, Verdict, diagnose
from arriero_operator.kube import ApiError, Kube
from arriero_operator.names import Json
from arriero_operator.render import render
from arriero_operator.spec import InvalidSpecError, parse_spec
from arriero_operator.status import build_event, build_status

logger = logging.getLogger(__name__)


class BlockedError(Exception):
    """Something that we do not watch is in the way, so only trying again will show it gone."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def reconcile(kube: Kube, config: Config, namespace: str, name: str) -> None:
    """Writes the status even when it fails. Raises if it should be tried again."""
    resource = kube.get(names.KIND, namespace, name)
    if resource is None or "deletionTimestamp" in resource["metadata"]:
        return  # Kubernetes collects the children by their owner references.
    try:
        service, deployment = _converge(kube, config, resource)
    except InvalidSpecError as error:
        _report_failure(kube, resource, Verdict(Phase.STALLED, "InvalidSpec", str(error)))
    except BlockedError as error:
        _report_failure(kube, resource, Verdict(Phase.STALLED, error.reason, str(error)))
        raise
    except ApiError as error:
        phase = Phase.STALLED if error.is_refusal else Phase.TROUBLED
        _report_failure(kube, resource, Verdict(phase, "ApplyFailed", str(error)))
        raise
    else:
        pods = kube.find("Pod", namespace, names.pod_selector(name))
        _report(kube, resource, diagnose(deployment, pods), deployment, service)


def _converge(kube: Kube, config: Config, resource: Json) -> list[Json]:
    """Returns the live children, in the order of `Children`."""
    owner = resource["metadata"]
    namespace = owner["namespace"]
    spec = parse_spec(resource.get("spec"), allow_args=config.allow_args)
    claims = []
    for name in sorted(spec.claims):
        if not (claim := kube.get("PersistentVolumeClaim", namespace, name)):
            message = f'There is no PersistentVolumeClaim "{name}" in this namespace: create it.'
            raise BlockedError("ClaimNotFound", message)
        claims.append(claim)

    children = render(owner, spec, config, claims)
    found = [kube.get(child["kind"], namespace, child["metadata"]["name"]) for child in children]
    for live in found:
        if live and not drift.is_owned(live, owner["uid"]):
            raise BlockedError(
                "NameConflict",
                f'The {live["kind"]} "{live["metadata"]["name"]}" belongs to something else: '
                "delete it, or give this InferenceService another name.",
            )
    return [_apply(kube, child, live) for child, live in zip(children, found, strict=True)]


def _apply(kube: Kube, desired: Json, live: Json | None) -> Json:
    if live and drift.is_current(live, desired):
        return live
    metadata = desired["metadata"]
    logger.info("Applying %s %s/%s.", desired["kind"], metadata["namespace"], metadata["name"])
    # Somebody else's object may have appeared since we looked. The missing force, or else the
    # uid, makes the server refuse to change it.
    if live is None:
        return kube.apply(desired, force=False)
    pinned = desired | {"metadata": metadata | {"uid": live["metadata"]["uid"]}}
    return kube.apply(pinned, force=True)


def _report_failure(kube: Kube, resource: Json, verdict: Verdict) -> None:
    """The children of the last good spec are left serving, and the status still counts them."""
    owner = resource["metadata"]

    def owned(kind: str) -> Json | None:
        live = kube.get(kind, owner["namespace"], names.child_name(owner["name"]))
        return live if live and drift.is_owned(live, owner["uid"]) else None

    _report(kube, resource, verdict, owned("Deployment"), owned("Service"))


def _report(
    kube: Kube, resource: Json, verdict: Verdict, deployment: Json | None, service: Json | None
) -> None:
    now = datetime.now(UTC)
    status = build_status(resource, verdict, deployment, service, now)
    if status == resource.get("status"):
        return
    identity = {key: resource["metadata"][key] for key in ("name", "namespace", "uid")}
    body = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": identity}
    kube.apply(body | {"status": status}, force=True, subresource="status")
    if event := build_event(resource, verdict, now):
        where = f"{identity['namespace']}/{identity['name']}"
        logger.info("%s: %s: %s", where, verdict.reason, verdict.message)
        kube.create(event)

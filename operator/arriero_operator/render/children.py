"""Renders the objects that serve an InferenceService."""

import json

from arriero_operator import names
from arriero_operator.config import Config
from arriero_operator.names import Json
from arriero_operator.placement.record import InspectedModel, Placement
from arriero_operator.render.common import child
from arriero_operator.spec import Spec

# Scheduling and pulling the image come before the start-up probe begins to count.
SCHEDULE_AND_PULL_SECONDS = 1200
HEADLESS_SUFFIX = "-headless"


def render_deployment(
    owner: Json,
    spec: Spec,
    template: Json,
    strategy: Json,
    records: tuple[InspectedModel, Placement],
    config: Config,
) -> Json:
    content = {
        "replicas": spec.replicas,
        "selector": {"matchLabels": names.pod_labels(owner["name"])},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": strategy},
        "progressDeadlineSeconds": config.startup_seconds + SCHEDULE_AND_PULL_SECONDS,
        "revisionHistoryLimit": 2,
        "template": template,
    }
    deployment = child("apps/v1", "Deployment", owner, content)
    for key, record in zip((names.MODEL_KEY, names.PLACEMENT_KEY), records, strict=True):
        text = json.dumps(record.to_json(), separators=(",", ":"), sort_keys=True)
        deployment["metadata"]["annotations"][key] = text
    return deployment


def render_companions(owner: Json, spec: Spec) -> list[tuple[Json, bool]]:
    """The Service first. Each object comes with whether it should exist."""
    labels = names.pod_labels(owner["name"])
    ports = [
        {"name": name, "port": port, "targetPort": name, "appProtocol": name, "protocol": "TCP"}
        for name, port in (("http", names.HTTP_PORT), ("grpc", names.GRPC_PORT))
    ]
    service = {"selector": labels, "ports": ports[:1] if spec.tgi_router else ports}
    # Its name resolves to the pods, so that a gRPC client can keep to the one with its batches.
    headless = {"selector": labels, "ports": ports, "clusterIP": "None"}
    budget = {
        "selector": {"matchLabels": labels},
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",  # Or a crashing pod would block a drain.
    }
    return [
        (child("v1", "Service", owner, service), True),
        (child("v1", "Service", owner, headless, HEADLESS_SUFFIX), not spec.tgi_router),
        (child("policy/v1", "PodDisruptionBudget", owner, budget), spec.replicas > 1),
    ]

"""Renders the pod that runs `arriero serve`."""

import math
from pathlib import PurePosixPath

from arriero_operator import names
from arriero_operator.config import Config
from arriero_operator.names import Json
from arriero_operator.spec import Spec

CACHE_PATH = "/var/cache/arriero"
MODEL_PATH = "/mnt/model"
IMAGE_GROUP_ID = 65532

# After a pod is told to stop, proxies keep sending it requests for a moment.
UNROUTE_SECONDS = 5
DRAIN_SECONDS = 90
STARTUP_PERIOD_SECONDS = 2


def render_pod_spec(name: str, spec: Spec, config: Config) -> Json:
    volumes, mounts = _storage(spec)
    security: Json = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    if spec.cache:
        # Most provisioners hand over a volume that only root can write to.
        security |= {"fsGroup": IMAGE_GROUP_ID, "fsGroupChangePolicy": "OnRootMismatch"}
    container = {
        "name": names.CONTAINER,
        "image": config.runtime_image,
        "imagePullPolicy": config.image_pull_policy,
        "args": [_literal(argument) for argument in _arguments(name, spec)],
        "env": _environment(spec, config),
        "ports": [
            {"name": "http", "containerPort": names.HTTP_PORT, "protocol": "TCP"},
            {"name": "grpc", "containerPort": names.GRPC_PORT, "protocol": "TCP"},
        ],
        "volumeMounts": mounts,
        **_probes(config),
        "lifecycle": {"preStop": {"sleep": {"seconds": UNROUTE_SECONDS}}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    if resources := {kind: sizes for kind, sizes in spec.resources.to_json().items() if sizes}:
        container["resources"] = resources
    pod = {
        "containers": [container],
        "volumes": volumes,
        "securityContext": security,
        "automountServiceAccountToken": False,
        # A Service named "arriero" would otherwise set ARRIERO_PORT, which the runtime reads.
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": UNROUTE_SECONDS + DRAIN_SECONDS + 10,
    }
    if config.image_pull_secrets:
        pod["imagePullSecrets"] = [{"name": secret} for secret in config.image_pull_secrets]
    return pod


def _arguments(name: str, spec: Spec) -> list[str]:
    model, limits = spec.model, spec.limits
    flags = {
        "served-model-name": model.served_name or name,
        "revision": model.revision,
        "quantize": model.quantization,
        "backend": spec.backend,
        "device": "cpu",
        "max-input-tokens": limits.max_input_tokens,
        "max-total-tokens": limits.max_total_tokens,
        "max-new-tokens": limits.max_new_tokens,
        "max-batch-size": limits.max_batch_size,
        "max-concurrent-requests": limits.max_concurrent_requests,
        "drain-timeout": DRAIN_SECONDS,
    }
    given = [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
    parts = model.claim_and_path
    source = str(PurePosixPath(MODEL_PATH, parts[1])) if parts else model.source
    return ["serve", "--json-output", *given, *spec.args, "--", source]


def _literal(text: str) -> str:
    """The kubelet would replace $(HF_TOKEN) with the secret. It reads $$ as a plain $."""
    return text.replace("$", "$$")


def _environment(spec: Spec, config: Config) -> list[Json]:
    env: list[Json] = [
        {"name": "ARRIERO_CACHE_DIR", "value": CACHE_PATH},
        # NVIDIA's container runtime may otherwise show every GPU to a pod that asked for none.
        {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"},
    ]
    if config.hub_endpoint:
        env.append({"name": "HF_ENDPOINT", "value": _literal(config.hub_endpoint)})
    secrets = {"HF_TOKEN": spec.model.token_secret_ref, "ARRIERO_API_KEY": spec.api_key_secret_ref}
    for variable, secret in secrets.items():
        if secret:
            env.append({"name": variable, "valueFrom": {"secretKeyRef": secret.to_json()}})
    return env


def _storage(spec: Spec) -> tuple[list[Json], list[Json]]:
    cache_claim = spec.cache.claim_name if spec.cache else None
    cache: Json = (
        {"persistentVolumeClaim": {"claimName": cache_claim}} if cache_claim else {"emptyDir": {}}
    )
    volumes = [{"name": "tmp", "emptyDir": {}}, {"name": "cache", **cache}]
    mounts: list[Json] = [
        {"name": "tmp", "mountPath": "/tmp"},
        {"name": "cache", "mountPath": CACHE_PATH},
    ]
    if parts := spec.model.claim_and_path:
        # A pod that lists one claim as two volumes may never start.
        volume = "cache" if parts[0] == cache_claim else "model"
        if volume == "model":
            claim = {"claimName": parts[0], "readOnly": True}
            volumes.append({"name": volume, "persistentVolumeClaim": claim})
        # The whole claim, not a subPath: a Hugging Face cache links to files outside its folder.
        mounts.append({"name": volume, "mountPath": MODEL_PATH, "readOnly": True})
    return volumes, mounts


def _probes(config: Config) -> Json:
    def probe(period: int, failures: int) -> Json:
        return {
            "httpGet": {"path": "/health", "port": "http"},
            "periodSeconds": period,
            "timeoutSeconds": 5,
            "failureThreshold": failures,
        }

    startup_tries = math.ceil(config.startup_seconds / STARTUP_PERIOD_SECONDS)
    return {
        "startupProbe": probe(STARTUP_PERIOD_SECONDS, startup_tries),
        "readinessProbe": probe(5, 3),
        "livenessProbe": probe(10, 6),
    }

"""What the pods that serve and the pod that inspects have in common."""

from pathlib import PurePosixPath

from arriero.planning.backends import ImageVariant
from arriero_operator.api.spec import SecretKey, Spec
from arriero_operator.config import Config
from arriero_operator.objects import names
from arriero_operator.objects.names import Json

CACHE_PATH = "/var/cache/arriero"
MODEL_PATH = "/mnt/model"
DRAFT_PATH = "/mnt/draft"
SECRETS_PATH = "/run/secrets/arriero"
IMAGE_USER_ID = 65532
NAME_LABEL = {"app.kubernetes.io/name": "arriero-runtime"}
MANAGED_BY_LABEL = {"app.kubernetes.io/managed-by": names.OPERATOR}

RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}


def literal(text: str) -> str:
    """Escapes $ as $$, or the kubelet would replace $(HF_TOKEN) with the secret."""
    return text.replace("$", "$$")


def flags(**values: object) -> list[str]:
    given = ((name.replace("_", "-"), value) for name, value in values.items() if value is not None)
    return [literal(f"--{name}={value}") for name, value in given]


def model_argument(spec: Spec) -> str:
    parts = spec.model.claim_and_path
    return literal(str(PurePosixPath(MODEL_PATH, parts[1])) if parts else spec.model.source)


def draft_source(spec: Spec) -> str | None:
    """The value of --draft-model."""
    if not (draft := spec.model.draft):
        return None
    parts = draft.claim_and_path
    return str(PurePosixPath(DRAFT_PATH, parts[1])) if parts else draft.source


def from_secret(variable: str, secret: SecretKey | None) -> list[Json]:
    return [{"name": variable, "valueFrom": {"secretKeyRef": secret.to_json()}}] if secret else []


def hub_variables(spec: Spec, config: Config) -> list[Json]:
    """How a container reaches the model's source."""
    mirror = {"HF_ENDPOINT": config.hub_endpoint} if config.hub_endpoint else {}
    values = (mirror | config.pod_variables).items()
    plain: list[Json] = [{"name": name, "value": literal(value)} for name, value in values]
    return plain + from_secret("HF_TOKEN", spec.model.token_secret_ref)


def mount_secret(pod: Json, name: str, source: Json) -> str:
    """Mounts a Secret in the runtime's container, and returns its folder.

    It is optional, as a pod that waits for a volume says why only in Events.
    """
    folder = f"{SECRETS_PATH}/{name}"
    pod["volumes"].append({"name": f"arriero-{name}", "secret": source | {"optional": True}})
    mount = {"name": f"arriero-{name}", "mountPath": folder, "readOnly": True}
    pod["containers"][0]["volumeMounts"].append(mount)
    return folder


def identity_metadata(spec: Spec) -> Json:
    """Azure gives a service account's identity only to pods that ask with this label."""
    from_azure = any(source.startswith("az://") for source in spec.model.sources)
    from_azure |= spec.model.adapters is not None  # One may be added without a restart.
    asks = from_azure and spec.template_spec.get("serviceAccountName")
    return {"labels": {"azure.workload.identity/use": "true"}} if asks else {}


def assigns_user_ids(platform: str | None) -> bool:
    """OpenShift picks each pod's user and group from its project's range, and refuses others."""
    return platform == "openshift"


# NVIDIA's container runtime may otherwise show every GPU to a container that asked for none.
NO_GPU = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}


def base_pod(
    spec: Spec,
    config: Config,
    kind: str,
    image: ImageVariant,
    cache_claim: str | None,
    platform: str | None,
) -> Json:
    """A pod's spec with one container, which has the runtime's image and the model's volumes."""
    cache: Json = (
        {"persistentVolumeClaim": {"claimName": cache_claim}} if cache_claim else {"emptyDir": {}}
    )
    volumes = [{"name": "tmp", "emptyDir": {}}, {"name": "cache", **cache}]
    mounts: list[Json] = [
        {"name": "tmp", "mountPath": "/tmp"},
        {"name": "cache", "mountPath": CACHE_PATH},
    ]
    # A pod that lists one claim as two volumes may never start.
    volume_of = {cache_claim: "cache"}
    models = ("model", spec.model, MODEL_PATH), ("draft", spec.model.draft, DRAFT_PATH)
    for name, model, path in models:
        if not (model and (parts := model.claim_and_path)):
            continue
        if (volume := volume_of.setdefault(parts[0], name)) == name:
            claim = {"claimName": parts[0], "readOnly": True}
            volumes.append({"name": volume, "persistentVolumeClaim": claim})
        # The whole claim, not a subPath: a Hugging Face cache links to files outside its folder.
        mounts.append({"name": volume, "mountPath": path, "readOnly": True})

    env = [{"name": "ARRIERO_CACHE_DIR", "value": CACHE_PATH}, *hub_variables(spec, config)]
    container = {
        "name": names.CONTAINER,
        "image": config.image_for(image),
        "imagePullPolicy": config.image_pull_policy,
        "env": env if kind == "gpu" else [*env, NO_GPU],
        "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": RESTRICTED,
    }
    security: Json = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    if cache_claim and not assigns_user_ids(platform):
        # Most provisioners hand over a volume that only root can write to.
        security |= {"fsGroup": IMAGE_USER_ID, "fsGroupChangePolicy": "OnRootMismatch"}
    pod: Json = {
        "containers": [container],
        "volumes": volumes,
        "securityContext": security,
        "automountServiceAccountToken": False,
        # A Service named "arriero" would otherwise set ARRIERO_PORT, which the runtime reads.
        "enableServiceLinks": False,
    }
    if config.image_pull_secrets:
        pod["imagePullSecrets"] = [{"name": secret} for secret in config.image_pull_secrets]
    if secret := spec.credentials_secret_ref:
        # Files and not envFrom, with which a spec could set any variable, as a podTemplate can.
        folder = mount_secret(pod, "credentials", {"secretName": secret.name})
        pod["containers"][0]["env"].append({"name": "ARRIERO_CREDENTIALS_DIR", "value": folder})
    return pod


def same_node_as_servers(name: str) -> Json:
    """A pod affinity term for the node that the service's serving pods are on."""
    selector = {"matchLabels": names.pod_labels(name)}
    return {"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"}


def managed_metadata(name: str, content: object, component: str = "server") -> Json:
    """Our labels and annotations. The owner's are not copied, or Argo CD would adopt children."""
    return {
        "labels": {
            **names.pod_labels(name),
            names.COMPONENT_KEY: component,
            **NAME_LABEL,
            **MANAGED_BY_LABEL,
        },
        "annotations": {names.OWNER_KEY: name, names.DIGEST_KEY: names.digest(content)},
    }


def child(api_version: str, kind: str, owner: Json, spec: Json, suffix: str = "") -> Json:
    reference = {
        "apiVersion": names.API_VERSION,
        "kind": names.KIND,
        "name": owner["name"],
        "uid": owner["uid"],
        "controller": True,
        "blockOwnerDeletion": True,
    }
    metadata = {
        "name": names.child_name(owner["name"] + suffix),
        "namespace": owner["namespace"],
        "ownerReferences": [reference],
        **managed_metadata(owner["name"], spec),
    }
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}

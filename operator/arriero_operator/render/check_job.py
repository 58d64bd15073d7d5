"""Renders the Job that runs `arriero check` on a pod's own arguments, in that pod's own image."""

from arriero.planning.aliases import as_our_flags
from arriero.planning.reports import REQUIRE_FILES_VARIABLE
from arriero_operator.api.records import InspectedModel, Pool
from arriero_operator.api.wording import CONFIG_MAPS_PATH
from arriero_operator.objects import names
from arriero_operator.objects.names import Json
from arriero_operator.objects.patch import merge
from arriero_operator.objects.quantities import amount
from arriero_operator.render import common, job
from arriero_operator.render.node_cache import is_node_cache

SUFFIX = "-check"

_CONTAINER_FIELDS = {
    *("name", "image", "imagePullPolicy", "env", "envFrom"),
    *("volumeMounts", "securityContext"),
}
_SERVING_FIELDS = {
    *("affinity", "containers", "initContainers", "readinessGates", "resourceClaims"),
    *("resources", "topologySpreadConstraints"),
}
_CLAIMS = {"persistentVolumeClaim", "ephemeral"}


def render_check_job(
    owner: Json, template: Json, model: InspectedModel, pool: Pool, site: job.Site = job.ANYWHERE
) -> Json | None:
    """Returns None if the podTemplate makes the pod run anything but `arriero serve`."""
    pod = template["spec"]
    containers = [*pod.get("initContainers", ()), *pod.get("containers", ())]
    runtime: Json = next((each for each in containers if each["name"] == names.CONTAINER), {})
    if "command" in runtime or runtime.get("args", [])[:1] != ["serve"]:
        return None
    options = [*_sizes(runtime, model, pool), *common.flags(output="/dev/termination-log")]
    container = {key: value for key, value in runtime.items() if key in _CONTAINER_FIELDS}
    container["args"] = ["check", *options, "--", *runtime["args"][1:]]
    # The requests are small, as it must fit beside the pods that fill the node.
    container["resources"] = {
        "requests": {"cpu": "10m", "memory": "128Mi"},
        "limits": {"cpu": "1", "memory": "512Mi"},
    }

    # It runs on the pool's nodes, so that one of them has the image when the old pod stops.
    spec = {key: value for key, value in pod.items() if key not in _SERVING_FIELDS}
    if nodes := pod.get("affinity", {}).get("nodeAffinity"):
        spec["affinity"] = {"nodeAffinity": nodes}
    spec |= {
        "containers": [merge(container, {"env": [common.NO_GPU, *_file_variables(runtime)]})],
        # Claims are not mounted: one may be attached elsewhere, and its first pod decides its zone.
        # Nor is the node cache, which would evict other models to make room.
        "volumes": [
            {"name": volume["name"], "emptyDir": {}}
            if _CLAIMS & volume.keys() or is_node_cache(volume)
            else volume
            for volume in pod.get("volumes", ())
        ],
    }
    return job.render_job(owner, {"metadata": template["metadata"], "spec": spec}, "check", site)


def _file_variables(runtime: Json) -> list[Json]:
    """Our own chat template must be there. One that `args` name may be on a claim, which is not."""
    flags = as_our_flags([str(each) for each in runtime["args"]])
    named = [flag for flag in flags if flag.partition("=")[0] == "--chat-template"]
    is_ours = named and named[-1].startswith(f"--chat-template={CONFIG_MAPS_PATH}/")
    return [{"name": REQUIRE_FILES_VARIABLE, "value": "1"}] if is_ours else []


def _sizes(runtime: Json, model: InspectedModel, pool: Pool) -> list[str]:
    """The flags for a memory check. There are none if the user's args select another device."""
    devices = {each for each in runtime["args"] if str(each).startswith("--device")}
    if devices != {f"--device={pool.kind}"}:
        return []
    limit = runtime.get("resources", {}).get("limits", {}).get("memory")
    memory = pool.device_memory_bytes or (limit and amount("memory", limit)) or None
    return common.flags(
        facts=model.as_report(),
        draft_facts=model.draft and model.draft.as_report(),
        memory=None if pool.fraction == "share" else memory,  # The runtime sees the whole GPU.
        devices=pool.ways,
    )

"""Renders the pod that runs `arriero serve`."""

import math
from dataclasses import replace

from arriero.planning.aliases import as_our_flags
from arriero.planning.reports import PLAN_VARIABLE, encode_plan
from arriero_operator.api.records import Pool
from arriero_operator.api.spec import ConfigMapKey, SecretKey, Spec
from arriero_operator.api.wording import ADAPTER_CLAIMS_PATH, CONFIG_MAPS_PATH
from arriero_operator.config import Config
from arriero_operator.objects import names
from arriero_operator.objects.names import Json
from arriero_operator.objects.patch import merge
from arriero_operator.objects.quantities import Amounts, to_quantity
from arriero_operator.placement.constraints import REQUIRED
from arriero_operator.placement.sizing import ROUTER_REQUESTS, PlacementRequest, Size
from arriero_operator.render import adapters, common
from arriero_operator.render.limits import add_limits
from arriero_operator.render.node_cache import use_node_cache

# After a pod is told to stop, proxies keep sending it requests for a moment.
UNROUTE_SECONDS = 5
DRAIN_SECONDS = 90
STARTUP_PERIOD_SECONDS = 2

_SOCKET_FOLDER = "/run/shard"
_NOT_FOR_ROUTER = (
    *(common.CACHE_PATH, common.DRAFT_PATH, common.SECRETS_PATH, "/dev/shm"),
    *(adapters.LISTS_PATH, ADAPTER_CLAIMS_PATH),
)
_PRE_STOP = {"preStop": {"sleep": {"seconds": UNROUTE_SECONDS}}}


def render_pod(
    name: str,
    request: PlacementRequest,
    pool: Pool,
    config: Config,
    limits: Amounts | None = None,
    as_released: bool = False,
) -> Json:
    """Renders our pod template, applies the user's patch, then adds the placement constraints.

    `limits` are those that the namespace demands. `as_released` leaves out what release 0.1
    did not render: the plan, the file of API keys, and the router's room for a large batch.
    """
    spec, size = request.spec, request.size(pool)
    cache_claim = spec.cache.claim_name if spec.cache else None
    pod = common.base_pod(spec, config, pool.kind, size.image, cache_claim, pool.platform)
    runtime = pod["containers"][0]
    port_name = "runtime" if spec.tgi_router else "http"
    port = names.PORT_BEHIND_ROUTER if spec.tgi_router else names.HTTP_PORT
    runtime |= {
        "args": _arguments(name, request, pool, size, config),
        "ports": [_port(port_name, port), _port("grpc", names.GRPC_PORT)],
        "resources": size.resources,
        "lifecycle": _PRE_STOP,
        **_probes(port_name, config),
    }
    runtime["env"] += common.from_secret("ARRIERO_API_KEY", spec.api_key_secret_ref)
    if not as_released:  # Variables and not flags, as an older runtime image would refuse a flag.
        expected = request.expected_plan(pool)
        if size.plan.support.larger_steps and not size.fixes_kv_cache:
            expected = replace(expected, kv_cache_tokens=spec.limits.kv_cache_tokens)
        plan = common.literal(encode_plan(expected))
        runtime["env"].append({"name": PLAN_VARIABLE, "value": plan})
        if spec.api_key_secret_ref:
            _mount_api_keys(pod, spec.api_key_secret_ref)
    pod["terminationGracePeriodSeconds"] = UNROUTE_SECONDS + DRAIN_SECONDS + 10
    pod["topologySpreadConstraints"] = [
        {
            "maxSkew": 1,
            "topologyKey": key,
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": names.pod_labels(name)},
        }
        for key in ("kubernetes.io/hostname", "topology.kubernetes.io/zone")
    ]
    if pool.hosts > 1:  # A group's pods should be close together, not spread.
        del pod["topologySpreadConstraints"]
    if request.cache_label:
        use_node_cache(pod, request, size)
    if size.shared_memory_bytes:
        shared = {"medium": "Memory", "sizeLimit": to_quantity("memory", size.shared_memory_bytes)}
        pod["volumes"].append({"name": "shm", "emptyDir": shared})
        runtime["volumeMounts"].append({"name": "shm", "mountPath": "/dev/shm"})
    if chat_template := spec.model.chat_template:
        _mount_chat_template(pod, chat_template.config_map_key_ref)
    if spec.lora_ranks:
        adapters.mount_adapters(pod, name, spec)
    if pool.kind == "gpu" and config.gpu_runtime_class:
        pod["runtimeClassName"] = config.gpu_runtime_class
    if spec.tgi_router:
        pod["volumes"].append({"name": "shard", "emptyDir": {}})
        runtime["volumeMounts"].append({"name": "shard", "mountPath": _SOCKET_FOLDER})
        router = _router(request, size, runtime["volumeMounts"], config, as_released)
        if not common.assigns_user_ids(pool.platform):
            # Its image runs as root, and the socket belongs to the runtime's user.
            router["securityContext"] = common.RESTRICTED | {"runAsUser": common.IMAGE_USER_ID}
        pod["containers"].append(router)

    template = merge({"metadata": common.identity_metadata(spec), "spec": pod}, spec.pod_patch)
    add_limits(template, limits or {})
    pod = template["spec"]
    _constrain(pod, name, request, pool)
    if spec.tgi_router:
        _make_sidecar(pod)
    metadata = common.managed_metadata(name, template)
    metadata["annotations"][names.POOL_KEY] = pool.id
    if spec.lora_ranks:
        metadata["annotations"] |= adapters.pod_annotations(spec)
    return merge(template, {"metadata": metadata})


def _mount_api_keys(pod: Json, secret: SecretKey) -> None:
    """The kubelet updates the file. ARRIERO_API_KEY stays, or an older image would be left open."""
    source = {"secretName": secret.name, "items": [{"key": secret.key, "path": "keys"}]}
    file = f"{common.mount_secret(pod, 'api-key', source)}/keys"
    pod["containers"][0]["env"].append({"name": "ARRIERO_API_KEY_FILE", "value": file})


def _chat_template_path(spec: Spec) -> str | None:
    if not spec.model.chat_template:
        return None
    source = spec.model.chat_template.config_map_key_ref
    return f"{CONFIG_MAPS_PATH}/{source.name}/{source.key}"


def _mount_chat_template(pod: Json, source: ConfigMapKey) -> None:
    # Optional, so that the runtime starts and reports what is missing. A pod that waits for a
    # volume says why only in Events, and the operator may lack the right to read those.
    items = [{"key": source.key, "path": source.key}]
    config_map = {"name": source.name, "items": items, "optional": True}
    pod["volumes"].append({"name": "chat-template", "configMap": config_map})
    path = f"{CONFIG_MAPS_PATH}/{source.name}"
    pod["containers"][0]["volumeMounts"].append(
        {"name": "chat-template", "mountPath": path, "readOnly": True}
    )


def _arguments(
    name: str, request: PlacementRequest, pool: Pool, size: Size, config: Config
) -> list[str]:
    spec, limits = request.spec, request.spec.limits
    # Without a limit the runtime would start a thread for each of the node's cores.
    threads = None if "cpu" in size.limits else max(1, math.ceil(size.requests["cpu"] / 1000))
    sizes = {
        "max_input_tokens": limits.max_input_tokens,
        "max_total_tokens": size.context_tokens,
        "max_batch_total_tokens": size.kv_tokens if size.fixes_kv_cache else None,
    }
    if size.plan.pools:  # With no answer and no KV cache, a step's size decides the memory.
        # The runtime takes the lower of the two limits, so one in args could not raise ours.
        is_given = any(flag.startswith("--max-total-tokens=") for flag in as_our_flags(spec.args))
        sizes = {"max_input_tokens": None if is_given else size.context_tokens}
        sizes["max_batch_prefill_tokens"] = size.plan.step_tokens
    given = common.flags(
        served_model_name=spec.model.served_name or name,
        revision=request.facts.revision,
        quantize=spec.model.quantization,
        chat_template=_chat_template_path(spec),
        draft_model=common.draft_source(spec),
        draft_revision=request.draft_facts and request.draft_facts.revision,
        backend=spec.backend,
        device=pool.kind,
        n_threads=threads,
        **sizes,
        # The memory request does not cover a host KV cache.
        host_cache_tokens=0 if "host_cache_tokens" in size.plan.backend.options else None,
        max_new_tokens=limits.max_new_tokens,
        max_batch_size=limits.max_batch_size,
        max_concurrent_requests=limits.max_concurrent_requests,
        drain_timeout=DRAIN_SECONDS,
    )
    if spec.lora_ranks:
        file = f"{adapters.LISTS_PATH}/{adapters.list_for(spec.model)}"
        given += common.flags(lora_file=file, max_total_lora_rank=spec.lora_ranks)
    if pool.hosts > 1:  # One host may download for as long as the start-up probe allows.
        given += common.flags(hosts=pool.hosts, join_timeout=config.startup_seconds)
    if spec.tgi_router:
        given += common.flags(uds_path=f"{_SOCKET_FOLDER}/shard", port=names.PORT_BEHIND_ROUTER)
    own = [*map(common.literal, spec.args)]
    if size.plan.pools:  # Last, as a pod that is told its plan generates if its task is auto.
        own += common.flags(task=request.task)
    return ["serve", "--json-output", *given, *own, "--", common.model_argument(spec)]


def _router(
    request: PlacementRequest, size: Size, mounts: list[Json], config: Config, as_released: bool
) -> Json:
    spec, limits = request.spec, request.spec.limits
    assert spec.tgi_router
    inputs = limits.max_input_tokens or size.context_tokens - 1
    requests = limits.max_concurrent_requests if as_released else limits.concurrent_requests
    arguments = common.flags(
        master_shard_uds_path=f"{_SOCKET_FOLDER}/shard-0",
        hostname="0.0.0.0",  # It would otherwise take $HOSTNAME, which is the pod's name.
        port=names.HTTP_PORT,
        tokenizer_name=common.model_argument(spec).replace("$$", "$").removeprefix("hf://"),
        revision=request.facts.revision,
        max_input_tokens=inputs,
        max_total_tokens=size.context_tokens,
        max_batch_prefill_tokens=inputs,  # TGI needs this much if prefill is not chunked.
        # The runtime may find memory for more slots, but only these are certain.
        max_batch_size=size.plan.slots,
        max_concurrent_requests=requests,
    )
    env = [{"name": name, "value": "/tmp/router"} for name in ("HOME", "HF_HOME")]
    env += [{"name": "HUGGINGFACE_HUB_CACHE", "value": "/tmp/router/hub"}, common.NO_GPU]
    env += common.hub_variables(spec, config)
    return {
        "name": names.ROUTER,
        "image": spec.tgi_router.image,
        "command": ["text-generation-router"],
        "args": ["--json-output", *arguments],
        "env": env + common.from_secret("API_KEY", spec.api_key_secret_ref),
        "ports": [_port("http", names.HTTP_PORT)],
        "volumeMounts": [m for m in mounts if not m["mountPath"].startswith(_NOT_FOR_ROUTER)],
        "resources": {"requests": ROUTER_REQUESTS},
        "lifecycle": _PRE_STOP,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": common.RESTRICTED,
        **_probes("http", config),
    }


def _make_sidecar(pod: Json) -> None:
    """Makes the runtime a native sidecar, so the router starts after it and stops before it."""
    containers = pod.get("containers", [])
    ours = [c | {"restartPolicy": "Always"} for c in containers if c["name"] == names.CONTAINER]
    pod["initContainers"] = [*pod.get("initContainers", ()), *ours]
    pod["containers"] = [c for c in containers if c["name"] != names.CONTAINER]


def _constrain(pod: Json, name: str, request: PlacementRequest, pool: Pool) -> None:
    constraints = request.constraints(pool)
    affinity: Json = {}
    if constraints.selector:
        pod["nodeSelector"] = constraints.selector
    if constraints.tolerations:
        pod["tolerations"] = constraints.tolerations
    if constraints.terms:
        affinity["nodeAffinity"] = {REQUIRED: {"nodeSelectorTerms": constraints.terms}}
    if request.one_node:  # A replica on another node would wait for the volume for ever.
        theirs = pod.get("affinity", {}).get("podAffinity", {}).get(REQUIRED, [])
        affinity["podAffinity"] = {REQUIRED: [*theirs, common.same_node_as_servers(name)]}
    if affinity:
        pod["affinity"] = merge(pod.get("affinity", {}), affinity)


def _port(name: str, number: int) -> Json:
    return {"name": name, "containerPort": number, "protocol": "TCP"}


def _probes(port: str, config: Config) -> Json:
    def probe(period: int, failures: int) -> Json:
        return {
            "httpGet": {"path": "/health", "port": port},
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

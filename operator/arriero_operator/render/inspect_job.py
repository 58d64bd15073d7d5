"""Renders the Job that runs `arriero inspect`, so that the operator needs no Secret or network."""

from arriero.planning.aliases import as_our_flags
from arriero.planning.reports import OPTIONS_GIVEN_VARIABLE, TERMINATION_LOG
from arriero_operator.api.spec import Spec
from arriero_operator.config import Config
from arriero_operator.objects import names
from arriero_operator.objects.names import Json
from arriero_operator.objects.patch import merge
from arriero_operator.placement.constraints import PREFERRED, TOLERATIONS, system_selector
from arriero_operator.render import common, job

SUFFIX = "-inspect"

# Of podTemplate, the Job takes only what it needs to reach the model and to get a node.
_CONTAINER_FIELDS = {"name", "image", "imagePullPolicy", "env", "envFrom", "volumeMounts"}
_SERVING_FIELDS = {"affinity", "readinessGates", "resourceClaims", "resources", "runtimeClassName"}


def inspect_variables(spec: Spec) -> dict[str, str]:
    """What lets more models load. Not flags, which the runtime of an older release would refuse."""
    variables = {OPTIONS_GIVEN_VARIABLE: "true"}
    if spec.task in ("embed", "generate"):  # A reranker's own files say that it is one.
        variables["ARRIERO_TASK"] = spec.task
    if "--trust-remote-code" in as_our_flags(spec.args):
        variables["ARRIERO_TRUST_REMOTE_CODE"] = "true"
    return variables


def render_inspect_job(
    owner: Json,
    spec: Spec,
    config: Config,
    cache_claim: str | None,
    on_accelerators: bool,
    site: job.Site = job.ANYWHERE,
) -> Json:
    tolerations = [*TOLERATIONS["tpu"], *TOLERATIONS["gpu"]] if on_accelerators else []
    pod = common.base_pod(spec, config, "cpu", "cpu", cache_claim, site.platform)
    pod["nodeSelector"] = system_selector(config.architecture, spec.template_spec)
    options = common.flags(revision=spec.model.revision, output=TERMINATION_LOG)
    pod["containers"][0]["env"] += [
        {"name": name, "value": value} for name, value in inspect_variables(spec).items()
    ]
    pod["containers"][0] |= {
        "args": ["inspect", *options, "--", common.model_argument(spec)],
        "resources": {
            "requests": {"cpu": "50m", "memory": "256Mi"},
            "limits": {"cpu": "1", "memory": "1Gi"},
        },
    }
    if spec.model.claim_and_path:  # A volume may be attached where the old pods run.
        term = {"weight": 100, "podAffinityTerm": common.same_node_as_servers(owner["name"])}
        pod["affinity"] = {"podAffinity": {PREFERRED: [term]}}

    theirs = merge({"metadata": common.identity_metadata(spec)}, spec.pod_patch)
    patch = {k: v for k, v in theirs.get("spec", {}).items() if k not in _SERVING_FIELDS}
    patch["containers"] = [
        {key: value for key, value in container.items() if key in _CONTAINER_FIELDS}
        for container in patch.get("containers", ())
        if container["name"] == names.CONTAINER
    ]
    template = merge({"metadata": theirs.get("metadata", {}), "spec": pod}, {"spec": patch})
    template["spec"]["tolerations"] = [*tolerations, *patch.get("tolerations", ())]
    return job.render_job(owner, template, "inspect", site)

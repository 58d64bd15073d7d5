"""Plans for the backends that tests load in their own process."""

import os
from unittest import mock

from arriero.model.facts import facts_if_converted, read_facts
from arriero.planning.hardware import Hardware
from arriero.planning.options import PlanOptions
from arriero.planning.plan import make_plan


def cpu_plan(checkpoint, backend, weight_type, limits, cache=None, **options):
    asked = PlanOptions(backend, weight_type, limits=limits, **options)
    facts = (cache and facts_if_converted(checkpoint, cache)) or read_facts(checkpoint)
    return make_plan(facts, Hardware("cpu"), asked)


def load_llamacpp(checkpoint, cache, settings, limits, weight_type=None):
    from arriero.backends.llamacpp import loader

    plan = cpu_plan(
        checkpoint,
        "llamacpp",
        weight_type,
        limits,
        cache,
        type_k=settings.type_k,
        type_v=settings.type_v,
        disable_flash_attention=not settings.flash_attention,
    )
    return loader.load(checkpoint, cache, plan, settings)


def serve_options_of(pod_spec):
    """The options that the pod's runtime parses from its arguments and variables."""
    from arriero.cli.main import parse_serve_arguments

    containers = [*pod_spec.get("initContainers", ()), *pod_spec["containers"]]
    [runtime] = [each for each in containers if each["name"] == "runtime"]
    variables = {each["name"]: each["value"] for each in runtime["env"] if "value" in each}
    with mock.patch.dict(os.environ, variables):
        return parse_serve_arguments(runtime["args"][1:])


def installed(*unusable):
    """Stands in for probing the frameworks. The named backends cannot use the accelerator."""

    def probe(backend, kind):
        is_unusable = backend.name in unusable and (kind != "cpu" or len(backend.devices) == 1)
        return f"no {backend.name}" if is_unusable else None

    return probe

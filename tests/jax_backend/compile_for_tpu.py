"""Compiles a step with the real TPU compiler, which needs no TPU, and prints what it says as JSON.

A program of its own, since libtpu reads its settings once, when it is loaded.
"""

import hashlib
import importlib.metadata
import json
import sys

from jax.experimental import topologies

from arriero.backends.jax import loader, programs
from arriero.backends.loading import Sizes
from arriero.model import memory
from arriero.model.cache import write_atomically
from arriero.model.config import parse_config
from arriero.model.rope import RopeOverride
from tests.support.jax_backend import PROGRAMS
from tests.support.llamas import facts_of


def main(case):
    devices = topologies.get_topology_desc(platform="tpu", topology_name=case["topology"]).devices
    config = parse_config(case["config"], RopeOverride())
    facts = memory.stored_as(facts_of(case["config"]), case["weight_type"])
    sizes = Sizes(context_tokens=8192)
    available = int(case["device_bytes"] * memory.USABLE_DEVICE_SHARE)
    tuning = loader.TUNING["tpu"]
    plan = loader.make_plan(
        config, facts, "tpu", devices[: case["chips"]], available, sizes, tuning
    )

    shapes = plan.shapes
    if case["program"] == "sample":
        report = compile_once(programs.lower_sample(plan, shapes.output_buckets[-1]), case)
    else:
        report = compile_once(
            programs.lower_forward(plan, shapes.token_buckets[case["bucket"]]), case
        )
    print(json.dumps(report | {"kv_tokens": shapes.capacity.total_tokens}))


def compile_once(lowered, case):
    """JAX's own cache cannot load a program without the device, so this keeps the report."""
    key = [lowered.as_text(), case["topology"], importlib.metadata.version("libtpu")]
    path = PROGRAMS / "tpu" / hashlib.sha256(json.dumps(key).encode()).hexdigest()
    if not path.exists():
        program = lowered.compile()
        sizes, text = program.memory_analysis(), program.as_text()
        report = {
            "has_kernel": "ragged_paged_attention" in text and "tpu_custom_call" in text,
            "arguments": sizes.argument_size_in_bytes,
            "aliased": sizes.alias_size_in_bytes,
            "temporary": sizes.temp_size_in_bytes,
        }
        write_atomically(path, json.dumps(report))
    return json.loads(path.read_text())


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))

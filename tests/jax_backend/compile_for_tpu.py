"""Compiles a step with the real TPU compiler, which needs no TPU, and prints its report as JSON.

It is a separate program, since libtpu reads its settings once, when it is loaded.
"""

import hashlib
import importlib.metadata
import json
import sys

import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

from arriero.backends.jax import programs
from arriero.backends.jax.model_spec import AXIS
from arriero.model.cache import write_atomically
from tests.jax_backend.tpu_cases import Case
from tests.support.jax_backend import PROGRAMS


def main(fields, program, bucket):
    case = Case(**fields)
    topology = f"{case.generation}:{case.topology}"
    devices = topologies.get_topology_desc(platform="tpu", topology_name=topology).devices
    spec = case.spec(Mesh(np.array(devices[: case.chips]), (AXIS,)))
    shapes = spec.shapes
    if program == "sample":
        lowered = programs.lower_sample(spec, shapes.output_buckets[bucket])
    else:
        lowered = programs.lower_forward(spec, shapes.token_buckets[bucket])
    print(json.dumps(compile_once(lowered, topology) | {"kv_tokens": shapes.capacity.total_tokens}))


def compile_once(lowered, topology):
    """JAX's own cache cannot load a program without the device, so this caches the report."""
    key = [lowered.as_text(), topology, importlib.metadata.version("libtpu")]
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
    main(*json.loads(sys.argv[1]))

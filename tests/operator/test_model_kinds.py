"""What the operator renders and advises for hybrid, windowed and quantized models."""

import pytest

from arriero_operator.render.pod import render_pod
from tests.operator.specs import model
from tests.operator.world import CONFIG, World, request_of
from tests.planning.test_layouts import HYBRID, WINDOWED
from tests.support import nodes

LONG = {"hardware": [{"kind": "gpu"}], "limits": {"maxTotalTokens": 131072}}
GGUF = "name a GGUF of the model if there is one"


def test_tgis_router_batches_no_more_than_the_default_slots_of_a_hybrid():
    spec = {"facts": HYBRID, "tgiRouter": {"image": "tgi"}}
    pool = World(nodes.l4()).place(**spec).placement.pool
    router = render_pod("llm", request_of(**spec), pool, CONFIG)["spec"]["containers"][0]
    assert "--max-batch-size=16" in router["args"]


@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        ({"hardware": [{"kind": "tpu"}]}, "list more in spec.hardware"),
        ({"hardware": [{"kind": "gpu", "type": "t4"}]}, f"{GGUF}, or list more in spec.hardware"),
        ({"backend": "jax"}, "remove spec.backend"),
        (model(quantization="Q8_0"), f"remove model.quantization, or {GGUF}"),
    ],
)
def test_no_node_or_limit_is_advised_where_none_would_help(spec, advice):
    problem = World(nodes.t4(), nodes.tpu("v6e", 1)).place(facts=HYBRID, **spec).problem
    assert problem.endswith(f"To go on, {advice}.")


def test_a_smaller_batch_is_advised_for_windows_and_does_help():
    assert "lower limits.maxBatchSize" in World(nodes.l4()).place(facts=WINDOWED, **LONG).problem
    fewer = LONG | {"limits": LONG["limits"] | {"maxBatchSize": 4}}
    assert World(nodes.l4()).hardware(facts=WINDOWED, **fewer) == "1 x l4"

"""The plan of a draft model, and what it adds to its target's."""

import dataclasses

import pytest

from arriero.planning.draft import with_draft
from arriero.planning.errors import PlanError
from arriero.planning.hardware import Hardware
from arriero.planning.options import PlanOptions, RequestedLimits
from arriero.planning.plan import make_plan
from arriero.units import GIB
from tests.support.llamas import FACTS_1B, FACTS_8B


def plans(hardware, draft=FACTS_1B, **options):
    alone = make_plan(FACTS_8B, hardware, PlanOptions(**options))
    return alone, with_draft(alone, draft)


@pytest.mark.parametrize("kind", ["cpu", "gpu", "tpu"])
def test_the_draft_adds_its_memory_and_disk(kind):
    alone, plan = plans(Hardware(kind))
    assert plan.draft.backend is alone.backend
    assert plan.needs.total(0) == alone.needs.total(0) + plan.draft.total_bytes()
    assert plan.disk_bytes(True) - plan.disk_bytes(True, downloads_draft=False) > 2 * GIB
    assert plan.disk_bytes(True, downloads_draft=False) > alone.disk_bytes(True)


def test_a_target_that_fills_the_device_leaves_room_for_the_draft():
    alone, plan = plans(Hardware("gpu", memory_bytes=24 * GIB))
    assert plan.kv_cache_tokens < alone.kv_cache_tokens
    assert 23.9 * GIB < plan.total_bytes() <= 24 * GIB


def test_the_draft_keeps_its_own_weight_type_kv_type_and_context():
    limits = RequestedLimits(context_tokens=16384)
    short = dataclasses.replace(FACTS_1B, context_length=2048)
    _, plan = plans(Hardware("cpu"), short, quantize="Q4_K_M", type_k="Q8_0", limits=limits)
    draft = plan.draft
    assert (draft.weight_type, draft.options.type_k, draft.context_tokens) == ("Q8_0", "F16", 2048)


@pytest.mark.parametrize(("kind", "devices"), [("gpu", 1), ("tpu", 4)])
def test_only_jax_splits_the_draft_as_it_does_the_target(kind, devices):
    assert plans(Hardware(kind, 4))[1].draft.devices == devices


@pytest.mark.parametrize(
    ("hardware", "changes", "message"),
    [
        (Hardware("tpu", 4, hosts=2), {}, "--draft-model cannot span hosts"),
        (Hardware("cpu"), {"vocab_size": 49152}, "has 49152 tokens, and the model 128256"),
        (Hardware("tpu"), {"architecture": "olmo"}, "--draft-model cannot run beside the model"),
    ],
)
def test_a_draft_that_cannot_work_is_refused_by_name(hardware, changes, message):
    with pytest.raises(PlanError, match=message):
        plans(hardware, dataclasses.replace(FACTS_1B, **changes))

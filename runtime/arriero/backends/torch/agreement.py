"""Holds what the probe saw of a model against what the device can do and what the plan assumes."""

import logging
from collections import Counter
from dataclasses import replace

from arriero.backends.torch.attention.probe import AttentionProbe
from arriero.backends.torch.devices.base import Device
from arriero.errors import ModelError
from arriero.planning.plan import Plan

log = logging.getLogger(__name__)


def check_device(probe: AttentionProbe, device: Device, family: str) -> None:
    lacking = [device.lacks(layer) for layer in probe.layers]
    if device.backend == "torch-xla" and probe.cached:
        lacking.append("recurrent layers")
    if feature := next(filter(None, lacking), None):
        raise ModelError(
            f"The architecture {family!r} has {feature}, which {device.backend} lacks; "
            "use the torch backend, on a GPU or a CPU."
        )


def agreed_plan(plan: Plan, probe: AttentionProbe) -> Plan:
    """The plan's facts come from config.json, which a model's own code may read differently."""
    facts = plan.served
    planned, kept = facts.state_bytes or 0, sum(layer.state_bytes for layer in probe.cached)
    if planned != kept:
        raise ModelError(
            f"The architecture {facts.architecture!r} keeps {kept} bytes of recurrent state for "
            f"each sequence, where its config.json implies {planned}; use the config.json that "
            "belongs with these weights."
        )
    unseen: Counter[int | None] = Counter()
    for group in facts.kv_layout:
        if group.window and group.window < facts.context_length:
            unseen[group.window] += group.layers
    unseen -= Counter(layer.window for layer in probe.layers if layer.reads is None)
    if not unseen:
        return plan
    # The plan would count on a small pool for layers that need the whole one.
    log.warning("Not all layers have the window that config.json gives, so all keep every token")
    groups = tuple(replace(group, window=None) for group in facts.kv_layout)
    return replace(plan, served=replace(facts, kv_groups=groups))

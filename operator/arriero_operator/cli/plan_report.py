"""What `kubectl arriero plan` prints."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from arriero.planning.plan import Plan
from arriero_operator.api.records import Pool
from arriero_operator.objects.names import Key
from arriero_operator.objects.quantities import GIB
from arriero_operator.placement.sizing import PlacementRequest, Size
from arriero_operator.placement.stickiness import Decision

_NO_NODE = "No node can run it yet. Its pods stay Pending until a node autoscaler, or you, add one."


class Result(NamedTuple):
    request: PlacementRequest
    decision: Decision
    needs_node: bool
    """Whether the chosen hardware has no node that could hold a replica."""


Results = dict[Key, Result]


def as_json(results: Results) -> str:
    items = [
        {
            "namespace": namespace,
            "name": name,
            "task": request.task,
            "placement": decision.placement.to_json(),
            "problem": decision.problem,
            "needsNode": needs_node,
        }
        for (namespace, name), (request, decision, needs_node) in results.items()
    ]
    return json.dumps(items, indent=2)


def as_table(results: Results) -> str:
    return "\n\n".join(_report(key, *result) for key, result in results.items())


def _report(key: Key, request: PlacementRequest, decision: Decision, needs_node: bool) -> str:
    facts, placement = request.facts, decision.placement
    title = f"{'/'.join(key)}: {facts.architecture}, {_count(facts.parameters)} parameters"
    rows = [("HARDWARE", "VERDICT", "WHY")]
    rows += [(each.option, "passed over", each.reason) for each in placement.passed_over]
    notes = [decision.problem] if decision.problem else []
    if decision.deploy and (pool := placement.pool):
        size = request.size(pool)
        fit = f"needs {size.needed_bytes / GIB:.1f} GiB"
        if pool.device_memory_bytes:
            fit += f" of each device's {pool.device_memory_bytes / GIB:.1f}"
        fit += "; no such node yet" * needs_node
        rows.append((str(pool), "waited for" if placement.waiting else "chosen", fit))
        requests = ", ".join(f"{name} {quantity}" for name, quantity in placement.requests.items())
        notes[:0] = [
            f"Replica:   {_shape(pool)}",
            f"Backend:   {placement.backend}, with {placement.weight_type} weights",
            *_sizes(size),
            f"Requests:  {requests}",
            f"Disk:      {size.disk_bytes / GIB:.1f} GiB, at its fullest",
        ]
        notes += [placement.departure.reason] if placement.departure else []
        notes += [_NO_NODE] * needs_node
    first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
    table = [f"{hardware:{first}}   {verdict:{second}}   {why}" for hardware, verdict, why in rows]
    return "\n".join([title, "", *table, "", *notes])


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:.1f}B" if parameters >= 1e8 else f"{parameters / 1e6:.0f}M"


def _sizes(size: Size) -> Iterator[str]:
    plan = size.plan
    if plan.pools:
        yield f"Task:      {plan.task}"
        yield f"Inputs:    up to {plan.context_tokens} tokens, in steps of {plan.step_tokens}"
        return
    yield f"Context:   {size.context_tokens} tokens, in a KV cache of {size.kv_tokens}"
    if plan.source.state_bytes:
        states = f"{plan.needs.state / GIB:.1f} GiB"
        yield f"Batch:     {plan.slots} sequences, whose recurrent states take {states}"
    if plan.source.multimodal:
        yield f"Text only: the other towers of {plan.source.multimodal} are not loaded"
    if plan.draft:
        yield _draft(plan.draft)
    if plan.lora_ranks:
        memory = f"{plan.lora_bytes() / GIB:.1f} GiB"
        yield f"Adapters:  {memory}, for ranks that sum to {plan.lora_ranks}"


def _draft(plan: Plan) -> str:
    what = f"{plan.source.parameters / 1e9:.1f}B parameters as {plan.weight_type}"
    memory = f"{plan.total_bytes() / GIB:.1f} GiB with a KV cache of {plan.kv_cache_tokens}"
    return f"Draft:     {what}, {memory}"


def _shape(pool: Pool) -> str:
    hosts = f"{pool.hosts} host{'s' * (pool.hosts > 1)}"
    each = " each" * (pool.hosts > 1)
    return f"{hosts} with {pool.per_host} x {pool.type or pool.kind}{each}" if pool.count else hosts

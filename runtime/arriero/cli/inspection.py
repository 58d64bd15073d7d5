"""The report of `arriero inspect`."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

from arriero.errors import ArrieroError
from arriero.model import cache
from arriero.model.adapters.opening import StoredAdapter
from arriero.model.checkpoint import Checkpoint
from arriero.model.facts import read_facts
from arriero.planning.facts import ModelFacts
from arriero.planning.hardware import Hardware
from arriero.planning.options import PlanOptions
from arriero.planning.plan import Plan, make_plan
from arriero.planning.reports import encode_error
from arriero.units import format_bytes

_USUAL_CONTEXT = 8192


@contextlib.contextmanager
def reporting_errors_to(output: Path | None) -> Iterator[None]:
    try:
        yield
    except ArrieroError as error:
        _write(output, encode_error(error))
        raise


def _write(output: Path | None, report: str) -> None:
    if output:
        with cache.writing_to(output):
            output.write_text(report + "\n", "utf-8", "replace")


def report_of(name: str, plan: Plan) -> dict[str, object]:
    """The JSON report. Its memory figures are those of `plan`."""
    facts = plan.source
    return {
        "model": name,
        **dataclasses.asdict(facts),
        "kv_bytes_per_token": 0 if plan.pools else facts.kv_bytes_per_token,
        "served_context_length": facts.windowed_context_length,
        "memory": [
            {
                "weight_type": plan.weight_type,
                "kv_tokens": 0 if plan.pools else tokens,
                "bytes": _needed_bytes(plan, tokens),
            }
            for tokens in _contexts(plan)
        ],
    }


def _contexts(plan: Plan) -> list[int]:
    longest = plan.served.context_length
    return sorted({min(_USUAL_CONTEXT, longest), longest})


def _needed_bytes(plan: Plan, tokens: int) -> int:
    if plan.pools:
        return plan.needs_with(0, max(tokens, min(plan.step_tokens, _USUAL_CONTEXT))).total(0)
    return plan.needs.total(tokens)


def facts_of(checkpoint: Checkpoint, adapter: StoredAdapter | None) -> ModelFacts:
    """The facts of what `open_model` returns. MODEL's revision is then the adapter's."""
    facts = read_facts(checkpoint)
    if not adapter:
        return facts
    return dataclasses.replace(facts, lora_rank=adapter.rank, revision=adapter.revision)


def print_report(
    checkpoint: Checkpoint,
    adapter: StoredAdapter | None,
    options: PlanOptions,
    as_json: bool,
    output: Path | None = None,
) -> None:
    facts, model = facts_of(checkpoint, adapter), (adapter or checkpoint).name
    plan = make_plan(facts, Hardware("cpu"), options)
    report = report_of(model, plan)
    _write(output, json.dumps(report, ensure_ascii=False))
    if as_json:
        print(json.dumps(report))
        return
    rows = {
        "Model": model,
        "Revision": facts.revision,
        "Adapter": f"LoRA of rank {adapter.rank}, on {checkpoint.name}" if adapter else None,
        "Task": plan.task,
        "Format": f"{facts.format}, {facts.weight_type}",
        "Architecture": facts.architecture,
        "Parameters": f"{facts.parameters:,}",
        "Layers": f"{facts.layers}, of width {facts.hidden_size}",
        "Heads": f"{facts.heads} query and {facts.kv_heads} KV, of size {facts.head_dim}",
        "Vocabulary": f"{facts.vocab_size:,}",
        "Context": f"{facts.context_length:,} tokens, RoPE scaling {facts.rope_scaling}",
        "Weights": format_bytes(facts.weight_bytes),
        "KV cache": None if plan.pools else f"{format_bytes(facts.kv_bytes_per_token)} a token",
    }
    for tokens in _contexts(plan):
        total = format_bytes(_needed_bytes(plan, tokens))
        rows[f"Memory at {tokens:,} tokens"] = (
            f"about {total}, as {plan.weight_type} on {plan.backend.name}"
        )
    width = max(map(len, rows))
    for name, value in rows.items():
        if value:
            print(f"{name:{width}}  {value}")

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
from arriero.planning.selection import runs_on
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
    """The JSON report. Its first memory figures are those of `plan`."""
    facts = plan.source
    return {
        "model": name,
        **dataclasses.asdict(facts),
        "kv_bytes_per_token": 0 if plan.pools else facts.kv_bytes_per_token,
        "served_context_length": facts.windowed_context_length,
        "runs_on": runs_on(facts, plan.options),
        "memory": [
            {
                "device": each.hardware.kind,
                "backend": each.backend.name,
                "weight_type": each.weight_type,
                "slots": each.slots,
                "kv_tokens": 0 if each.pools else tokens,
                "kv_bytes": _kv_bytes(each, tokens),
                "state_bytes": each.needs.state,
                "bytes": _needed_bytes(each, tokens),
            }
            for each in _shown_plans(plan)
            for tokens in _contexts(each)
        ],
    }


def _shown_plans(plan: Plan) -> list[Plan]:
    """Quantized safetensors have another size on a GPU, where they are not converted."""
    if not plan.source.is_quantized:
        return [plan]
    options = PlanOptions(task=plan.options.task, limits=plan.options.limits)
    return [plan, make_plan(plan.source, Hardware("gpu"), options)]


def _kv_bytes(plan: Plan, tokens: int) -> int:
    return plan.needs.kv_bytes(tokens) - plan.needs.per_masked_token * tokens


def _contexts(plan: Plan) -> list[int]:
    longest = plan.served.context_length
    return sorted({min(_USUAL_CONTEXT, longest), longest})


def _needed_bytes(plan: Plan, tokens: int) -> int:
    if plan.pools:
        return plan.needs_with(0, max(tokens, min(plan.step_tokens, _USUAL_CONTEXT))).total(0)
    return plan.needs.total(tokens)


def _kv_cache(facts: ModelFacts) -> str:
    text = f"{format_bytes(facts.kv_bytes_per_token)} a token"
    if windowed := sum(2 * group.values_per_token for group in facts.kv_layout if group.window):
        window = f"a window of {facts.longest_window:,} tokens"
        text += f", of which {format_bytes(windowed)} is for layers with {window}"
    return text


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
        "Multimodal": facts.multimodal and f"{facts.multimodal}, served as text only",
        "Runs on": "; ".join(
            f"{kind.upper()}: {', '.join(names)}" for kind, names in runs_on(facts, options).items()
        ),
        "Parameters": f"{facts.parameters:,}",
        "Layers": f"{facts.layers}, of width {facts.hidden_size}",
        "Heads": f"{facts.heads} query and {facts.kv_heads} KV, of size {facts.head_dim}",
        "Vocabulary": f"{facts.vocab_size:,}",
        "Context": f"{facts.context_length:,} tokens, RoPE scaling {facts.rope_scaling}",
        "Weights": format_bytes(facts.weight_bytes),
        "KV cache": None if plan.pools else _kv_cache(facts),
    }
    if facts.state_bytes:
        each_and_all = map(format_bytes, (facts.state_bytes, plan.needs.state))
        rows["Recurrent state"] = "{} a sequence, and {} for a batch of {}".format(
            *each_and_all, plan.slots
        )
    for each in _shown_plans(plan):
        subject = "Memory" if each is plan else "GPU memory"
        for tokens in _contexts(each):
            total = format_bytes(_needed_bytes(each, tokens))
            rows[f"{subject} at {tokens:,} tokens"] = (
                f"about {total}, as {each.weight_type} on {each.backend.name}"
            )
    width = max(map(len, rows))
    for name, value in rows.items():
        if value:
            print(f"{name:{width}}  {value}")

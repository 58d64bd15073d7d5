"""The report of `arriero inspect`."""

import contextlib
import copy
import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path

from arriero.errors import ArrieroError, ModelError
from arriero.model import cache
from arriero.model.adapters.opening import StoredAdapter
from arriero.model.checkpoint import Checkpoint
from arriero.model.facts import read_facts
from arriero.model.loadable import check_loadable
from arriero.planning.facts import ModelFacts
from arriero.planning.hardware import Hardware
from arriero.planning.options import PlanOptions
from arriero.planning.plan import Plan, make_plan
from arriero.planning.reports import OPTIONS_GIVEN_VARIABLE, TERMINATION_LOG, encode_error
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


def check_can_load(
    checkpoint: Checkpoint, task: str, trust_remote_code: bool, output: Path | None
) -> None:
    """An operator keeps the facts when its task changes, so there the check works on a copy."""
    if OPTIONS_GIVEN_VARIABLE in os.environ:
        check_loadable(copy.copy(checkpoint), task, trust_remote_code)
    elif output == Path(TERMINATION_LOG):
        # An earlier release's Job gives neither option. Its pods have both, and check again.
        errors = []
        for each in (task, "embed", "generate"):
            try:
                check_loadable(copy.copy(checkpoint), each, trust_remote_code=True)
                return
            except ModelError as error:
                errors.append(error)
        raise errors[0]
    else:
        check_loadable(checkpoint, task, trust_remote_code)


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
    """A GPU keeps quantized weights as they are, and needs half of torch's float32 for others."""
    if not (plan.source.is_quantized or (plan.backend.name == "torch" and not plan.pools)):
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
    if not facts.kv_layout:
        return "none"
    text = f"{format_bytes(facts.kv_bytes_per_token)} a token"
    if windowed := sum(2 * group.values_per_token for group in facts.kv_layout if group.window):
        window = f"a window of {facts.longest_window:,} tokens"
        text += f", of which {format_bytes(windowed)} is for layers with {window}"
    return text


def _heads(facts: ModelFacts) -> str | None:
    groups = facts.kv_layout
    if groups and not groups[0].value_size:
        return f"{facts.heads} query, over a latent of size {groups[0].key_size}"
    kinds = dict.fromkeys(f"{group.kv_heads} KV, of size {group.key_size}" for group in groups)
    return f"{facts.heads} query and {', or '.join(kinds)}" if kinds else None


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
        "Heads": _heads(facts),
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

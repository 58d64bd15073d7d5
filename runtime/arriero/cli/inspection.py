"""The report of `arriero inspect`."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

from arriero.backends.llamacpp import settings
from arriero.errors import ArrieroError
from arriero.model import cache
from arriero.model.checkpoint import Checkpoint
from arriero.model.conversion.writer import converted_context_length
from arriero.model.formats.gguf_checkpoint import GgufCheckpoint
from arriero.planning import memory
from arriero.units import format_bytes

_USUAL_CONTEXT = 8192


@contextlib.contextmanager
def reporting_errors_to(output: Path | None) -> Iterator[None]:
    try:
        yield
    except ArrieroError as error:
        # A pod's termination message is cut at 4 KiB, which would break the JSON.
        _write(output, {"reason": error.reason, "error": str(error)[:1000]})
        raise


def _write(output: Path | None, report: dict[str, object]) -> None:
    if output:
        with cache.writing_to(output):
            output.write_text(json.dumps(report, ensure_ascii=False) + "\n", "utf-8", "replace")


def print_report(
    checkpoint: Checkpoint, quantize: str | None, as_json: bool, output: Path | None = None
) -> None:
    facts = served = checkpoint.facts
    backend = "torch" if checkpoint.needs_transformers else "llamacpp"
    if isinstance(checkpoint, GgufCheckpoint):
        settings.refuse_weight_type(quantize)
    elif backend == "torch":
        wanted = quantize or memory.default_weight_type(facts, "cpu", backend)
        choices = memory.TORCH_WEIGHT_TYPES["cpu"]
        served = memory.stored_as(facts, settings.ggml_type_name("--quantize", wanted, choices))
    else:
        wanted = quantize or memory.DEFAULT_WEIGHT_TYPE
        weight_type = settings.ggml_type_name("--quantize", wanted, settings.WEIGHT_TYPES)
        served = memory.stored_as(facts, weight_type)
        served = dataclasses.replace(
            served, context_length=converted_context_length(checkpoint.config)
        )
    needs = memory.needs_on(served, backend, "cpu", 1, memory.DEFAULT_SLOTS)
    contexts = sorted({min(_USUAL_CONTEXT, served.context_length), served.context_length})

    report = {"model": checkpoint.name, **dataclasses.asdict(facts)}
    report["kv_bytes_per_token"] = facts.kv_bytes_per_token
    report["served_context_length"] = served.context_length
    report["memory"] = [
        {"weight_type": served.weight_type, "kv_tokens": tokens, "bytes": needs.total(tokens)}
        for tokens in contexts
    ]
    _write(output, report)
    if as_json:
        print(json.dumps(report))
        return
    rows = {
        "Model": checkpoint.name,
        "Revision": facts.revision,
        "Format": f"{facts.format}, {facts.weight_type}",
        "Architecture": facts.architecture,
        "Parameters": f"{facts.parameters:,}",
        "Layers": f"{facts.layers}, of width {facts.hidden_size}",
        "Heads": f"{facts.heads} query and {facts.kv_heads} KV, of size {facts.head_dim}",
        "Vocabulary": f"{facts.vocab_size:,}",
        "Context": f"{facts.context_length:,} tokens, RoPE scaling {facts.rope_scaling}",
        "Weights": format_bytes(facts.weight_bytes),
        "KV cache": f"{format_bytes(facts.kv_bytes_per_token)} a token",
    }
    for tokens in contexts:
        total = format_bytes(needs.total(tokens))
        rows[f"Memory at {tokens:,} tokens"] = (
            f"about {total}, as {served.weight_type} on {backend}"
        )
    width = max(map(len, rows))
    for name, value in rows.items():
        if value:
            print(f"{name:{width}}  {value}")

"""The report of `arriero inspect`."""

import dataclasses
import json

from arriero.backends.llamacpp import conversion, settings
from arriero.model import memory
from arriero.model.checkpoint import Checkpoint
from arriero.model.gguf_checkpoint import GgufCheckpoint
from arriero.units import format_bytes

_USUAL_CONTEXT = 8192


def print_report(checkpoint: Checkpoint, quantize: str | None, as_json: bool) -> None:
    facts = served = checkpoint.facts
    if isinstance(checkpoint, GgufCheckpoint):
        settings.refuse_weight_type(quantize)
    else:
        wanted = quantize or settings.DEFAULT_WEIGHT_TYPE
        weight_type = settings.ggml_type_name("--quantize", wanted, settings.WEIGHT_TYPES)
        served = conversion.expected_facts(checkpoint, weight_type)
    needs = memory.memory_needs(served)
    contexts = sorted({min(_USUAL_CONTEXT, served.context_length), served.context_length})

    if as_json:
        report = dataclasses.asdict(facts) | {"kv_bytes_per_token": facts.kv_bytes_per_token}
        report["memory"] = [
            {"weight_type": served.weight_type, "kv_tokens": tokens, "bytes": needs.total(tokens)}
            for tokens in contexts
        ]
        print(json.dumps({"model": checkpoint.name} | report))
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
            f"about {total}, as {served.weight_type} on llama.cpp"
        )
    width = max(map(len, rows))
    for name, value in rows.items():
        if value:
            print(f"{name:{width}}  {value}")

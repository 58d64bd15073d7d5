"""Words the runtime's errors for a status, with spec fields in place of flags and variables."""

from collections.abc import Iterable, Sequence

from arriero.planning.reports import Part, Setting

_FIELDS = {
    "backend": "spec.backend",
    "cache_dir": "cache.claimName",
    "device": "hardware.kind",
    "draft_model": "model.draft",
    "hosts": "hardware.hosts",
    "max_batch_size": "limits.maxBatchSize",
    "max_input_tokens": "limits.maxInputTokens",
    "max_total_tokens": "limits.maxTotalTokens",
    "quantize": "model.quantization",
    "revision": "model.revision",
    "HF_ENDPOINT": "the chart's runtime.hubEndpoint",
    "HF_TOKEN": "the token in model.tokenSecretRef",
}


def in_spec_terms(parts: Iterable[Part], args: Sequence[str] = ()) -> str:
    """A setting stays a flag if it has no field, or if the spec's `args` are what set it."""
    flags = {argument.partition("=")[0] for argument in args}

    def word(setting: Setting) -> str:
        if setting.name not in _FIELDS or Setting(setting.name).as_flag() in flags:
            return setting.as_flag()
        return _FIELDS[setting.name] + ("" if setting.value is None else f": {setting.value}")

    return " ".join("".join(p if isinstance(p, str) else word(p) for p in parts).split())

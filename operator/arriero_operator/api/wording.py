"""Words the runtime's errors for a status, with spec fields in place of flags and variables."""

import re
from collections.abc import Iterable, Sequence

from arriero.planning.aliases import as_our_flags
from arriero.planning.reports import Part, Setting

CONFIG_MAPS_PATH = "/mnt/configmaps"  # A key's file is NAME/KEY in it.
ADAPTER_CLAIMS_PATH = "/mnt/adapters"  # Each claim is a folder in it.

_FIELDS = {
    "backend": "spec.backend",
    "cache_dir": "cache.claimName",
    "chat_template": "model.chatTemplate",
    "credentials": "credentialsSecretRef",
    "device": "hardware.kind",
    "draft_model": "model.draft",
    "hosts": "hardware.hosts",
    "lora": "model.adapters",
    "lora_file": "model.adapters",
    "max_batch_size": "limits.maxBatchSize",
    "max_input_tokens": "limits.maxInputTokens",
    "max_total_lora_rank": "limits.maxTotalLoraRank",
    "max_total_tokens": "limits.maxTotalTokens",
    "quantize": "model.quantization",
    "revision": "model.revision",
    "task": "model.task",
    "ARRIERO_CA_BUNDLE": "the chart's runtime.caBundle",
    "HTTPS_PROXY": "the chart's runtime.proxy",
    "HF_ENDPOINT": "the chart's runtime.hubEndpoint",
    "HF_TOKEN": "the token in model.tokenSecretRef",
}


def about_adapter(parts: Iterable[Part]) -> str:
    """Why an adapter of model.adapters was not loaded."""
    own = ("the adapter's revision" if part == Setting("revision") else part for part in parts)
    return in_spec_terms(own).replace(f"{ADAPTER_CLAIMS_PATH}/", "pvc://")


def in_spec_terms(parts: Iterable[Part], args: Sequence[str] = ()) -> str:
    """A setting stays a flag if it has no field, or if the spec's `args` are what set it."""
    flags = {argument.partition("=")[0] for argument in as_our_flags(args, with_defaults=True)}

    def word(setting: Setting) -> str:
        if setting.name not in _FIELDS or Setting(setting.name).as_flag() in flags:
            return setting.as_flag()
        return _FIELDS[setting.name] + ("" if setting.value is None else f": {setting.value}")

    text = " ".join("".join(p if isinstance(p, str) else word(p) for p in parts).split())
    file = rf"{CONFIG_MAPS_PATH}/([-.\w]+)/([-.\w]+)"
    return re.sub(file, r'the key "\2" of the ConfigMap "\1"', text)

"""What inspect must know of transformers' architectures. Run it to write the runtime's table."""

import dataclasses
import json
from pathlib import Path

import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from arriero.backends.torch.model.text_only import HEADLESS, UNMAPPED
from arriero.model.architectures import transformers_table

KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "v_head_dim", "max_position_embeddings", "sliding_window"),
    *("use_sliding_window", "max_window_layers", "attention_chunk_size", "num_kv_shared_layers"),
    "attention_k_eq_v",
)


def causal_families():
    return sorted([*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *HEADLESS, *UNMAPPED])


def source_of(family):
    """The text of its model's module, as importing every one takes many seconds."""
    names = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    name = names.get(family) or UNMAPPED.get(family) or HEADLESS[family][0]
    module = transformers._class_to_module[name].replace(".", "/")
    return (Path(transformers.__file__).parent / f"{module}.py").read_text()


def has_replaceable_attention(family):
    return "_supports_attention_backend = True" in source_of(family)


def _config(family):
    config = transformers.CONFIG_MAPPING[family]
    aliases = {own: key for key, own in config.attribute_map.items() if key in KEYS}
    aliases |= {other: key for other, key in config.attribute_map.items() if key in KEYS}
    defaults = {
        aliases.get(field.name, field.name): field.default for field in dataclasses.fields(config)
    }
    defaults = {key: defaults[key] for key in KEYS if type(defaults.get(key)) in (int, bool)}
    return {"defaults": defaults, "aliases": aliases}


def table():
    causal = causal_families()
    return {
        "causal": {family: _config(family) for family in causal},
        "fixed_attention": [family for family in causal if not has_replaceable_attention(family)],
        "others": sorted(CONFIG_MAPPING_NAMES.keys() - {*causal}),
    }


if __name__ == "__main__":
    found = table()
    lines = [f"  {json.dumps(name)}: {json.dumps(each)}" for name, each in found["causal"].items()]
    parts = ['"causal": {\n' + ",\n".join(lines) + "\n }"]
    parts += [f'"{key}": {json.dumps(found[key])}' for key in ("fixed_attention", "others")]
    transformers_table.FILE.write_text("{\n " + ",\n ".join(parts) + "\n}\n")

"""What inspect assumes of transformers without importing it, against transformers itself."""

import json
from collections import Counter

import pytest
import transformers

from arriero.backends.torch.layers import latent, recurrent
from arriero.backends.torch.model.text_only import HEADLESS
from arriero.model.architectures import transformers_table
from arriero.model.architectures.cache_layout import SINK_FAMILIES, cache_layout
from arriero.model.architectures.generic_config import parse_generic_config
from arriero.model.architectures.latent_cache import LATENT_FAMILIES
from arriero.model.architectures.multimodal import MULTIMODAL, NOT_SEPARABLE, RUNS_AS
from arriero.model.architectures.recurrent_state import RECURRENT_FAMILIES
from arriero.model.architectures.rope import RopeOverride
from arriero.model.architectures.text_model import text_model_of
from arriero.model.architectures.unserved import layer_problem, transformers_problem
from arriero.planning.architectures import NATIVE_FAMILIES
from arriero.planning.kv_layout import KvGroup
from tests.support.transformers_table import causal_families, source_of, table

SERVED = [
    family
    for family in causal_families()
    if family not in MULTIMODAL.keys() | NOT_SEPARABLE.keys()
    and not (transformers_problem(family) or layer_problem({"model_type": family}))
]


def layout_of(config):
    sizes = parse_generic_config(config, RopeOverride())
    size = sizes.head_dim or sizes.hidden_size // sizes.heads
    usual = KvGroup(sizes.layers, sizes.kv_heads or sizes.heads, size, size)
    return cache_layout(config, sizes).kv_groups or (usual,)


def test_the_table_is_that_of_the_installed_transformers():
    assert json.loads(transformers_table.FILE.read_text()) == table()


def test_an_accepted_family_has_our_layer_for_each_of_its_unusual_ones():
    for family in SERVED:
        source = source_of(family)

        def has(layers, source=source):
            return any(f"class {name}(" in source for name in layers)

        assert has(recurrent.LAYERS) == (family in RECURRENT_FAMILIES), family
        assert has(latent.LAYERS) == (family in LATENT_FAMILIES), family
        assert ("s_aux=" in source) == (family in SINK_FAMILIES), family
        assert "A_log" not in source or family in RECURRENT_FAMILIES, family
        assert "kv_lora_rank" not in source or family in LATENT_FAMILIES, family


def test_each_multimodal_family_has_the_text_model_that_transformers_gives_it():
    for family, text in MULTIMODAL.items():
        assert transformers.AutoConfig.for_model(family).get_text_config().model_type == text
        run = RUNS_AS[text].family if text in RUNS_AS else text
        assert run in SERVED, family
    assert (
        not HEADLESS.keys()
        & transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
    )


@pytest.mark.parametrize("more", [{}, {"sliding_window": 40, "use_sliding_window": True}])
def test_windows_and_heads_are_those_that_a_config_class_fills_in(more):
    others = {*NATIVE_FAMILIES, *LATENT_FAMILIES, *RECURRENT_FAMILIES, "dory", "diffllama", "fuyu"}
    for family in sorted({*SERVED} - others):
        if more and "create_sliding_window_causal_mask" not in source_of(family):
            continue
        theirs = transformers.AutoConfig.for_model(family, **more)
        expected = Counter()
        for number in range(theirs.num_hidden_layers):
            layer = theirs.per_layer_config[number]
            kind = (getattr(theirs, "layer_types", None) or ["sliding_attention"] * 512)[number]
            keys = {
                "sliding_attention": "sliding_window",
                "chunked_attention": "attention_chunk_size",
            }
            window = getattr(layer, keys.get(kind, "none"), None) or None
            size = (
                getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
            )
            if number < theirs.num_hidden_layers - getattr(theirs, "num_kv_shared_layers", 0):
                expected[
                    size, window if (window or 0) < theirs.max_position_embeddings else None
                ] += 1
        found = Counter()
        for group in layout_of({"model_type": family, **more}):
            found[group.key_size, group.window] += group.layers
        assert found == expected, family


def test_gemma_3_as_published_leaves_its_heads_and_its_pattern_to_the_defaults():
    text = {"model_type": "gemma3_text", "num_hidden_layers": 34, "sliding_window": 1024}
    config = text_model_of({"model_type": "gemma3", "text_config": text}).config
    assert layout_of(config) == (KvGroup(29, 4, 256, 256, 1024), KvGroup(5, 4, 256, 256))


@pytest.mark.parametrize(
    ("rope", "context"),
    [
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}, 131072),
        ({"type": "yarn", "factor": 8, "original_max_position_embeddings": 4096}, 40960),
        ({"rope_type": "linear", "factor": 4.0}, 40960),
    ],
)
def test_yarn_extends_a_context_that_the_config_leaves_as_it_was(rope, context):
    config = {"model_type": "qwen3_moe", "max_position_embeddings": 40960, "rope_scaling": rope}
    assert parse_generic_config(config, RopeOverride()).context_length == context

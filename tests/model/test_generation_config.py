"""The model's sampling defaults and output cap, from the file to the server."""

import pytest

from arriero.errors import ModelError
from arriero.model.checkpoint import open_checkpoint
from tests.support.checkpoints import copy_with, edit_json, to_gguf
from tests.support.process import Serving

DEFAULTS = {"temperature": 0.6, "top_k": 1, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.1}


@pytest.fixture
def folder(tiny, tmp_path):
    folder = copy_with(tiny, tmp_path / "model")
    edit_json(folder / "generation_config.json", **DEFAULTS, max_new_tokens=5, do_sample=True)
    return folder


def test_sampling_defaults_survive_conversion(folder, tmp_path, models):
    for model in (folder, to_gguf(folder, tmp_path / "m.gguf")):
        config = open_checkpoint(str(model), models).generation_config()
        assert config.sampling_defaults() == DEFAULTS


@pytest.mark.parametrize(
    ("flags", "length"), [((), 5), (("--max-new-tokens=7",), 7), (("--generation-config=none",), 9)]
)
def test_the_files_cap_holds_unless_replaced_or_dropped(flags, length, folder, models):
    with Serving(folder, "--n-threads=1", *flags) as server:
        body = {"prompt": "Hi", "max_tokens": 9, "ignore_eos": True}
        reply = server.http.post("/v1/completions", json=body).json()
    assert reply["usage"]["completion_tokens"] == length
    assert (f"capped at {length} tokens" in server.log) == (length < 9)
    assert ("temperature=0.6, top_k=1" in server.log) == (length < 9)


@pytest.mark.parametrize(
    "wrong", [{"temperature": -1}, {"top_p": "most"}, {"top_k": 1 << 40}, {"max_new_tokens": 0}]
)
def test_a_wrong_value_is_named_and_does_not_stop_a_conversion(wrong, folder, tmp_path, models):
    edit_json(folder / "generation_config.json", **wrong)
    with pytest.raises(ModelError, match=f"{next(iter(wrong))} .* --generation-config none"):
        open_checkpoint(str(folder), models).generation_config()
    converted = open_checkpoint(str(to_gguf(folder, tmp_path / "m.gguf")), models)
    assert converted.generation_config().sampling_defaults() == {}

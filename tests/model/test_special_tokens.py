"""A prompt has one BOS, every end token stops a reply, and text survives a round trip."""

import pytest

from arriero.errors import ModelError
from tests.support.checkpoints import (
    BOS,
    END_OF_TEXT,
    EOM,
    EOT,
    copy_with,
    edit_json,
    rewrite_gguf,
    running,
    to_gguf,
)
from tests.support.process import Serving

OUR_LIST, KEYS = "arriero.eos_token_ids", "tokenizer.ggml"


@pytest.fixture(params=["safetensors", "gguf"])
def loaded(request, tiny, tmp_path, models):
    """A tokenizer whose files hold settings that must have no effect."""
    model = copy_with(tiny, tmp_path / "model")
    edit_json(model / "tokenizer_config.json", clean_up_tokenization_spaces=True)
    cut = {"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    edit_json(model / "tokenizer.json", truncation=cut)
    if request.param == "gguf":
        model = to_gguf(model, tmp_path / "model.gguf")
    with running(model, models) as loaded:
        yield loaded


def test_a_prompt_has_exactly_one_bos(loaded):
    chat = loaded.chat_template.render([{"role": "user", "content": "Hello"}])
    assert chat.startswith("<|begin_of_text|>")
    encode = loaded.tokenizer.encode
    for tokens in (encode("Hello"), encode(""), encode(chat), encode(chat, add_bos=False)):
        assert [at for at, token in enumerate(tokens) if token == BOS] == [0]
    assert BOS not in encode("Hello", add_bos=False)


def test_left_truncation_keeps_bos(loaded):
    text, encode = "one two three four five", loaded.tokenizer.encode
    whole = encode(text)
    assert encode(text, keep_last=5) == [BOS, *whole[-4:]]
    assert encode(text, keep_last=len(whole)) == whole
    assert encode(text, add_bos=False, keep_last=5) == whole[-5:]


def test_text_is_neither_cleaned_up_nor_truncated(loaded):
    text = "a ... b , c n't 's !"
    assert loaded.tokenizer.decode(loaded.tokenizer.encode(text, add_bos=False)) == text


def test_the_end_tokens_of_all_three_files_survive_conversion(tiny, tmp_path, models):
    folder = copy_with(tiny, tmp_path / "model", eos_token_id=50)
    edit_json(folder / "generation_config.json", eos_token_id=[EOM, EOT, 60, 70, 9999])
    for model in (folder, to_gguf(folder, tmp_path / "model.gguf")):
        with running(model, models) as loaded:
            assert loaded.tokenizer.end_ids == {END_OF_TEXT, EOM, EOT, 50, 60, 70}


@pytest.mark.parametrize("pre", ["llama-bpe", "falcon"], ids=["rebuilt", "libllama's"])
def test_another_converters_gguf_ends_turns_by_id_and_by_text(pre, tiny_gguf, tmp_path, models):
    changes = {OUR_LIST: None, f"{KEYS}.pre": pre, f"{KEYS}.eot_token_id": 77}
    with running(rewrite_gguf(tiny_gguf, tmp_path / "m.gguf", changes), models) as loaded:
        assert loaded.tokenizer.end_ids == {END_OF_TEXT, EOM, EOT, 77}


def test_a_reply_stops_at_a_ggufs_end_of_turn_id(tiny_gguf, tmp_path, models):
    path = rewrite_gguf(
        tiny_gguf, tmp_path / "m.gguf", {OUR_LIST: None, f"{KEYS}.eot_token_id": 77}
    )
    with Serving(path, "--n-threads=1") as server:

        def forced(token):
            body = {"prompt": "Hi", "max_tokens": 3, "logit_bias": {token: 100}}
            [choice] = server.http.post("/v1/completions", json=body).json()["choices"]
            return choice["finish_reason"], len(choice["text"])

        assert forced(77) == forced(EOT) == ("stop", 0)
        assert forced(78) == ("length", 3)


def test_an_end_token_is_never_dropped_for_its_spelling(tiny, tmp_path, models):
    folder = copy_with(tiny, tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=["3", 2.0])
    with running(folder, models) as loaded:
        assert loaded.tokenizer.end_ids == {END_OF_TEXT, EOM, EOT}
    edit_json(folder / "generation_config.json", eos_token_id="<|eot_id|>")
    with pytest.raises(ModelError, match=r"eos_token_id in generation_config\.json"):
        to_gguf(folder, tmp_path / "model.gguf")


def test_a_bos_outside_the_vocabulary_counts_as_none(tiny_gguf, tmp_path, models):
    path = rewrite_gguf(tiny_gguf, tmp_path / "m.gguf", {f"{KEYS}.bos_token_id": 9999})
    with running(path, models) as loaded:
        assert loaded.tokenizer.encode("") == []

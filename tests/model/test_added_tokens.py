"""Added tokens and end tokens are transformers', whichever of a checkpoint's files has them."""

import json

import pytest
import tokenizers
import transformers
from huggingface_hub import constants

from arriero.errors import ModelError
from arriero.model.cache import Cache
from arriero.model.checkpoint import load_tokenizer, open_checkpoint
from tests.support.checkpoints import END_OF_TEXT, copy_with, edit_json, running, to_gguf

CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
PLAIN, SPECIAL, NEXT = 384, 385, 386
TEXT = "<plain>a <special> b<x>c <y> <z><|eot_id|> the License"


def entry(content, special=False, **flags):
    return {"content": content, "special": special, "normalized": False, **flags}


def table(*entries, start=NEXT):
    return {"added_tokens_decoder": dict(enumerate(entries, start))}


@pytest.fixture
def declaring(tiny, tmp_path):
    """A checkpoint whose tokenizer.json has two added tokens, with changes to its other files."""

    def write(changes):
        folder = copy_with(tiny, tmp_path / "model")
        fast = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        fast.add_tokens([tokenizers.AddedToken("<plain>", normalized=False)])
        fast.add_special_tokens(["<special>"])
        fast.save(str(folder / "tokenizer.json"))
        for name, content in changes.items():
            edit_json(folder / name, **content)
        return folder

    return write


def load(model):
    return load_tokenizer(open_checkpoint(str(model), Cache()), lambda: NotImplemented)


DECLARATIONS = {
    "the table": {CONFIG: table(entry("<x>", True), entry("<y>"))},
    "an unsorted table": {CONFIG: {"added_tokens_decoder": {387: entry("<x>"), 386: entry("<y>")}}},
    "other flags": {CONFIG: table(entry("<plain>", True), entry("<special>"), start=PLAIN)},
    "a word of the vocabulary": {CONFIG: {"additional_special_tokens": ["icense"]}},
    "added_tokens.json": {ADDED: {"<y>": 387, "<x>": 386, "<special>": SPECIAL}},
    "both older files": {ADDED: {"<x>": 386, "<y>": 387}, MAP: {"pad_token": entry("<y>")}},
    "the map's list": {MAP: {"additional_special_tokens": ["<y>", "<x>", "<plain>"]}},
    "the map's EOS": {MAP: {"eos_token": "<z>"}},
    "older files beside a table": {
        CONFIG: table(entry("<x>")),
        ADDED: {"<y>": 387},
        MAP: {"additional_special_tokens": ["<z>"]},
    },
    "additional": {CONFIG: {"additional_special_tokens": ["<x>"], "extra_special_tokens": {}}},
    "extra": {CONFIG: {"extra_special_tokens": ["<z>", "<x>"]}},
    "extra by name": {CONFIG: {"extra_special_tokens": {"image_token": "<y>"}}},
    "names": {CONFIG: {"audio_token": "<x>", "pad_token": "<y>", "unk_token": "<z>"}},
    "a name in the table": {CONFIG: table(entry("<x>"), entry("<y>")) | {"eos_token": "<y>"}},
}


@pytest.mark.parametrize("changes", DECLARATIONS.values(), ids=DECLARATIONS)
def test_added_tokens_are_transformers(changes, declaring, tmp_path):
    folder = declaring(changes)
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    expected = reference.encode(TEXT)
    for model in (folder, to_gguf(folder, tmp_path / "model.gguf")):
        ours, _ = load(model)
        assert ours.encode(TEXT) == expected
        assert list(map(ours.spelling, expected)) == reference.convert_ids_to_tokens(expected)
        assert ours.eos_id == reference.eos_token_id
        shown = ours.decode([token for token in expected if token not in ours.special_ids])
        assert shown == reference.decode(expected, skip_special_tokens=True)
    ours, _ = load(folder)
    ends = {"bos_token": ours.decode([ours.bos_id]), "eos_token": ours.decode([ours.eos_id])}
    assert ours.named_tokens | ends == reference.special_tokens_map


def test_a_token_with_a_name_is_special_whatever_its_flag(declaring):
    folder = declaring({CONFIG: {"pad_token": "<plain>"}})
    assert PLAIN in transformers.AutoTokenizer.from_pretrained(folder).all_special_ids
    assert PLAIN in load(folder)[0].special_ids


def test_a_token_may_swallow_the_spaces_beside_it(declaring):
    changed = [entry("<plain>"), entry("<special>", True, rstrip=True)]
    folder = declaring({CONFIG: table(*changed, entry("<y>", lstrip=True), start=PLAIN)})
    expected = transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)
    ours, _ = load(folder)
    assert ours.encode(TEXT) == expected
    assert "<special>b<x>c<y> " in ours.decode(expected)


def test_a_token_that_the_model_has_no_row_for_stays_text(declaring):
    texts = [f"<{number}>" for number in range(NEXT, 402)]
    ours, _ = load(declaring({CONFIG: {"extra_special_tokens": texts}}))
    assert ours.encode("<399>", add_bos=False) == [399]
    assert max(tokens := ours.encode("<400>", add_bos=False)) < PLAIN
    assert ours.decode(tokens) == "<400>"


def test_every_files_end_token_ends_a_reply(declaring):
    changes = {
        "config.json": {"eos_token_id": 50, "text_config": {"eos_token_id": [51, 52]}},
        "generation_config.json": {"eos_token_id": 53},
        MAP: {"eos_token": entry("<x>")},
    }
    assert load(declaring(changes))[0].end_ids == {50, 51, 52, 53, END_OF_TEXT, NEXT}


def test_our_own_gguf_also_ends_where_llamacpp_does(declaring, tmp_path):
    folder = declaring({CONFIG: table(entry("<|fim_pad|>")), "config.json": {"eos_token_id": 50}})
    assert NEXT not in load(folder)[0].end_ids
    assert load(to_gguf(folder, tmp_path / "model.gguf"))[0].end_ids >= {NEXT, 50}


def test_a_conversion_that_was_cached_without_a_token_is_used_and_has_it(declaring, tmp_path):
    folder, cache = declaring({}), Cache(tmp_path / "cache")
    with running(folder, cache):
        [cached] = cache.converted.rglob("*.gguf")
    edit_json(folder / ADDED, **{"<x>": NEXT})
    with running(folder, cache) as loaded:
        assert loaded.tokenizer.encode("<x>", add_bos=False) == [NEXT]
    assert list(cache.converted.rglob("*.gguf")) == [cached]


def test_a_download_without_added_tokens_json_opens_offline(
    declaring, hub, tmp_path, monkeypatch, caplog
):
    hub.repos["org/older"], cache = declaring({ADDED: {"<x>": NEXT}}), Cache(tmp_path / "cache")

    def tokens():
        tokenizer = open_checkpoint("org/older", cache).tokenizer_files().tokenizer()
        return tokenizer.encode("<special><x>", add_bos=False)

    open_checkpoint("org/older", cache).fetch()
    assert tokens() == [SPECIAL, NEXT]
    [downloaded] = (tmp_path / "cache").rglob(ADDED)
    downloaded.unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert tokens()[0] == SPECIAL
    assert NEXT not in tokens()
    assert f"only {ADDED} declares" in caplog.text


@pytest.mark.parametrize(
    ("file", "content"),
    [
        (CONFIG, {"added_tokens_decoder": {"first": entry("<x>")}}),
        (CONFIG, {"added_tokens_decoder": {"386": {"special": True}}}),
        (MAP, {"additional_special_tokens": [7]}),
        (ADDED, {"<x>": "next"}),
    ],
)
def test_a_wrong_declaration_is_refused_by_its_file(file, content, declaring):
    with pytest.raises(ModelError, match=rf"{file} in .* declares a token wrongly"):
        load(declaring({file: content}))


@pytest.mark.parametrize("stored", [{"fields": {"content": {}}}, json.dumps({"fields": {}}), None])
def test_a_response_template_reaches_the_chat_template(stored, declaring):
    _, template = load(declaring({CONFIG: {"response_template": stored}}))
    assert template.response_template == (stored if isinstance(stored, dict) else None)

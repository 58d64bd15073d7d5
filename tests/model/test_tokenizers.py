"""Compares token ids from tokenizer.json, our GGUF and libllama with the original tokenizers."""

import contextlib
import importlib.util
import io
import json
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import transformers
from transformers.convert_slow_tokenizer import TikTokenConverter

from arriero.backends.llamacpp.model import Model
from arriero.errors import ModelError
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from arriero.model.tokenizer.gguf_tokenizer import tokenizer_from_gguf
from tests.support.checkpoints import (
    CORPUS,
    ONE_THREAD,
    copy_with,
    edit_json,
    make_tiny,
    running,
    to_gguf,
)

TEXTS = [
    "def f(x):\n\tif x >= 10:\r\n        return {'k': [x**2, None]}  # naïve\n\n\n",
    '#include <stdio.h>\nint main(){printf("%d\\n", 0x1F);}/* end */\n',
    "🦙 👩‍👩‍👧‍👦 🇵🇪 👍🏽!!! ✈️",
    "龘 羊驼在山上走。こんにちは、世界！안녕하세요 สวัสดี नमस्ते مرحبا",
    "1 12 123 1234 12345678901234567890123456789 3.14159 1,000,000 ٣٤٥٦ ½ v2x10",
    "I'll say they'RE fine, isn't it? We'd've a ... b , c .",
    "Việt Nam, jeho nejvyšší İstanbul",  # Llama 3 has whole words here that no merges reach.
    "The Licensor   grants\u00a0You  the License.  \n \n",
]


def without_tokenizer(folder, vocab_size):
    """A minimal model with this vocabulary size, and with its own tokenizer removed."""
    make_tiny(folder, vocab_size=vocab_size, hidden_size=32, tie_word_embeddings=True)
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        (folder / name).unlink()
    edit_json(folder / "config.json", drop=["bos_token_id", "eos_token_id"])
    return folder


@contextlib.contextmanager
def load_three_ways(folder):
    path = to_gguf(folder, folder.with_suffix(".gguf"), "F16")
    with contextlib.closing(Model([path], ONE_THREAD)) as model:
        metadata = open_checkpoint(str(path), Cache()).metadata
        yield {
            "tokenizer.json": open_checkpoint(str(folder), Cache()).tokenizer_files().tokenizer(),
            "GGUF": tokenizer_from_gguf(metadata, model.tokenizer),
            "libllama": model.tokenizer(),
        }


def assert_all_equal(ours, reference, texts=TEXTS, prefix=""):
    for way, tokenizer in ours.items():
        for text in texts:
            assert tokenizer.encode(text) == reference(text), (way, text)
            assert tokenizer.decode(tokenizer.encode(text, add_bos=False)) == prefix + text, way


def resaved(folder):
    """A copy whose tokenizer went through transformers, which rebuilds parts of it."""
    copy = copy_with(folder, folder.with_name("resaved"))
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(copy)
    return copy


def test_llama3s_real_vocabulary(tmp_path, monkeypatch):
    from llama_models.llama3.tokenizer import Tokenizer as MetaTokenizer

    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    source = Path(importlib.util.find_spec(MetaTokenizer.__module__).origin)
    meta = MetaTokenizer.get_instance()
    # transformers' converter made the published tokenizer.json too.
    fast = TikTokenConverter(
        str(source.with_name("tokenizer.model")), extra_special_tokens=list(meta.special_tokens)
    ).converted()
    fast.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|begin_of_text|> $A", special_tokens=[("<|begin_of_text|>", meta.bos_id)]
    )
    folder = without_tokenizer(tmp_path / "llama3", 128256)
    fast.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", eos_token="<|eot_id|>")
    edit_json(folder / "generation_config.json", eos_token_id=[128001, 128008, 128009])

    chat = "<|start_header_id|>user<|end_header_id|>\n\nHi <|eot_id|><|python_tag|>x<|eom_id|>"
    with load_three_ways(folder) as ours:
        assert_all_equal(
            ours,
            lambda text: meta.encode(text, bos=True, eos=False, allowed_special="all"),
            [*TEXTS, chat, " \n", "9" * 1000, "\n".join(CORPUS)],
        )
        for tokenizer in ours.values():
            assert tokenizer.end_ids == set(meta.stop_tokens)
        for token in range(128256):
            expected = meta.model.decode_single_token_bytes(token)
            assert ours["tokenizer.json"].piece(token) == ours["GGUF"].piece(token) == expected


@pytest.mark.parametrize("saved_again", [False, True])
def test_smollm2(saved_again, smollm, tmp_path):
    folder = without_tokenizer(tmp_path / "smollm2", 49152)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes((smollm / name).read_bytes())
    folder = resaved(folder) if saved_again else folder
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    with load_three_ways(folder) as ours:
        texts = [*TEXTS, "<|im_start|>user\nHi<|im_end|>\n"]
        assert_all_equal(ours, lambda text: reference.encode(text).ids, texts)


def test_a_qwen_style_tokenizer(tmp_path):
    reference = transformers.Qwen2Tokenizer().train_new_from_iterator(CORPUS + TEXTS * 9, 1000)
    reference.add_special_tokens({"eos_token": "<|im_end|>"})
    reference.add_tokens(["<tool_call>"])
    folder = without_tokenizer(tmp_path / "qwen", 1024)
    reference.save_pretrained(folder)
    edit_json(folder / "config.json", bos_token_id=0)  # As Qwen's own does, with no BOS token.
    with load_three_ways(folder) as ours:
        assert_all_equal(ours, reference.encode, [*TEXTS, "a<tool_call> b<|im_end|>\n"])
        for way in ("tokenizer.json", "GGUF"):  # libllama does not normalize.
            assert ours[way].encode("cafe\u0301") == reference.encode("caf\u00e9")
            assert ours[way].bos_id is None
            assert reference.eos_token_id in ours[way].special_ids
            assert reference.convert_tokens_to_ids("<tool_call>") not in ours[way].special_ids


@pytest.fixture
def sentencepiece_model(tmp_path):
    """A SentencePiece model trained with Llama 2's settings, and converted by transformers."""
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=proto,
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        split_digits=True,
        allow_whitespace_only_pieces=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
    )
    folder = without_tokenizer(tmp_path / "llama2", 900)
    (folder / "tokenizer.model").write_bytes(proto.getvalue())
    transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)
    return folder, sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())


@pytest.mark.parametrize("spelling", ["Metaspace", "normalizers"])
def test_a_sentencepiece_tokenizer(spelling, sentencepiece_model):
    folder, reference = sentencepiece_model
    if spelling == "normalizers":  # As in the published files of Llama 2.
        steps = [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ]
        normalizer = {"type": "Sequence", "normalizers": steps}
        edit_json(folder / "tokenizer.json", normalizer=normalizer, pre_tokenizer=None)
    edit_json(folder / "generation_config.json", eos_token_id=[2, 700, 701, 702, 703])
    with load_three_ways(folder) as ours:
        assert_all_equal(ours, lambda text: reference.encode(text, add_bos=True), prefix=" ")
        for tokenizer in ours.values():
            assert tokenizer.encode("<s>You").count(reference.bos_id()) == 1
            assert tokenizer.vocabulary.offsets("You é")[-1][1] == len("You é".encode())
        assert ours["GGUF"].end_ids == ours["tokenizer.json"].end_ids == {2, 700, 701, 702, 703}


def test_a_tokenizer_that_gguf_cannot_name_is_served_but_not_exported(tiny, tmp_path, models):
    folder = copy_with(tiny, tmp_path / "model")
    spec = json.loads((folder / "tokenizer.json").read_text())
    spec["pre_tokenizer"]["pretokenizers"][0]["pattern"] = {"Regex": r"\S{1,2}"}
    edit_json(folder / "tokenizer.json", **spec)
    with pytest.raises(ModelError, match="would tokenize wrongly"):
        to_gguf(folder, tmp_path / "model.gguf")
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    with running(folder, models) as loaded:
        assert loaded.tokenizer.encode(TEXTS[-1]) == reference.encode(TEXTS[-1]).ids

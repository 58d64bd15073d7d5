"""A repository with only tiktoken's ranks, against tiktoken."""

import base64
import json
import random

import pytest
import tiktoken
import tokenizers

from arriero.errors import ModelError
from arriero.model.sources.folder import FolderFiles
from arriero.model.tokenizer.fast_vocabulary import BYTE_OF
from arriero.model.tokenizer.pre_tokenizers import KIMI
from arriero.model.tokenizer.tokenizer_json import TokenizerFiles
from tests.support.checkpoints import CORPUS

PIECES = [*" ".join(CORPUS).split()[:300], "漢字", "語の", "HTTPServer's", "É", "12345", "🦙", "!?"]
PIECES += [" ", "   ", "\n", "\r\n", "\t", "[EOS]", "<think>"]


def write_files(folder, tokenizer_class="tokenization_kimi.TikTokenTokenizer"):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([*CORPUS, *PIECES * 3], vocab_size=900, show_progress=False)
    ranks = {bytes(map(BYTE_OF.get, text)): rank for text, rank in trained.get_vocab().items()}
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (folder / "tiktoken.model").write_text("".join(lines))
    named = {"[BOS]": len(ranks), "[EOS]": len(ranks) + 1, "<think>": len(ranks) + 22}
    config = {
        "added_tokens_decoder": {
            token: {"content": text, "special": text != "<think>"} for text, token in named.items()
        },
        "auto_map": {"AutoTokenizer": [tokenizer_class, None]},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return ranks, named


def test_it_encodes_as_tiktoken_does(tmp_path):
    ranks, named = write_files(tmp_path)
    ours = TokenizerFiles(FolderFiles(tmp_path), len(ranks) + 256).tokenizer()
    theirs = tiktoken.Encoding(
        "kimi", pat_str=KIMI.pattern, mergeable_ranks=ranks, special_tokens=named
    )
    draw = random.Random(0)
    for _ in range(300):
        text = "".join(draw.choices(PIECES[-15:] * 10 + PIECES, k=12))
        tokens = ours.vocabulary.encode(text)
        assert tokens == theirs.encode(text, allowed_special="all"), text
        assert b"".join(map(ours.piece, tokens)).decode() == text
    assert (ours.eos_id, ours.adds_bos) == (named["[EOS]"], False)


def test_ranks_for_another_class_are_refused_as_its_splitting_is_unknown(tmp_path):
    write_files(tmp_path, "tokenization_other.Tokenizer")
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        TokenizerFiles(FolderFiles(tmp_path), 2000)


@pytest.mark.parametrize("content", ["version https://git-lfs.github.com/spec/v1\n", "IQ== 0\n"])
def test_damaged_ranks_are_refused(tmp_path, content):
    write_files(tmp_path)
    (tmp_path / "tiktoken.model").write_text(content)
    with pytest.raises(ModelError, match=r"tiktoken\.model .* is damaged"):
        TokenizerFiles(FolderFiles(tmp_path), 2000).tokenizer()

"""The pre-tokenizers that GGUF refers to by name, rebuilt with the tokenizers library."""

from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _split_pattern(digits: str) -> str:
    return rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


@dataclass(frozen=True)
class PreTokenizer:
    pattern: str | None = None
    """The split regex. None means GPT-2's, which is built into the byte-level step."""
    single_digits: bool = False
    ignore_merges: bool = False
    adds_bos: bool = False
    """The default for a file that has no add_bos_token key."""
    nfc: bool = False
    """Whether the original tokenizer normalizes to NFC, which GGUF has no key for."""

    def build(self) -> pre_tokenizers.PreTokenizer:
        steps: list[pre_tokenizers.PreTokenizer] = []
        if self.single_digits:
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        if self.pattern:
            steps.append(pre_tokenizers.Split(Regex(self.pattern), "isolated"))
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not self.pattern))
        return pre_tokenizers.Sequence(steps)


_LLAMA3 = PreTokenizer(_split_pattern(r"\p{N}{1,3}"), ignore_merges=True, adds_bos=True)

_UPPER_NOT_HAN, _LOWER_NOT_HAN = (rf"[{each}&&[^\p{{Han}}]]" for each in (_UPPER, _LOWER))
KIMI = PreTokenizer(
    rf"\p{{Han}}+|{_LEAD}{_UPPER_NOT_HAN}*{_LOWER_NOT_HAN}+{_CONTRACTIONS}?"
    rf"|{_LEAD}{_UPPER_NOT_HAN}+{_LOWER_NOT_HAN}*{_CONTRACTIONS}?|\p{{N}}{{1,3}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    ignore_merges=True,
)

PRE_TOKENIZERS = {
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "qwen2": PreTokenizer(_split_pattern(r"\p{N}"), nfc=True),
    "deepseek-r1-qwen": PreTokenizer(_split_pattern(r"\p{N}"), nfc=True),
    "tekken": PreTokenizer(
        rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}"
        rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
        ignore_merges=True,
        adds_bos=True,
    ),
    "smollm": PreTokenizer(single_digits=True),
    "gpt-2": PreTokenizer(),
}

"""vLLM's and llama-server's flags, rewritten as those of `arriero serve`.

The operator reads a spec's `args` through this too, so that it sees what the runtime will.
"""

import re
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from arriero.errors import OptionError

MAX_GPU_LAYERS = 9999
MODEL_FLAGS = ("-m", "--model", "-mu", "--model-url")
REPO_FLAGS = ("-hf", "-hfr", "--hf-repo")
FILE_FLAGS = ("-hff", "--hf-file")

_UNITS = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}  # As vLLM reads them.
_SWITCH_VALUES = {"on", "off", "auto"}


def _size(text: str) -> str | None:
    if match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([kKmM])", text):
        return str(round(float(match[1]) * _UNITS[match[2]]))
    return None if text in ("0", "-1", "auto") else text


def _layers(text: str) -> str | None:
    if text in ("all", "-1") or re.fullmatch("[1-9][0-9]{4,}", text):
        return str(MAX_GPU_LAYERS)
    return None if text == "auto" else text


def _words(**ours: str | None) -> Callable[[str], str | None]:
    return lambda text: ours.get(text.lower(), text)


@dataclass(frozen=True)
class Alias:
    ours: str
    theirs: tuple[str, ...]
    convert: Callable[[str], str | None] | None = str
    """Gives our value for theirs, or None for our default. A switch has no `convert`."""


ALIASES = (
    Alias("--served-model-name", ("-a", "--alias")),
    Alias("--chat-template", ("--chat-template-file",)),
    Alias("--quantize", ("-q", "--quantization")),
    Alias("--rope-factor", ("--rope-scale",)),
    Alias("--draft-model", ("-md", "--model-draft")),
    Alias("--cache-dir", ("--download-dir",)),
    Alias("--max-total-tokens", ("--max-model-len", "-c", "--ctx-size"), _size),
    Alias("--max-new-tokens", ("-n", "--predict", "--n-predict"), _size),
    Alias("--max-batch-size", ("--max-num-seqs", "-np", "--parallel"), _size),
    Alias("--max-batch-prefill-tokens", ("--max-num-batched-tokens", "-b", "--batch-size"), _size),
    Alias("--n-threads", ("-t", "--threads"), _size),
    Alias("--tensor-parallel-size", ("-tp", "--tensor-parallel-size")),
    Alias("--gpu-layers", ("-ngl", "--gpu-layers", "--n-gpu-layers"), _layers),
    Alias("--n-threads-batch", ("-tb", "--threads-batch"), _size),
    Alias("--max-physical-batch-total-tokens", ("-ub", "--ubatch-size")),
    Alias("--split-mode", ("-sm", "--split-mode"), _words(none="0")),
    Alias("--type-k", ("-ctk", "--cache-type-k")),
    Alias("--type-v", ("-ctv", "--cache-type-v")),
    Alias("--disable-mmap", ("--no-mmap",), None),
    Alias("--use-mlock", ("--mlock",), None),
    Alias("--disable-offload-kqv", ("-nkvo", "--no-kv-offload"), None),
    Alias("--lora", ("--lora-modules",)),
    Alias("--task=embed", ("--embedding", "--embeddings"), None),
    Alias("--task=rerank", ("--rerank", "--reranking"), None),
    # These have our names, and values of their own.
    Alias("--task", ("--task",), _words(embedding="embed", score="rerank")),
    Alias("--dtype", ("--dtype",), _words(auto=None, half="float16", float="float32")),
    Alias("--generation-config", ("--generation-config",), _words(vllm="none")),
)

_ALWAYS, _LEARNED = "that is always so", "formats are learned from the chat template"
_NOT_NEEDED = "this server has no such setting"
IGNORED_SWITCHES = {
    **dict.fromkeys(("--jinja", "--enable-auto-tool-choice", "--enable-reasoning"), _ALWAYS),
    **dict.fromkeys(("--enable-prefix-caching", "--enable-chunked-prefill"), _ALWAYS),
    **dict.fromkeys(("-cb", "--cont-batching", "--no-context-shift", "--metrics"), _ALWAYS),
    "--enable-lora": "naming an adapter is enough",
    **dict.fromkeys(("--enforce-eager", "--disable-log-requests", "--no-webui"), _NOT_NEEDED),
}
IGNORED_OPTIONS = {
    **dict.fromkeys(("--tool-call-parser", "--reasoning-parser"), _LEARNED),
    **dict.fromkeys(("--swap-space", "--cache-reuse"), _NOT_NEEDED),
    **dict.fromkeys(("--max-loras", "--max-lora-rank"), "--max-total-lora-rank bounds adapters"),
    "--gpu-memory-utilization": "--max-batch-total-tokens sizes the KV cache",
}

_BY_NAME = {name: alias for alias in ALIASES for name in alias.theirs}
_UNIFIED_KV, _FLASH_ATTENTION = ("-kvu", "--kv-unified"), ("-fa", "--flash-attn")
_WITH_VALUE = {
    *(name for name, alias in _BY_NAME.items() if alias.convert),
    *(*MODEL_FLAGS, *REPO_FLAGS, *FILE_FLAGS, *IGNORED_OPTIONS, "--reasoning-format"),
}
_SWITCHES = {*_BY_NAME, *IGNORED_SWITCHES, *_UNIFIED_KV, *_FLASH_ATTENTION} - _WITH_VALUE


@dataclass
class Translation:
    flags: list[str] = field(default_factory=list)
    """Our flags, in the order given. One with a value is a single `--name=value`."""
    defaults: set[str] = field(default_factory=set)
    """Our flags whose default was asked for, as by `-c 0`. A later flag may have set one again."""
    positional: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """A line for the log about each flag that was rewritten or that has no effect."""


def translate(arguments: Sequence[str], with_value: Collection[str] = ()) -> Translation:
    """`with_value` names our own flags that take a value, which may look like an alias."""
    result, rest = Translation(), deque(arguments)
    given: dict[str, str] = {}
    while rest:
        argument = rest.popleft()
        if argument == "--":
            result.positional += rest
            break
        spelled, equals, value = argument.partition("=")
        name = spelled.replace("_", "-")  # Both servers take either spelling.
        known = name in _WITH_VALUE or name in _SWITCHES
        optional = name in _FLASH_ATTENTION and rest and rest[0] in _SWITCH_VALUES
        if not equals and (name in _WITH_VALUE or spelled in with_value or optional):
            if not rest:
                raise OptionError(f"{spelled} needs a value; give one after it.")
            value = rest.popleft()
            argument = f"{spelled}={value}"
        elif equals and name in _SWITCHES and name not in _FLASH_ATTENTION:
            raise OptionError(f"{spelled} takes no value; give it alone, or leave it out.")
        # The last one given wins, in whichever spelling.
        given = {each: text for each, text in given.items() if _ours(each) != _ours(name)}
        if known:
            given[name] = value
            _rewrite(name, value, result)
            if name == "--lora-modules" and rest and re.match(r"\w[\w./:-]*=", rest[0]):
                rest.appendleft(name)  # It takes any number of NAME=PATH.
        else:
            (result.flags if argument.startswith("-") else result.positional).append(argument)
    _share_context(given, result)
    _name_model(given, result)
    return result


def as_our_flags(arguments: Sequence[str], with_defaults: bool = False) -> list[str]:
    """Arguments that the runtime will refuse stay as they are."""
    try:
        translation = translate(arguments)
    except OptionError:
        return list(arguments)
    return [*translation.flags, *(translation.defaults if with_defaults else ())]


def _ours(name: str) -> str:
    return _BY_NAME[name].ours if name in _BY_NAME else name


def _rewrite(name: str, value: str, result: Translation) -> None:
    def note(text: str) -> None:
        result.notes.append(f"{name} {value}".strip() + f" {text}")

    def reset(ours: str) -> None:
        result.flags = [flag for flag in result.flags if flag.partition("=")[0] != ours]
        result.defaults.add(ours)
        note(f"asks for the default of {ours}")

    if alias := _BY_NAME.get(name):
        ours = alias.convert(value) if alias.convert else ""
        if ours is None:
            reset(alias.ours)
            return
        result.flags.append(f"{alias.ours}={ours}" if alias.convert else alias.ours)
        if name != alias.ours:  # Errors use our name. The value stays out, as a URL may be signed.
            result.notes.append(f"{name} is {alias.ours} here")
    elif why := IGNORED_SWITCHES.get(name) or IGNORED_OPTIONS.get(name):
        note(f"has no effect, as {why}")
    elif name in _FLASH_ATTENTION:
        if value not in {"", *_SWITCH_VALUES}:
            raise OptionError(f"{name} is on, off or auto; give one of those.")
        if value == "off":
            result.flags.append("--disable-flash-attention")
        else:
            reset("--disable-flash-attention")
    elif name == "--reasoning-format":
        if value not in ("auto", "deepseek"):
            raise OptionError(f"Thoughts always come apart from the content; leave out {name}.")
        note(f"has no effect, as {_ALWAYS}")


def _last(given: dict[str, str], *names: str) -> str | None:
    return next((value for name, value in reversed(given.items()) if name in names), None)


def _share_context(given: dict[str, str], result: Translation) -> None:
    """llama-server's -c is the whole KV cache, which -np divides among its slots."""
    total = _size(_last(given, "-c", "--ctx-size") or "0") or ""
    slots = _size(_last(given, "-np", "--parallel") or "0") or ""
    if _last(given, *_UNIFIED_KV) is not None:
        result.notes.append("All sequences share the KV cache, as --kv-unified asks")
    elif re.fullmatch("[0-9]{1,18} [1-9][0-9]{0,17}", f"{total} {slots}") and int(slots) > 1:
        each = int(total) // int(slots)
        at = max(i for i, flag in enumerate(result.flags) if flag == f"--max-total-tokens={total}")
        result.flags[at : at + 1] = (
            f"--max-total-tokens={each}",
            f"--max-batch-total-tokens={total}",
        )
        result.notes.append(f"-np {slots} divides -c {total} into contexts of {each} tokens")


def _name_model(given: dict[str, str], result: Translation) -> None:
    repo, file = _last(given, *REPO_FLAGS), _last(given, *FILE_FLAGS)
    if file and not repo:
        raise OptionError("--hf-file needs --hf-repo; give both.")
    models = [value for name, value in given.items() if name in MODEL_FLAGS]
    if repo:
        repo = repo.removeprefix("hf://")
        models.append(f"hf://{repo.partition(':')[0]}/{file}" if file else f"hf://{repo}")
    if models and len(models) + len(result.positional) > 1:
        raise OptionError("The model is named twice; give only one of MODEL, --model and -hf.")
    result.positional += models

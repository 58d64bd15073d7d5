"""Parses GGUF file names: the parts of a split model, and the weight type."""

import re
from collections.abc import Collection

from arriero.errors import ModelError, Setting
from arriero.planning.architectures import NATIVE_FAMILIES
from arriero.planning.weight_types import GGUF_TYPES

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.I)
_TYPE = re.compile(
    r"(?<![a-z0-9])((?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]{1,3})*|B?FP?(?:16|32)|(?:MX|NV)FP4|F8_E4M3))"
    r"(?![a-z0-9])",
    re.I,
)
# An image or audio encoder, calibration data, or a draft head.
_NO_MODEL = re.compile(
    r"mmproj|(^|[/.])imatrix[^/.]*\.gguf$|(^|/)(mtp|eagle3|dflash|dspark)-[^/]*$", re.I
)
_PREFERRED_TYPES = ("Q4_K_M", "Q8_0")


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def part_names(name: str) -> list[str]:
    """All parts of the model that `name` is a part of, in order."""
    match = _PART.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def choose_gguf(names: Collection[str], weight_type: str | None, label: str) -> str:
    """The first part of the model of this weight type; by default, the only or preferred one."""
    models = _models(names)
    if not models and weight_type:
        error = f"{label} has no GGUF file; leave out :{weight_type}"
        if _normalized(weight_type) not in GGUF_TYPES:
            raise ModelError(f"{error}.")
        converted = f", and if its model_type is one of {', '.join(NATIVE_FAMILIES)}, use "
        raise ModelError(error, converted, Setting("quantize"), " instead.")
    if not models:
        raise ModelError(
            f"{label} has no safetensors or GGUF weights; name a model that has either."
        )
    if weight_type is None and len(models) == 1:
        return models[0]
    for wanted in (weight_type,) if weight_type else _PREFERRED_TYPES:
        matching = [name for name in models if _weight_type(name) == _normalized(wanted)]
        if len(matching) == 1:
            return matching[0]
        if matching:
            raise ModelError(
                f"{label} has several {wanted} files; name one: {_abbreviated(matching)}.",
            )
    if weight_type:
        offered = sorted({_weight_type(name) or name for name in models})
        raise ModelError(f"{label} has no {weight_type} file; choose from {_abbreviated(offered)}.")
    raise ModelError(f"{label} has several GGUF files; name one: {_abbreviated(models)}.")


def has_projector(names: Collection[str]) -> bool:
    """Whether these are the files of one model, with an encoder for images or audio."""
    families = {name.rpartition("/")[2].partition("-")[0].lower() for name in _models(names)}
    return len(families) == 1 and any(is_gguf(n) and "mmproj" in n.lower() for n in names)


def _models(names: Collection[str]) -> list[str]:
    return sorted({part_names(n)[0] for n in names if is_gguf(n) and not _NO_MODEL.search(n)})


def _weight_type(name: str) -> str | None:
    found = _TYPE.findall(name)
    return _normalized(found[-1]) if found else None


def _normalized(weight_type: str) -> str:
    return re.sub(r"^FP", "F", weight_type.upper())


def _abbreviated(names: list[str], limit: int = 30) -> str:
    return ", ".join(names[:limit]) + (" and more" if len(names) > limit else "")

"""llama.cpp's controls. This module loads no library, so the command line can import it."""

from dataclasses import dataclass

from arriero.errors import OptionError

MAX_SLOTS = 256  # LLAMA_MAX_SEQ.

WEIGHT_TYPES = (
    *("F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0"),
    *("Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)
KV_TYPES = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "IQ4_NL")
NUMA_MODES = ("disabled", "distribute", "isolate", "numactl", "mirror")  # In ggml's order.


def ggml_type_name(flag: str, value: str, choices: tuple[str, ...]) -> str:
    """Accepts any letter case, and TGI's spelling with hyphens."""
    name = value.strip().upper().replace("-", "_")
    if name not in choices:
        raise OptionError(f"{flag} {value} is not supported; use one of {', '.join(choices)}.")
    return name


def bits_per_weight(type_name: str) -> float:
    """For a mixture such as Q4_K_M, that of its main type; the whole is a little heavier."""
    from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

    main_type = type_name[:4] if "_K_" in type_name else type_name
    weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[main_type]]
    return 8 * size / weights


def refuse_weight_type(weight_type: str | None) -> None:
    if weight_type:
        raise OptionError(
            "A GGUF file's weight type is fixed; leave out --quantize and --dtype, "
            "or name another file, as in repo:Q4_K_M."
        )


@dataclass(frozen=True)
class LlamaCppSettings:
    n_threads: int
    n_threads_batch: int
    physical_batch_tokens: int = 512
    use_gpu: bool = False
    n_gpu_layers: int | None = None
    """None is all that fit, on a GPU."""
    split_mode: str = "layer"
    """layer, row, or the number of the one GPU to use."""
    numa: str = "disabled"
    mmap: bool = True
    mlock: bool = False
    offload_kqv: bool = True
    flash_attention: bool = True
    type_k: str = "F16"
    type_v: str = "F16"
    host_cache_tokens: int | None = None
    """None is as many as the KV cache holds, if the host can spare that."""

    def __post_init__(self) -> None:
        if self.split_mode not in ("layer", "row") and not self.split_mode.isdecimal():
            raise OptionError(
                f"--split-mode {self.split_mode} is unknown; use layer, row or a GPU's number."
            )
        if not self.use_gpu and (self.n_gpu_layers or self.split_mode != "layer"):
            flag = "--n-gpu-layers" if self.n_gpu_layers else "--split-mode"
            raise OptionError(f"{flag} needs a GPU, and none is in use; leave it out.")
        if not self.flash_attention and self.type_v.startswith(("Q", "IQ")):
            raise OptionError(
                f"--type-v {self.type_v} needs flash attention; drop --disable-flash-attention."
            )

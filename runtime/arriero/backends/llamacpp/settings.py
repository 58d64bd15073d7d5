"""llama.cpp's controls. This module loads no library, so the command line can import it."""

from dataclasses import dataclass

from arriero.errors import OptionError, Setting

NUMA_MODES = ("disabled", "distribute", "isolate", "numactl", "mirror")  # In ggml's order.


@dataclass(frozen=True)
class LlamaCppSettings:
    n_threads: int
    n_threads_batch: int
    physical_batch_tokens: int = 512
    use_gpu: bool = False
    n_gpu_layers: int | None = None
    """On a GPU, None offloads as many layers as fit."""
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
    """None keeps as many tokens as the KV cache holds, if the host can spare the memory."""

    def __post_init__(self) -> None:
        if self.split_mode not in ("layer", "row") and not self.split_mode.isdecimal():
            raise OptionError(
                Setting("split_mode", self.split_mode),
                " is unknown; use layer, row or a GPU's number.",
            )
        if not self.use_gpu and self.split_mode != "layer":
            setting = Setting("split_mode")
            raise OptionError(setting, " needs a GPU, and none is in use; leave it out.")
        if not self.flash_attention and self.type_v.startswith(("Q", "IQ")):
            raise OptionError(
                Setting("type_v", self.type_v),
                " needs flash attention; drop ",
                Setting("disable_flash_attention"),
                ".",
            )

"""ggml's tensor types and llama.cpp's file types. The gguf package lags behind our llama.cpp."""

from typing import NamedTuple

from gguf.constants import GGML_QUANT_SIZES, LlamaFileType


class TensorType(NamedTuple):
    name: str
    block_weights: int
    block_bytes: int


TENSOR_TYPES = {
    **{int(kind): TensorType(kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()},
    9: TensorType("Q8_1", 32, 36),  # The package has an older, larger block.
    42: TensorType("Q2_0", 64, 18),
    43: TensorType("F8_E4M3", 1, 1),
}
"""By their numbers in a file. A test compares them with the library's."""

FILE_TYPES = {
    **{int(kind): kind.name.partition("_")[2] for kind in LlamaFileType if "_" in kind.name},
    41: "Q2_0",
    42: "F8_E4M3",
}
"""By `general.file_type`: the type of most of the weights."""

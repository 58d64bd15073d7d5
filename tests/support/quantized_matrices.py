"""Random quantized matrices as a device holds them, with values that are computed here."""

import torch

from arriero.backends.torch.quantization.joining import join_experts
from arriero.backends.torch.quantization.matrix import from_codes

# The codes, the block (None is the whole side), the scales' type, and what else it has.
FORMATS = {
    "fp8-block": ("e4m3", (128, 128), torch.float32, ()),
    "fp8-channel": ("e4m3", (1, None), torch.bfloat16, ()),
    "awq": ("uint4", (1, 128), torch.float16, ("zeros",)),
    "int8": ("uint8", (1, 48), torch.bfloat16, ()),
    "act-order": ("uint4", (1, 32), torch.float16, ("shuffled",)),
    "act-order-cut": ("uint4", (1, 32), torch.float16, ("zeros", "uneven")),
    "mxfp4": ("e2m1", (1, 32), torch.float8_e8m0fnu, ()),
    "nvfp4": ("e2m1", (1, 16), torch.float8_e4m3fn, ("global",)),
}
_SPREAD = {"e4m3": 100, "e2m1": 3, "uint4": 6, "uint8": 75}  # Of random codes' values.


def random_matrix(name, outputs, inputs, device, seed=0):
    """Also returns its float32 values. Their products with unit noise are about 1 or less."""
    kind, block, scale_type, more = FORMATS[name]
    block = block[0], block[1] or inputs
    grid = -(-outputs // block[0]), -(-inputs // block[1])
    drawn = {"generator": torch.Generator(device).manual_seed(seed), "device": device}
    count = 16 if kind in ("uint4", "e2m1") else 256
    codes = torch.randint(count, (outputs, inputs), dtype=torch.uint8, **drawn)
    zeros = torch.randint(count, grid, dtype=torch.uint8, **drawn) if "zeros" in more else None
    overall = 1 / 64 if "global" in more else 1.0
    size = 1 / (_SPREAD[kind] * inputs**0.5 * overall)
    scales = ((0.2 + torch.rand(grid, **drawn)) * size).to(scale_type)
    rows, columns = (torch.arange(n, device=device) for n in (outputs, inputs))
    groups = columns // block[1]
    if "shuffled" in more:
        groups = groups[torch.randperm(inputs, **drawn)]
    elif "uneven" in more:
        groups = torch.randint(grid[1], (inputs,), **drawn)

    def spread(each):
        return each.float()[rows // block[0]][:, groups]

    if kind == "e4m3":
        codes -= ((codes & 127) == 127).byte()  # Those are NaN.
        values = codes.view(torch.float8_e4m3fn).float()
    elif kind == "e2m1":
        exponent, half = (codes >> 1 & 3).float(), (codes & 1) / 2
        values = torch.where(exponent > 0, (1 + half) * 2 ** (exponent - 1), half)
        values *= 1 - 2 * (codes >> 3).float()
    else:
        values = codes.float() - (count // 2 if zeros is None else spread(zeros))
    reordered = groups if {"shuffled", "uneven"} & {*more} else None
    matrix = from_codes(kind, codes, scales, block, zeros, reordered, overall)
    return matrix, values * (spread(scales) * overall)


def random_experts(name, experts, outputs, inputs, device, seed=0):
    each = [random_matrix(name, outputs, inputs, device, seed + n) for n in range(experts)]
    return join_experts([matrix for matrix, _ in each]), torch.stack([v for _, v in each])

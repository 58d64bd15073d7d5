"""Writes a quantized copy of a float checkpoint, laid out as each format's publishers do.

It shares no code with the reader. tests/model/test_quantized_layouts.py ties both to the libraries.
"""

import json
import re
import shutil
from pathlib import Path

import safetensors.torch
import torch
from torch.nn.functional import pad


def compressed(layout, **weights):
    group = {"targets": ["Linear"], "weights": {"symmetric": True} | weights}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


def _mixed(**groups):
    """Each example's one group, for the modules whose names hold that word."""
    return compressed("mixed-precision") | {
        "config_groups": {
            word: each["config_groups"]["group_0"]
            | {"targets": [f"re:.*{word}.*"], "format": each["format"]}
            for word, each in groups.items()
        }
    }


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
_E4M3, _E2M1 = {"type": "float", "num_bits": 8}, {"type": "float", "num_bits": 4}
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
_INT8 = {"type": "int", "num_bits": 8, "strategy": "channel"}

EXAMPLES = {
    "fp8-block": _FP8 | {"weight_block_size": [128, 128]},
    "fp8-ue8m0": _FP8 | {"weight_block_size": [32, 32], "scale_fmt": "ue8m0"},
    "fp8-tensor": _FP8 | {"activation_scheme": "static", "ignored_layers": ["lm_head"]},
    "fp8-mistral": _FP8 | {"activation_scheme": "static", "weight_block_size": None},
    "fbgemm-fp8": {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["self_attn"]},
    "modelopt-fp8": {"quant_method": "modelopt", "quant_algo": "FP8"},
    "modelopt-nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "ct-fp8-tensor": compressed("float-quantized", **_E4M3, strategy="tensor"),
    "ct-fp8-channel": compressed("float-quantized", **_E4M3, strategy="channel"),
    "ct-fp8-block": compressed(
        "float-quantized", **_E4M3, strategy="block", block_structure=[32, 32]
    ),
    "ct-w8a8": compressed("int-quantized", **_INT8),
    "ct-w8a16": compressed("pack-quantized", **_INT8),
    "ct-w4a16": compressed("pack-quantized", **_INT4),
    "ct-w4a16-asymmetric": compressed("pack-quantized", **_INT4, symmetric=False),
    "ct-w4a16-actorder": compressed("pack-quantized", **_INT4, actorder="group"),
    "ct-nvfp4": compressed("nvfp4-pack-quantized", **_E2M1, strategy="tensor_group", group_size=16),
    "ct-mxfp4": compressed("mxfp4-pack-quantized", **_E2M1, strategy="group", group_size=32),
    # The headers of these two groups could be taken for each other's.
    "ct-mixed": _mixed(
        attn=compressed("pack-quantized", **_INT4 | {"num_bits": 8, "group_size": 16}),
        mlp=compressed("pack-quantized", **_INT4),
    ),
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"},
    "gptq": _GPTQ,
    "gptq-act-order": _GPTQ | {"desc_act": True, "sym": False},
    "gptq-v2": _GPTQ | {"checkpoint_format": "gptq_v2", "sym": False},
    "gptq-8bit": _GPTQ | {"bits": 8, "group_size": -1, "sym": False},
    "mxfp4": {"quant_method": "mxfp4"},  # It quantizes only gpt-oss's experts.
}

_NEVER = re.compile(
    r"embed|lm_head|norm|router|conv|vis(ion|ual)|audio|projector|connector"
    r"|\b(gate|shared_expert_gate|wte|wpe|head|score|classifier)$"
)
_FUSED_EXPERTS = re.compile(r"experts\.(gate_up|up|down)_proj$")
_E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def quantize_checkpoint(source: Path, target: Path, quantization_config: dict):
    """Returns every tensor of `source`, as the float32 values that `target` holds for it."""
    shutil.copytree(
        source, target, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors*")
    )
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = quantization_config
    (target / "config.json").write_text(json.dumps(config))
    stored, exact = {}, {}
    for file in sorted(source.glob("*.safetensors")):
        for name, weight in safetensors.torch.load_file(file).items():
            parts, values = _quantize(name, weight, quantization_config)
            stored |= {key: part.contiguous() for key, part in parts.items()}
            exact[name] = values.float().contiguous() if values.is_floating_point() else values
    safetensors.torch.save_file(stored, target / "model.safetensors", metadata={"format": "pt"})
    return exact


def _quantize(name, weight, config):
    module = name.removesuffix(".weight")
    if not _NEVER.search(module) and not _is_ignored(module, config):
        if weight.dim() == 3 and _FUSED_EXPERTS.search(name):
            return _experts(name, weight, config)
        is_linear = weight.dim() == 2 and module != name
        if is_linear and (result := quantize_matrix(weight, config, module)):
            return {f"{module}.{key}": part for key, part in result[0].items()}, result[1]
    return {name: weight}, weight


def _is_ignored(module, config):
    keys = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules")
    return any(_matches(each, module) for key in keys for each in config.get(key) or ())


def _matches(pattern, module):
    if pattern.startswith("re:"):
        return re.match(pattern[3:], module)
    return re.search(re.escape(f".{pattern}.").replace(r"\*", ".*"), f".{module}.")


def _experts(name, weight, config):
    if config["quant_method"] == "mxfp4":
        codes, scales, values = _stacked(_mxfp4(each.float().T) for each in weight)
        parts = {f"{name}_blocks": codes.unflatten(-1, (-1, 16)), f"{name}_scales": scales}
        return parts, values.mT
    if config["quant_method"] == "fp8":
        codes, scales, values = _stacked(_fp8_of(each.float(), config) for each in weight)
        return {name: codes, f"{name}_scale_inv": scales}, values
    # The other tools quantize only Linear modules, so they first make some for each expert.
    experts, _, kind = name.rpartition(".")
    kinds = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
    turn = torch.t if ".feed_forward." in name else torch.clone  # Llama 4's are [inputs, outputs].
    parts, values = {}, []
    for index, expert in enumerate(weight):
        pieces = zip(kinds, turn(expert).chunk(len(kinds)), strict=True)
        done = [_quantize(f"{experts}.{index}.{k}.weight", w.clone(), config) for k, w in pieces]
        parts |= {key: part for own, _ in done for key, part in own.items()}
        values.append(turn(torch.cat([exact for _, exact in done])))
    return parts, torch.stack(values)


def _stacked(results):
    return [torch.stack(each) for each in zip(*results, strict=True)]


def quantize_matrix(weight, config, module=""):
    """A Linear's tensors by their last names, and their values. None if it would stay float."""
    weight, method, one = weight.float(), config["quant_method"], torch.tensor(0.5)
    if method == "fp8":
        codes, scales, values = _fp8_of(weight, config)
        if config.get("weight_block_size"):
            return {"weight": codes, "weight_scale_inv": scales}, values
        is_mistral = "weight_block_size" in config
        scale = "weight_scale_inv" if is_mistral else "weight_scale"
        unused = "activation_scale" if is_mistral else "input_scale"
        return {"weight": codes, scale: scales.reshape(()), unused: one}, values
    if method == "fbgemm_fp8":
        codes, scales, values = _fp8(weight, (1, weight.shape[1]))
        return {"weight": codes, "weight_scale": scales}, values
    if method == "modelopt":
        return _modelopt(weight, config, module)
    if method == "compressed-tensors":
        return _compressed(weight, config, module)
    return _awq_or_gptq(weight, config) if method in ("awq", "gptq") else None


def _modelopt(weight, config, module):
    unused = {"input_scale": torch.tensor(0.5)}
    if module.endswith(("k_proj", "v_proj")):
        unused[f"{module[-6]}_scale"] = torch.tensor(0.25)
    if config["quant_algo"] == "FP8":
        codes, scales, values = _fp8(weight, weight.shape)
        return unused | {"weight": codes, "weight_scale": scales.reshape(())}, values
    codes, scales, overall, values = _nvfp4(weight)
    return unused | {"weight": codes, "weight_scale": scales, "weight_scale_2": overall}, values


def _compressed(weight, config, module):
    for group in config["config_groups"].values():
        if any(each == "Linear" or _matches(each, module) for each in group["targets"]):
            break
    else:
        return None
    args, layout = group["weights"], group.get("format") or config["format"]
    if layout == "mxfp4-pack-quantized":
        codes, scales, values = _mxfp4(weight)
        return {"weight_packed": codes, "weight_scale": scales}, values
    if layout == "nvfp4-pack-quantized":
        codes, scales, overall, values = _nvfp4(weight)
        overall = {"weight_global_scale": 1 / overall[None], "input_global_scale": torch.ones(1)}
        return {"weight_packed": codes, "weight_scale": scales} | overall, values
    by_rows = 1, args.get("group_size") or weight.shape[1]
    blocks = {"tensor": weight.shape, "block": args.get("block_structure")}
    block, bits = blocks.get(args["strategy"], by_rows), args["num_bits"]
    if args.get("type") == "float":
        codes, scales, values = _fp8(weight, block, torch.bfloat16)
        scales = scales[0] if args["strategy"] == "tensor" else scales
        return {"weight": codes, "weight_scale": scales}, values
    symmetric, reorders = args["symmetric"], args.get("actorder") == "group"
    codes, scales, zeros, groups, values = _integers(
        weight, bits, block[1], symmetric, reorders, torch.bfloat16
    )
    parts = {"weight_scale": scales} | ({"weight_g_idx": groups} if reorders else {})
    if layout == "int-quantized":
        parts["weight"], zeros = (codes - 128).to(torch.int8), (zeros - 128).to(torch.int8)
    else:
        parts |= {"weight_packed": _words(codes, bits), "weight_shape": torch.tensor(weight.shape)}
        zeros = _words(zeros.T, bits).T
    return parts | ({} if symmetric else {"weight_zero_point": zeros}), values


def _awq_or_gptq(weight, config):
    if weight.shape[0] % 8:
        return None
    bits, size = config["bits"], config["group_size"]
    size = weight.shape[1] if size == -1 else size
    codes, scales, zeros, groups, values = _integers(
        weight, bits, size, config.get("sym"), config.get("desc_act"), torch.float16
    )
    if config["quant_method"] == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        codes, zeros = (
            _words(each.T.unflatten(1, (-1, 8))[..., order].flatten(1), 4)
            for each in (codes, zeros)
        )
        return {"qweight": codes, "qzeros": zeros, "scales": scales.T}, values
    zeros = _words(zeros.T - int(config.get("checkpoint_format") != "gptq_v2"), bits)
    parts = {"qweight": _words(codes, bits).T, "qzeros": zeros, "scales": scales.T, "g_idx": groups}
    return parts, values


def _largest(weight, block):
    """The largest magnitude in each block."""
    padded = pad(weight.abs(), (0, -weight.shape[1] % block[1], 0, -weight.shape[0] % block[0]))
    return padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0])).amax((1, 3)) + 1e-12


def _spread(scales, block, shape):
    return torch.kron(scales.float().contiguous(), torch.ones(*block))[: shape[0], : shape[1]]


def _fp8_of(weight, config):
    block = config.get("weight_block_size") or weight.shape
    return _fp8(weight, block, powers_of_two=config.get("scale_fmt") == "ue8m0")


def _fp8(weight, block, scale_type=torch.float32, powers_of_two=False):
    scales = _largest(weight, block) / 448
    scales = (scales.log2().ceil().exp2() if powers_of_two else scales).to(scale_type)
    each = _spread(scales, block, weight.shape)
    codes = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * each


def _e2m1(weight, each):
    sizes = ((weight / each).abs()[..., None] - _E2M1_VALUES).abs().argmin(-1)
    codes = (sizes + 8 * (weight < 0)).to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4, _E2M1_VALUES[sizes].copysign(weight) * each


def _mxfp4(weight):
    exponents = (_largest(weight, (1, 32)) / 6).log2().ceil()
    codes, values = _e2m1(weight, _spread(exponents.exp2(), (1, 32), weight.shape))
    return codes, (exponents + 127).to(torch.uint8), values


def _nvfp4(weight):
    # A power of two, so that multiplying by it and dividing by its inverse agree to the last bit.
    overall = (weight.abs().max() / (6 * 448)).log2().ceil().exp2()
    scales = (_largest(weight, (1, 16)) / 6 / overall).clamp(min=2**-9).to(torch.float8_e4m3fn)
    codes, values = _e2m1(weight, _spread(scales, (1, 16), weight.shape) * overall)
    return codes, scales, overall, values


def _integers(weight, bits, size, symmetric, reorders, scale_type):
    """Unsigned codes, scales, zero points, each column's group, and the values."""
    columns, top = weight.shape[1], 2**bits - 1
    groups = torch.arange(columns) // size
    if reorders:
        groups = groups[torch.randperm(columns, generator=torch.Generator().manual_seed(columns))]
    grouped = pad(weight[:, groups.argsort()], (0, -columns % size)).unflatten(1, (-1, size))
    low, high = grouped.amin(-1).clamp(max=0), grouped.amax(-1).clamp(min=0)
    span = 2 * torch.maximum(-low, high) if symmetric else high - low
    scales = (span / top).clamp(min=1e-6).to(scale_type)
    zeros = (-low / scales).round().clamp(0, top).long()
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    each, zero = scales.float()[:, groups], zeros[:, groups]
    codes = ((weight / each).round().long() + zero).clamp(0, top)
    return codes, scales, zeros, groups.int(), (codes - zero) * each


def _words(codes, bits):
    """Packs each row into int32, with the first code lowest."""
    per_word = 32 // bits
    codes = pad(codes, (0, -codes.shape[1] % per_word)).unflatten(1, (-1, per_word))
    return (codes << bits * torch.arange(per_word)).sum(-1).to(torch.int32)

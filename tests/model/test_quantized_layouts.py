"""Each quantized layout, against the libraries that define it."""

import numpy as np
import pytest
import safetensors.torch
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from arriero.errors import ModelError
from arriero.model.formats.safetensors_header import read_safetensors_header
from arriero.model.quantization.logical import logical_tensors
from arriero.model.quantization.matrix import E4M3, E8M0
from arriero.model.quantization.reader import TensorReader
from arriero.model.sources.folder import FolderFiles
from tests.support.quantized import EXAMPLES, compressed, quantize_matrix

WEIGHT = torch.randn(168, 160, generator=torch.Generator().manual_seed(0))
LINEAR = [name for name in EXAMPLES if name != "mxfp4"]


@pytest.fixture
def read(tmp_path):
    def read(parts, quantization, stem="mlp.up_proj.", **config):
        tensors = {stem + name: part.contiguous() for name, part in parts.items()}
        safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
        files = FolderFiles(tmp_path)
        stored = read_safetensors_header(files, "model.safetensors")
        config["quantization_config"] = quantization
        [tensor] = logical_tensors(files, config, stored).values()
        return TensorReader(tensor, files.fetch)

    return read


def random_bytes(*shape, low=0, high=256):
    generator = torch.Generator().manual_seed(high)
    return torch.randint(low, high, shape, dtype=torch.uint8, generator=generator)


def words(*rows):
    return torch.from_numpy(np.array(rows, np.uint32).view(np.int32))


def test_every_byte_has_torchs_value():
    codes = torch.arange(256).to(torch.uint8)
    np.testing.assert_array_equal(E4M3, codes.view(torch.float8_e4m3fn).float())
    np.testing.assert_array_equal(E8M0, codes.view(torch.float8_e8m0fnu).float())


@pytest.mark.parametrize("example", LINEAR)
def test_any_rows_and_columns_can_be_read(example, read):
    parts, exact = quantize_matrix(WEIGHT, EXAMPLES[example], "mlp.up_proj")
    assert (exact - WEIGHT).std() < 0.15
    reader = read(parts, EXAMPLES[example])
    assert reader.tensor.shape == WEIGHT.shape
    spans = [slice(None), slice(64, 160), slice(3, 141), slice(131, 132), slice(120, 999)]
    for rows in spans:
        for columns in spans:
            matrix = reader.matrix(0, rows, columns)
            np.testing.assert_array_equal(matrix.dequantize(), exact[rows, columns])
    if matrix.column_groups is None:
        np.testing.assert_array_equal(matrix.transposed().dequantize(), exact[rows, columns].T)


COMPRESSED = {
    # Its reader of act-order is gone, and a mix is only its groups.
    **{n: c for n, c in EXAMPLES.items() if n[:3] == "ct-" and n[-5:] not in ("order", "mixed")},
    "asymmetric int8": compressed("int-quantized", num_bits=8, strategy="channel", symmetric=False),
    "asymmetric packed int8": compressed(
        "pack-quantized", num_bits=8, strategy="group", group_size=32, symmetric=False
    ),
}


@pytest.mark.parametrize("example", COMPRESSED)
def test_compressed_tensors_reads_the_same(example, read):
    config = COMPRESSED[example]
    parts, _ = quantize_matrix(WEIGHT[:160], config)
    scheme = QuantizationScheme.model_validate(config["config_groups"]["group_0"])
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    theirs = compressor.decompress(parts, scheme)["weight"].float()
    # It multiplies in bfloat16.
    np.testing.assert_allclose(read(parts, config).matrix().dequantize(), theirs, rtol=2**-7)


FP8_CODES = random_bytes(64, 96, high=127).view(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("codes", "scale_name", "scales"),
    [
        (FP8_CODES, "weight_scale_inv", WEIGHT[:2, :3].abs()),
        (FP8_CODES, "weight_scale_inv", random_bytes(2, 3, low=120, high=130)),
        (FP8_CODES, "qscale_weight", torch.tensor(0.3).bfloat16()),
        (
            random_bytes(8, 48).view(torch.int8),
            "scale",
            random_bytes(8, 3, low=120, high=130).view(torch.float8_e8m0fnu),
        ),
    ],
    ids=["blocks", "exponents", "one scale", "DeepSeek V4's experts"],
)
def test_transformers_reads_fp8_the_same(codes, scale_name, scales, read):
    theirs = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    reader = read({"weight": codes, scale_name: scales}, EXAMPLES["fp8-ue8m0"])
    np.testing.assert_array_equal(reader.matrix().dequantize(), theirs)


def test_transformers_reads_mxfp4_the_same(read):
    blocks, scales = random_bytes(3, 10, 2, 16), random_bytes(3, 10, 2, low=120, high=130)
    theirs = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    reader = read({"blocks": blocks, "scales": scales}, EXAMPLES["mxfp4"], "experts.down_proj_")
    assert reader.tensor.shape == theirs.shape
    np.testing.assert_array_equal([reader.matrix(n).dequantize().T for n in range(3)], theirs)


# AutoAWQ 0.2.9 and GPTQModel 7.7 pack these 8 x 8 codes and their zero points into the words below.
CODES = (3 * np.arange(8)[:, None] + np.arange(8)) % 16
ZEROS, SCALES = np.arange(8)[:, None] + [0, 5], np.array([[1.0, 0.5]] * 8, np.float16)


def expected(groups):
    return (CODES - ZEROS[:, groups]) * SCALES[:, groups]


def test_autoawqs_words(read):
    codes = [0x5F932C60, 0x60A43D71, 0x71B54E82, 0x82C65F93]
    codes += [0x93D760A4, 0xA4E871B5, 0xB5F982C6, 0xC60A93D7]
    parts = {"qweight": words(codes).T, "qzeros": words([0x75316420], [0xCA86B975])}
    reader = read(parts | {"scales": torch.tensor(SCALES).T}, EXAMPLES["awq"] | {"group_size": 4})
    np.testing.assert_array_equal(reader.matrix().dequantize(), expected(np.arange(8) // 4))


@pytest.mark.parametrize(
    ("layout", "zeros"), [("gptq", [0x654320FF, 0xBA987654]), ("gptq_v2", [0x76543210, 0xCBA98765])]
)
def test_gptqmodels_words(layout, zeros, read):
    codes = [0x76543210, 0xA9876543, 0xDCBA9876, 0x0FEDCBA9]
    codes += [0x3210FEDC, 0x6543210F, 0x98765432, 0xCBA98765]
    groups = [0, 1, 1, 0, 1, 0, 0, 1]
    parts = {"qweight": words(codes), "qzeros": words(zeros).T, "scales": torch.tensor(SCALES).T}
    config = EXAMPLES["gptq"] | {"group_size": 4, "checkpoint_format": layout}
    reader = read(parts | {"g_idx": words(*groups)}, config)
    np.testing.assert_array_equal(reader.matrix().dequantize(), expected(groups))


def test_modelopts_bytes(read):
    """As ModelOpt 0.49 writes these weights."""
    sizes = 112 * np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0x90, 0xBA, 0xDC, 0xFE]], dtype=torch.uint8)
    scale = torch.tensor([[448.0]]).to(torch.float8_e4m3fn)
    parts = {"weight": codes, "weight_scale": scale, "weight_scale_2": torch.tensor(0.25)}
    matrix = read(parts, EXAMPLES["modelopt-nvfp4"]).matrix()
    np.testing.assert_array_equal(matrix.dequantize(), [[*sizes, *-sizes]])


def test_a_gptq_module_may_have_settings_of_its_own(read):
    own = {"bits": 8, "group_size": 16}
    parts, exact = quantize_matrix(WEIGHT, EXAMPLES["gptq"] | own)
    reader = read(parts, EXAMPLES["gptq"] | {"dynamic": {"+:.*up_proj": own, "-:.*gate": {}}})
    np.testing.assert_array_equal(reader.matrix().dequantize(), exact)


@pytest.mark.parametrize("prefix", ["model.", "model.language_model.", "language_model.model."])
def test_targets_tell_apart_groups_with_the_same_headers(prefix, read):
    eight, four = EXAMPLES["ct-mixed"]["config_groups"].values()
    groups = {"a": eight | {"targets": ["Linear"]}, "b": four | {"targets": [f"{prefix}mlp"]}}
    parts, _ = quantize_matrix(WEIGHT, EXAMPLES["ct-w4a16"])
    config = EXAMPLES["ct-mixed"] | {"config_groups": groups}
    assert read(parts, config, "model.mlp.").tensor.shape == (168, 160)
    assert read(parts, config, "model.other.").tensor.shape == (168, 80)


def test_gpt2s_matrices_are_transposed(read):
    parts, _ = quantize_matrix(WEIGHT, EXAMPLES["gptq"])
    tensor = read(parts, EXAMPLES["gptq"], "h.0.mlp.c_fc.", model_type="gpt2").tensor
    assert (tensor.shape, tensor.matrix_shape) == ((160, 168), (168, 160))


def test_symmetric_gptq_in_order_needs_no_zeros_or_groups(read):
    matrix = read(quantize_matrix(WEIGHT, EXAMPLES["gptq"])[0], EXAMPLES["gptq"]).matrix()
    assert (matrix.zeros, matrix.column_groups) == (None, None)


@pytest.mark.parametrize(
    ("example", "changes", "message"),
    [
        ("fp8-block", {"weight_scale_inv": None}, "F8_E4M3, and its scales .* are missing"),
        ("fp8-block", {"weight_scale_inv": torch.ones(3, 2)}, r"a part of shape \(3, 2\)"),
        ("fp8-block", {"weight_scale_inv": torch.ones(2, 2).int()}, "unsupported type I32"),
        ("fp8-block", {"weight": WEIGHT.to(torch.float8_e5m2)}, "F8_E5M2.* no part of the fp8"),
        ("fp8-block", {"weight": WEIGHT}, "weight_scale_inv .* no part of"),
        ("modelopt-nvfp4", {"pre_quant_scale": torch.ones(160)}, "pre_quant_scale .* no part"),
        ("modelopt-nvfp4", {"weight_scale_2": None}, "are missing"),
        ("awq", {"act.scales": torch.ones(168)}, "act.scales .* no part of the awq"),
        ("awq", {"qweight": torch.ones(20, 168).int()}, "no layout that we know"),
        ("gptq", {"g_idx": torch.arange(160).int()}, "does not put the columns in groups of 32"),
        ("gptq", {"g_idx": torch.arange(5).int()}, "no layout that we know"),
        ("ct-w4a16", {"weight_scale": torch.ones(168, 7)}, "no layout that we know"),
    ],
)
def test_parts_that_do_not_belong_together_are_refused(example, changes, message, read):
    parts = quantize_matrix(WEIGHT, EXAMPLES[example])[0] | changes
    with pytest.raises(ModelError, match=message):
        read({name: part for name, part in parts.items() if part is not None}, EXAMPLES[example])

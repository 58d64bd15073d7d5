"""The real step at Llama 3.1's true sizes, lowered for TPUs, which needs no libtpu.

This covers tracing, sharding and Pallas. What the TPU compiler accepts, and the temporary memory
that it takes, only test_tpu_compiler.py can show.
"""

import math
import re
from dataclasses import dataclass

import pytest

from arriero.backends.paged.adapters import BLOCK_RANKS
from arriero.planning.hardware import USABLE_DEVICE_SHARE
from tests.jax_backend.tpu_cases import CASES, ODD_HEADS, WITH_ADAPTERS
from tests.support.jax_backend import devices

DEVICE_KINDS = {"v5e": "TPU v5 lite", "v6e": "TPU v6 lite"}
WIDTHS = {"bf16": 2, "f32": 4, "i32": 4, "i8": 1, "ui8": 1}


@dataclass(frozen=True)
class Argument:
    shape: tuple
    """The shape of one device's shard."""
    dtype: str
    donated: bool

    @property
    def size(self):
        return math.prod(self.shape) * WIDTHS[self.dtype]

    @property
    def type(self):
        return f"tensor<{'x'.join(map(str, self.shape))}x{self.dtype}>"


@dataclass(frozen=True)
class Program:
    text: str
    arguments: list

    @property
    def kernel_calls(self):
        """The operand types of each call of the Pallas kernel."""
        call = r'@tpu_custom_call\(.*kernel_name = "ragged_paged_attention_kernel".* : \((.*)\) ->'
        return [operands.split(", ") for operands in re.findall(call, self.text)]


def lower(case, program="forward", bucket=-1):
    devices()
    from jax.sharding import AbstractDevice, AbstractMesh

    from arriero.backends.jax import programs
    from arriero.backends.jax.model_spec import AXIS

    chip = AbstractDevice(DEVICE_KINDS[case.generation], num_cores=1, platform="tpu")
    spec = case.spec(AbstractMesh((case.chips,), (AXIS,), abstract_device=chip))
    if program == "sample":
        lowered = programs.lower_sample(spec, spec.shapes.output_buckets[bucket])
    elif program == "write":
        lowered = programs.lower_lora_write(spec, spec.lora(BLOCK_RANKS)["up_proj"]["b"])
    else:
        lowered = programs.lower_forward(spec, spec.shapes.token_buckets[bucket])
    text = lowered.as_text()
    assert f"mhlo.num_partitions = {case.chips} " in text
    signature = re.search(r"public @main\((.*)\) ->", text)[1]
    return Program(text, [argument(each, case.chips) for each in signature.split("%arg")[1:]])


def argument(text, chips):
    """Parses a program's argument, such as `tensor<8x4xbf16> {... [{"model"}, {}]>}`."""
    *sizes, dtype = re.search(r"tensor<(\w+)>", text)[1].split("x")
    axes = re.findall(r"\{(.*?)\}", re.search(r"#sdy.sharding<@mesh, \[(.*?)\]", text)[1])
    shape = (int(n) // (chips if split else 1) for n, split in zip(sizes, axes, strict=True))
    # With one device JAX pairs a donor with its output. With more it leaves that to the compiler.
    return Argument(tuple(shape), dtype, "tf.aliasing_output" in text or "buffer_donor" in text)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_step_has_the_kernel_donates_its_cache_and_fits_as_the_operator_expects(case):
    placement, needs = case.placement, case.needs
    assert placement.pool.count == case.chips
    forward, sample = lower(case), lower(case, "sample")

    kv, tokens = (each for each in forward.arguments if each.donated)
    [operands] = forward.kernel_calls  # One, as the layers are a loop.
    assert operands[-1] == kv.type  # The whole cache: a slice of it would be a copy.
    pages, page_tokens = tokens.shape
    assert kv.size == needs.per_token * pages * page_tokens
    # One page more than the operator counts, which padding is written to.
    assert (pages - 1) * page_tokens == placement.kv_cache_tokens

    head = sample.arguments[0]  # Not tied, so only sampling takes it.
    held = sum(each.size for each in forward.arguments) + head.size
    assert held - kv.size == pytest.approx(needs.weights, rel=0.01)
    assert held < placement.pool.device_memory_bytes * USABLE_DEVICE_SHARE


@pytest.mark.parametrize(("name", "sums"), [("70B on v6e-8", 0), ("70B on v5e-16", 1)])
def test_only_a_slice_of_several_hosts_agrees_on_each_sampled_token(name, sums):
    assert lower(CASES[name], "sample").text.count("stablehlo.all_reduce") == sums


def test_adapters_fit_their_estimate_need_no_collective_and_are_written_in_place():
    forward, plain = lower(WITH_ADAPTERS), lower(CASES["8B on v5e-4"])
    pools = [each for each in forward.arguments if each.shape[:2] == (32, 256)]
    assert len(pools) == 2 * 7 == len(forward.arguments) - len(plain.arguments)
    assert sum(each.size for each in pools) < WITH_ADAPTERS.plan.lora_bytes()
    held = (
        sum(each.size for each in forward.arguments)
        + lower(WITH_ADAPTERS, "sample").arguments[0].size
    )
    assert held < WITH_ADAPTERS.placement.pool.device_memory_bytes * USABLE_DEVICE_SHARE
    assert len(forward.kernel_calls) == 1
    assert forward.text.count("stablehlo.all_") == plain.text.count("stablehlo.all_")

    write = lower(WITH_ADAPTERS, "write")
    assert [each.shape for each in write.arguments if each.donated] == [(32, 256, 14336 // 4)]
    assert "stablehlo.all_" not in write.text


def test_heads_that_the_kernel_cannot_take_are_padded_in_the_smallest_bucket():
    program = lower(ODD_HEADS, bucket=0)
    kv, _ = (each for each in program.arguments if each.donated)
    assert kv.shape[2:] == (8, 128)  # Padded from 3 KV heads of size 64.
    assert [operands[-1] for operands in program.kernel_calls] == [kv.type]

"""From a checkpoint to a running pooling backend on torch: size, load, try out."""

import logging

import numpy as np
import torch

from arriero.backends.loading import LoadRequest
from arriero.backends.out_of_memory import is_out_of_memory
from arriero.backends.pooling.contract import PoolingCapacity
from arriero.backends.torch.devices.base import Device
from arriero.backends.torch.errors import blaming_the_model
from arriero.backends.torch.model.unmapping import unmap
from arriero.backends.torch.pooling.backend import TorchPooling
from arriero.backends.torch.pooling.pretrained import PretrainedPooling
from arriero.errors import ModelError, OptionError, Reason, Setting
from arriero.model.formats.safetensors_checkpoint import SafetensorsCheckpoint
from arriero.model.pooling.config import Encoding, PoolingConfig
from arriero.model.pooling.reading import needs_transformers_head, pooling_head
from arriero.model.sources.weight_files import unchanged
from arriero.planning.errors import PlanError
from arriero.planning.plan import Plan
from arriero.units import format_bytes

log = logging.getLogger(__name__)

_CPU_TRIAL_TOKENS = 512  # A whole context could take minutes.
_ROUNDING = {"F32": 1e-3, "F16": 0.02, "BF16": 0.1}  # As a share of the largest value.


def load(plan: Plan, request: LoadRequest, config: PoolingConfig, device: Device) -> TorchPooling:
    checkpoint, facts = request.checkpoint, plan.served
    assert isinstance(checkpoint, SafetensorsCheckpoint)
    classifies = needs_transformers_head(checkpoint, config.task)
    pretrained = PretrainedPooling(checkpoint, classifies, request.trust_remote_code)
    plan = plan.fit(device.free_memory())  # Before any long download.
    # cuDNN plans anew for each shape, and nearly every call has another.
    torch.backends.cuda.enable_cudnn_sdp(False)
    log.info("Loading %s", checkpoint.name)
    with unchanged(checkpoint.fetch(), request.cache):
        head = None if classifies else pooling_head(checkpoint, config.task)
        try:
            model = pretrained.load(plan.weight_type, device_map=device.loads_on)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise OptionError(
                "The weights did not fit the device's memory; end whatever else uses it.",
                reason=Reason.INSUFFICIENT_MEMORY,
            ) from error
        unmap(model)
    backend = TorchPooling(model, config.modes, head, device, _capacity(plan), plan.weight_type)
    with blaming_the_model(facts.architecture):
        while not _runs_largest_step(backend, facts.vocab_size):
            plan = _with_smaller_step(plan)
            backend.capacity = _capacity(plan)
        _check_results(backend, facts.vocab_size)
    log.info(
        "Loaded %s: %s, %s of %s weights, on %s",
        checkpoint.name,
        facts.architecture,
        format_bytes(facts.weight_bytes),
        plan.weight_type,
        device.name,
    )
    return backend


def _capacity(plan: Plan) -> PoolingCapacity:
    return PoolingCapacity(plan.context_tokens, plan.step_tokens, plan.slots)


def _with_smaller_step(plan: Plan) -> Plan:
    cause = f"A step of {plan.step_tokens} tokens ran out of the device's memory"
    try:
        smaller = plan.fit(plan.total_bytes() - 1)
    except PlanError as error:
        raise OptionError(
            f"{cause}; lower ",
            Setting("max_input_tokens"),
            " or ",
            Setting("max_batch_prefill_tokens"),
            ", or end whatever else uses it.",
            reason=Reason.INSUFFICIENT_MEMORY,
        ) from error
    log.warning("%s, so steps have %d", cause, smaller.step_tokens)
    return smaller


def _trial(length: int, vocab_size: int) -> Encoding:
    return Encoding(np.random.default_rng(0).integers(vocab_size, size=length).tolist())


def _runs_largest_step(backend: TorchPooling, vocab_size: int) -> bool:
    """Where a GPU has no fused attention for the model, it holds every score at once."""
    capacity = backend.capacity
    longest, tokens = capacity.sequence_tokens, capacity.step_tokens
    if backend.description.device == "cpu":
        longest = tokens = min(longest, _CPU_TRIAL_TOKENS)
    lengths = [longest] * min(tokens // longest, capacity.step_inputs)
    if len(lengths) > 1:
        lengths[-1] = max(1, longest - 1)  # Padding takes a mask, and another kernel.
    try:
        backend.pool([_trial(length, vocab_size) for length in lengths])
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return False
    return True


def _check_results(backend: TorchPooling, vocab_size: int) -> None:
    """In some architectures, such as those with convolutions, padding leaks past the mask."""
    dtype, longest = backend.description.dtype, min(16, backend.capacity.sequence_tokens)
    short = _trial(min(3, longest), vocab_size)
    alone = np.array(backend.pool([short])[0])
    if not np.isfinite(alone).all():
        remedy = ("set ", Setting("dtype", "float32")) if dtype == "F16" else ("use other weights",)
        raise ModelError(f"The model's results in {dtype} are not finite; ", *remedy, ".")
    padded = np.array(backend.pool([short, _trial(longest, vocab_size)])[0])
    if not np.abs(padded - alone).max() <= _ROUNDING[dtype] * max(1, np.abs(alone).max()):
        log.warning("Padding changes this model's results, so each input runs alone")
        backend.pads = False

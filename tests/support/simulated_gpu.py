"""A CPU that pads steps as an accelerator does, and whose tensors count against a memory size."""

import contextlib
import weakref
from unittest import mock

import torch
from torch.nn.functional import pad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from arriero.backends.torch.devices.base import Device
from arriero.planning.hardware import USABLE_DEVICE_SHARE


class Padded(Device):
    """`steps` has the sequences, the tokens and the KV cache's size of every step that it ran."""

    fixed_shapes = True
    least_bucket = 16

    def __init__(self, **traits):
        vars(self).update(traits)
        self.steps = []

    def attention(self, step, shapes):
        attend, count = super().attention(step, shapes), int(step["starts"][-1])
        self.steps.append((int(step["sequence_count"]), count, shapes.capacity.total_tokens))

        def padded(layer, cache, *heads, sinks=None):
            output = attend(layer, cache, *(each[:count] for each in heads), sinks=sinks)
            return pad(output, (0, 0, 0, 0, 0, len(heads[0]) - count))

        return padded


class SimulatedGpu(Padded, TorchDispatchMode):
    """Loses `stranded` bytes when the model is fused."""

    kind = "gpu"

    def __init__(self, size, stranded=0):
        Padded.__init__(self)
        TorchDispatchMode.__init__(self)
        self.size, self._stranded = size, stranded
        self.held = self.peak = 0
        self._storages = set()

    def free_memory(self):
        return int((self.size - self.held) * USABLE_DEVICE_SHARE)

    def use_kernels(self, model):
        self.held += self._stranded

    @contextlib.contextmanager
    def running(self):
        answers = {
            "empty_cache": lambda: None,
            "synchronize": lambda _: None,
            "reset_peak_memory_stats": lambda _: setattr(self, "peak", self.held),
            "max_memory_reserved": lambda _: self.peak,
            "memory_reserved": lambda _: self.held,
            "mem_get_info": lambda _: (self.size - self.held, self.size),
        }
        with mock.patch.multiple(torch.cuda, **answers), self:
            yield self

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage):
        address, size = storage.data_ptr(), storage.nbytes()
        if address in self._storages:
            return
        if self.held + size > self.size:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self._storages.add(address)
        self.held += size
        self.peak = max(self.peak, self.held)
        weakref.finalize(storage, self._free, address, size)

    def _free(self, address, size):
        self._storages.remove(address)
        self.held -= size

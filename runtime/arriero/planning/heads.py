"""How attention heads are spread over devices, when their number does not divide."""

from dataclasses import dataclass

_TPU_LANES = 128


@dataclass(frozen=True)
class HeadLayout:
    """Each device gets whole groups: a KV head, and the query heads that read it.

    With more devices than KV heads, a group is split and its KV head is copied. Heads that pad a
    group or a device have zero weights, so they add nothing.
    """

    heads: int
    kv_heads: int
    head_dim: int
    devices: int
    for_tpu: bool = False
    """The TPU kernel needs 1, 2, 4 or 8n KV heads on a device, and a head size of 128n."""

    @property
    def copies(self) -> int:
        return max(1, self.devices // self.kv_heads)

    @property
    def groups_per_device(self) -> int:
        least = -(-self.kv_heads * self.copies // self.devices)
        if not self.for_tpu:
            return least
        return 1 << (least - 1).bit_length() if least < 8 else least + -least % 8

    @property
    def group_size(self) -> int:
        return -(-self.heads // self.kv_heads // self.copies)

    @property
    def cached_head_dim(self) -> int:
        return self.head_dim + -self.head_dim % _TPU_LANES * self.for_tpu

    def kv_sources(self) -> list[int]:
        """For each group, the index of its KV head in the model, or -1 for padding."""
        groups = range(self.groups_per_device * self.devices)
        return [n // self.copies if n < self.kv_heads * self.copies else -1 for n in groups]

    def query_sources(self) -> list[int]:
        """For each query head on the devices, its index in the model, or -1 for padding."""
        whole, sources = self.heads // self.kv_heads, []
        for group, kv_head in enumerate(self.kv_sources()):
            for member in range(self.group_size):
                member += group % self.copies * self.group_size
                sources.append(kv_head * whole + member if kv_head >= 0 and member < whole else -1)
        return sources

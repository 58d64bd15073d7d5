"""Tensor parallelism over one node's devices: a process for each, joined by torch.distributed.

The first rank serves. It starts the others and writes each step to their standard input, so they
wait without a time limit while it is idle, and end when it does.
"""

import dataclasses
import datetime
import json
import logging
import os
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed
from transformers.distributed.configuration_utils import DistributedConfig

from arriero.backends.paged.packing import Words
from arriero.backends.torch.device import Device
from arriero.backends.torch.pretrained import Pretrained
from arriero.errors import OptionError
from arriero.model import memory
from arriero.model.facts import ModelFacts

log = logging.getLogger(__name__)

STEP_HEADER = struct.Struct("<II")  # The bucket, and the rows that are sampled. Its buffer follows.
_COLLECTIVE_TIMEOUT = datetime.timedelta(hours=1)  # Loading is inside it. Steps have a watchdog.


@dataclass(frozen=True)
class Job:
    """What a follower must know to load its share. The model's files are on the disk already."""

    rope: tuple[str | None, float | None]
    trust_remote_code: bool
    kind: memory.DeviceKind
    weight_type: str
    threads: int
    ranks: int
    programs: str | None
    model: str = ""
    store: str = ""
    rank: int = 0


def count_for(facts: ModelFacts, config: Any, asked: int | None, devices: int) -> int:
    if asked and (why := _obstacle(facts, config, asked)):
        raise OptionError(f"The model cannot run on {asked} devices, as {why}; lower --num-shard.")
    count = asked or next(n for n in range(devices, 0, -1) if not _obstacle(facts, config, n))
    if not asked and count < devices:
        why = _obstacle(facts, config, devices)
        log.warning("The model uses only %d of %d devices, as %s", count, devices, why)
    return count


def _obstacle(facts: ModelFacts, config: Any, ranks: int) -> str | None:
    experts = getattr(config, "num_experts", None) or ranks
    if ranks > 1 and not config.base_model_tp_plan:
        return f"transformers has no plan to split the architecture {facts.architecture!r}"
    if not memory.can_shard(facts, ranks):
        return f"its {facts.heads} query and {facts.kv_heads} KV heads cannot be split evenly"
    return f"its {experts} experts cannot be split evenly" if experts % ranks else None


def join(job: Job, device: Device, config: Any) -> DistributedConfig:
    """Waits for all ranks. Returns how transformers is to split the model."""
    os.environ["LOCAL_RANK"] = str(job.rank)
    for library in ("GLOO", "NCCL"):  # Their ports take no key, so they stay off the network.
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    distributed.init_process_group(
        "nccl" if device.kind == "gpu" else "gloo",
        store=distributed.FileStore(job.store, job.ranks),  # type: ignore[attr-defined]
        rank=job.rank,
        world_size=job.ranks,
        timeout=_COLLECTIVE_TIMEOUT,
    )
    copied: dict[str, str] = {}
    if (getattr(config, "num_key_value_heads", None) or job.ranks) < job.ranks:
        keys = (key for key in config.base_model_tp_plan if key.endswith((".k_proj", ".v_proj")))
        copied = {f"model.{key}": "unit_colwise" for key in keys}
    experts = job.ranks if getattr(config, "base_model_ep_plan", None) else 1
    return DistributedConfig(tp_size=job.ranks, tp_plan=copied or "auto", ep_size=experts)


def least(value: int, device: Device) -> int:
    """Over all ranks."""
    shared = torch.tensor(value, device=device.target)
    distributed.all_reduce(shared, distributed.ReduceOp.MIN)
    return int(shared)


def share_drawn(drawn: Tensor) -> None:
    """On the devices, as the next step may start before the host has seen the tokens."""
    distributed.broadcast(drawn, src=0)


class Followers:
    def __init__(self, job: Job, model: Pretrained, on_lost: Callable[[str], None]) -> None:
        """`on_lost` gets the reason when one ends unasked, on another thread."""
        self._folder = tempfile.TemporaryDirectory(prefix="arriero-")
        folder = Path(self._folder.name)
        path = model.link_into(folder / "model")
        self.job = dataclasses.replace(job, model=str(path), store=str(folder / "store"))
        self._closing = False
        self._processes = []
        for rank in range(1, job.ranks):
            command = [sys.executable, "-P", "-m", "arriero.backends.torch.follower"]
            # In its own session, so that Ctrl-C lets the first rank finish its requests.
            process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
            self._processes.append(process)
            _write(process, _line(dataclasses.replace(self.job, rank=rank)))
            threading.Thread(target=self._watch, args=(rank, process, on_lost), daemon=True).start()

    def _watch(
        self, rank: int, process: subprocess.Popen[bytes], on_lost: Callable[[str], None]
    ) -> None:
        code = process.wait()
        if not self._closing:
            on_lost(f"The process of device {rank} ended with code {code}; see the log above.")

    def send_sizes(self, sizes: Any) -> None:
        for process in self._processes:
            _write(process, _line(sizes))

    def send_step(self, bucket: int, rows: int, step: Words) -> None:
        message = STEP_HEADER.pack(bucket, rows) + step.tobytes()
        for process in self._processes:
            _write(process, message)

    def close(self) -> None:
        self._closing = True
        for process in self._processes:
            process.kill()
            process.communicate()
        if distributed.is_initialized():
            distributed.destroy_process_group()
        self._folder.cleanup()


def _line(fields: Any) -> bytes:
    return json.dumps(dataclasses.asdict(fields)).encode() + b"\n"


def _write(process: subprocess.Popen[bytes], message: bytes) -> None:
    assert process.stdin
    process.stdin.write(message)
    process.stdin.flush()

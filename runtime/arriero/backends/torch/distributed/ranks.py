"""Tensor parallelism: a process for each device, joined by torch.distributed.

Each host's first rank starts that host's others, and writes each step to their standard input, so
they wait without a time limit while it is idle, and end when it does. Rank 0 serves.
"""

import contextlib
import dataclasses
import datetime
import fcntl
import json
import logging
import os
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from transformers.distributed.configuration_utils import DistributedConfig

from arriero.backends.contract import Capacity
from arriero.backends.group.group import Group
from arriero.backends.paged.packing import Int32Buffer
from arriero.backends.paged.sparse import deflate, inflate
from arriero.backends.torch.devices.base import Device
from arriero.backends.torch.distributed.pipe import write_message
from arriero.errors import ArrieroError
from arriero.planning.hardware import DeviceKind

log = logging.getLogger(__name__)

_STEP_HEADER = struct.Struct("<II")  # The bucket and the sampled rows. The deflated buffer follows.
_EXIT_SECONDS = 5
_SIOCGIFADDR = 0x8915
_COLLECTIVE_TIMEOUT = datetime.timedelta(hours=1)  # Loading is inside it. Steps have a watchdog.


@dataclass(frozen=True)
class Job:
    """What a worker must know to load its share. The model's files are on the disk already."""

    rope: tuple[str | None, float | None]
    trust_remote_code: bool
    kind: DeviceKind
    weight_type: str
    threads: int
    ranks: int
    programs: str | None
    lora_ranks: int = 0
    keep_quantized: bool = False
    model: str = ""
    store: str = ""
    failures: str = ""
    """A folder in which a worker that fails leaves its reason, in a file named after its rank."""
    rank: int = 0
    hosts: int = 1
    leader: tuple[str, int] | None = None
    """The address of the ranks' TCP store, with several hosts. One host uses the file `store`."""
    interface: str | None = "lo"

    @property
    def local_rank(self) -> int:
        return self.rank % (self.ranks // self.hosts)

    def on(self, group: Group) -> "Job":
        return dataclasses.replace(
            self,
            rank=self.ranks // group.hosts * group.index,
            hosts=group.hosts,
            leader=group.framework_address(),
            interface=_interface_of(group.own_address),
        )


def _interface_of(address: str) -> str | None:
    """The interface with this address. Gloo's default, by host name, is often loopback."""
    with contextlib.suppress(OSError):
        for fields in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
            if socket.inet_ntop(socket.AF_INET6, bytes.fromhex(fields[0])) == address:
                return fields[-1]
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    log.warning("No interface has %s first; set GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME", address)
    return None


def _store(job: Job) -> Any:
    if not job.leader:
        return distributed.FileStore(job.store, job.ranks)  # type: ignore[attr-defined]
    host, port = job.leader
    listener = None
    if not job.rank:  # Its own would be on every address.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family).detach()
    return distributed.TCPStore(  # type: ignore[attr-defined]
        host, port, job.ranks, not job.rank, _COLLECTIVE_TIMEOUT, master_listen_fd=listener
    )


def join(job: Job, device: Device, config: Any) -> DistributedConfig:
    """Waits for all ranks. Returns how transformers is to split the model."""
    # Not at the top: benchmarks/gpu uses one rank, and also runs on an older transformers.
    from arriero.backends.torch.distributed.tp_plan import distributed_config

    os.environ["LOCAL_RANK"] = str(job.local_rank)
    for library in ("GLOO", "NCCL"):  # Their ports have no authentication, so bind one interface.
        if job.interface:
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", job.interface)
    distributed.init_process_group(
        "nccl" if device.kind == "gpu" else "gloo",
        store=_store(job),
        rank=job.rank,
        world_size=job.ranks,
        timeout=_COLLECTIVE_TIMEOUT,
    )
    return distributed_config(config, job.ranks)


def least(value: int, device: Device) -> int:
    """The minimum of `value` over all ranks."""
    shared = torch.tensor(value, device=device.target)
    distributed.all_reduce(shared, distributed.ReduceOp.MIN)
    return int(shared)


def share_drawn(drawn: Tensor) -> None:
    """Broadcasts sampled tokens between devices, as the next step may start before the host
    has read them."""
    distributed.broadcast(drawn, src=0)


class Workers:
    """This host's other ranks, each a child process that is sent every step."""

    def __init__(
        self,
        job: Job,
        link_model: Callable[[Path], Path],
        on_lost: Callable[[str], None],
        group: Group | None,
    ) -> None:
        """`link_model` is `Pretrained.link_into`.

        `on_lost` is called with the reason, on another thread, if a worker exits early.
        """
        self._group = group
        self._folder = tempfile.TemporaryDirectory(prefix="arriero-")
        folder = Path(self._folder.name)
        path = link_model(folder / "model")
        self._failures = folder / "failures"
        self._failures.mkdir()
        self.job = dataclasses.replace(
            job, model=str(path), store=str(folder / "store"), failures=str(self._failures)
        )
        self._closing = False
        self._processes = []
        for rank in range(job.rank + 1, job.rank + job.ranks // job.hosts):
            command = [sys.executable, "-P", "-m", "arriero.backends.torch.distributed.worker"]
            # In its own session, so that Ctrl-C lets the first rank finish its requests.
            process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
            self._processes.append(process)
            write_message(process.stdin, _as_json(dataclasses.replace(self.job, rank=rank)))
            threading.Thread(target=self._watch, args=(rank, process, on_lost), daemon=True).start()

    def _watch(
        self, rank: int, process: subprocess.Popen[bytes], on_lost: Callable[[str], None]
    ) -> None:
        code = process.wait()
        if not self._closing:
            ended = f"The process of device {rank} ended with code {code}; see the log above."
            on_lost(self._failure() or ended)

    def _failure(self) -> str | None:
        for file in sorted(self._failures.glob("*")):
            if reason := file.read_text():
                return f"Device {file.name} failed: {reason}"
        return None

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Ends the workers if the block fails. A worker's reason replaces the error it led to."""
        try:
            yield
        except BaseException as error:
            failure = None if isinstance(error, ArrieroError) else self._failure()
            self.close()
            if failure:
                raise ArrieroError(failure) from error
            raise

    def send_sizes(self, capacity: Capacity, is_trial: bool = False) -> None:
        """Each rank measures its room for a trial's sizes, and serves with the others."""
        self._send(json.dumps([dataclasses.asdict(capacity), is_trial]).encode())

    def send_step(self, bucket: int, rows: int, step: Int32Buffer) -> None:
        self._send(_STEP_HEADER.pack(bucket, rows) + deflate(step))

    def send_block(self, message: bytes) -> None:
        """Sends a part of an adapter, from `pack_block`, in its turn among the steps."""
        self._send(message)

    def relayed(self, messages: Iterator[bytes]) -> Iterator[bytes]:
        """On a follower host, passes the leader's messages on to the workers, and yields them."""
        for message in messages:
            self._send(message)
            yield message

    def _send(self, message: bytes) -> None:
        if self._group and self._group.leads:
            self._group.send(message)
        for process in self._processes:
            write_message(process.stdin, message)

    def close(self) -> None:
        """Never waits for a GPU, which may be inside a collective that no other rank will join."""
        self._closing = True
        for process in self._processes:
            process.kill()
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=_EXIT_SECONDS)
        # NCCL's clean-up waits for every graph that holds a collective, and gloo's for other hosts.
        if distributed.is_initialized() and self.job.kind != "gpu" and not self._group:
            distributed.destroy_process_group()
        self._folder.cleanup()


def read_sizes(message: bytes) -> tuple[Capacity, bool]:
    """The arguments of `Workers.send_sizes`."""
    fields, is_trial = json.loads(message)
    return Capacity(**fields), is_trial


def read_step(message: bytes) -> tuple[int, int, Int32Buffer]:
    """The arguments of `Workers.send_step`."""
    bucket, rows = _STEP_HEADER.unpack_from(message)
    return bucket, rows, inflate(memoryview(message)[_STEP_HEADER.size :]).view(np.int32)


def _as_json(fields: Any) -> bytes:
    return json.dumps(dataclasses.asdict(fields)).encode()

"""The CPU time and memory that this process may use, given its cgroup limits."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_SYSTEM = Path("/")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Our cgroup and those above it, in v1 or v2. A limit on any of them applies."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            # A container often has its own cgroup mounted at the top, under the host's path.
            relative = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (relative, *relative.parents))


def cpu_quota(root: Path = _SYSTEM) -> float | None:
    """The lowest cgroup CPU limit, in CPUs, or None if there is none."""
    quotas = []
    for folder in _cgroups("cpu", root):
        v1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        quota, _, period = (_read(folder / "cpu.max") or v1).partition(" ")
        if quota.isdecimal() and period.isdecimal():
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def compute_threads(root: Path = _SYSTEM) -> int:
    """The number of threads to use: one for each allowed physical core, within the CPU quota.

    ggml's threads spin at a barrier after every operation, so one throttled thread stalls them all.
    """
    if hasattr(os, "sched_getaffinity"):
        cpus = os.sched_getaffinity(0)
    else:
        cpus = set(range(os.cpu_count() or 1))
    topology = root / "sys/devices/system/cpu"
    cores = len({_read(topology / f"cpu{n}/topology/thread_siblings_list") or n for n in cpus})
    return max(1, int(min(cores, cpu_quota(root) or cores)))


def available_memory(root: Path = _SYSTEM) -> int:
    """Bytes we may use: the lowest cgroup limit, or the host's free memory plus ours if less."""
    limits = []
    for folder in _cgroups("memory", root):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdecimal():
            limits.append(int(limit))
    free = _kibibytes(root / "proc/meminfo", "MemAvailable")
    if free:
        limits.append(1024 * (free + _kibibytes(root / "proc/self/status", "RssAnon")))
    else:
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(limits)


def _kibibytes(path: Path, key: str) -> int:
    for line in _read(path).splitlines():
        if line.startswith(f"{key}:"):
            with contextlib.suppress(ValueError):
                return int(line.split()[1])
    return 0

"""Threads, memory and accelerators, from fixtures of /proc and /sys."""

import os

import pytest

from arriero.backends import hardware, host
from arriero.backends.hardware import Accelerator
from arriero.backends.llamacpp import loader
from arriero.backends.llamacpp.settings import LlamaCppSettings
from arriero.planning.hardware import Hardware
from arriero.planning.options import PlanOptions
from arriero.planning.plan import make_plan
from tests.support.llamas import FACTS_Q4

GIB = 1 << 30
V1 = "4:memory:/kubepods/pod\n2:cpu,cpuacct:/kubepods/pod\n"


def system(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}")
    return root


@pytest.fixture
def eight_cpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))


@pytest.mark.usefixtures("eight_cpus")
@pytest.mark.parametrize(
    ("quota", "threads"), [("100000", 1), ("50000", 1), ("250000", 2), ("max", 8), ("6400000", 8)]
)
def test_threads_follow_a_cgroup_v2_quota(tmp_path, quota, threads):
    files = {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": f"{quota} 100000\n"}
    assert host.compute_threads(system(tmp_path, files)) == threads


@pytest.mark.usefixtures("eight_cpus")
@pytest.mark.parametrize("folder", ["", "kubepods", "kubepods/pod"])
def test_a_cgroup_v1_quota_counts_at_any_level(tmp_path, folder):
    files = {
        "proc/self/cgroup": V1,
        "sys/fs/cgroup/cpu/kubepods/pod/cpu.cfs_quota_us": -1,
        f"sys/fs/cgroup/cpu/{folder}/cpu.cfs_quota_us": 300000,
        f"sys/fs/cgroup/cpu/{folder}/cpu.cfs_period_us": 100000,
    }
    assert host.compute_threads(system(tmp_path, files)) == 3


@pytest.mark.usefixtures("eight_cpus")
def test_hyperthreads_count_once(tmp_path):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    files = {siblings.format(n): f"{n % 4},{n % 4 + 4}" for n in range(8)}
    assert host.compute_threads(system(tmp_path, files)) == 4


@pytest.mark.parametrize(
    ("cgroup", "file", "limit", "expected"),
    [
        ("0::/a\n", "a/memory.max", GIB, GIB),
        ("0::/a\n", "a/memory.max", "max", 5 * GIB),
        (V1, "memory/memory.limit_in_bytes", 2 * GIB, 2 * GIB),
        (V1, "memory/memory.limit_in_bytes", 2**63 - 4096, 5 * GIB),
    ],
)
def test_memory_is_the_least_of_the_limit_and_the_host(tmp_path, cgroup, file, limit, expected):
    files = {
        "proc/self/cgroup": cgroup,
        f"sys/fs/cgroup/{file}": limit,
        "proc/meminfo": f"MemTotal: 99999999 kB\nMemAvailable: {4 << 20} kB\n",
        "proc/self/status": f"RssAnon:\t{1 << 20} kB\n",
    }
    assert host.available_memory(system(tmp_path, files)) == expected


def test_only_tpus_whose_device_file_is_ours_count(tmp_path):
    for number, product in enumerate(["0x0063", "0x0063", "0x0063", "0x0042"]):
        device = f"sys/bus/pci/devices/0000:00:0{number}.0"
        system(tmp_path, {f"{device}/vendor": "0x1ae0\n", f"{device}/device": f"{product}\n"})
        (tmp_path / device / "iommu_group").symlink_to(f"../../iommu_groups/{number}")
    system(tmp_path, {"dev/vfio/vfio": ""})
    assert hardware.find_tpus(tmp_path) is None
    system(tmp_path, {"dev/vfio/0": "", "dev/vfio/1": "", "dev/vfio/3": ""})
    assert hardware.find_tpus(tmp_path) == Accelerator("tpu", "TPU v5e", 2)


@pytest.mark.parametrize(("free", "layers"), [(24 * GIB, None), (4 * GIB, 22), (GIB, 5)])
def test_a_gguf_gets_as_many_layers_on_the_gpu_as_fit(free, layers, monkeypatch):
    monkeypatch.setattr(loader.library, "free_gpu_memory", lambda: [free])
    monkeypatch.setattr(host, "available_memory", lambda: 16 * GIB)
    plan = make_plan(FACTS_Q4, Hardware("gpu"), PlanOptions())
    settings = LlamaCppSettings(1, 1, use_gpu=True)
    assert loader.offloading_what_fits(plan, settings).n_gpu_layers == layers
    told = LlamaCppSettings(1, 1, use_gpu=True, n_gpu_layers=32)
    assert loader.offloading_what_fits(plan, told) == told

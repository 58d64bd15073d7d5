"""Sets up the private namespaces to look like a node, without changing the host."""

import contextlib
import os
import signal
import socket
import subprocess
from pathlib import Path

from devcluster.common import NODE_ADDRESS, NODE_NAME, run

CGROUPS = Path("/sys/fs/cgroup")
NAMESPACES = ["--net", "--mount", "--pid", "--cgroup", "--uts", "--ipc"]
# The kubelet insists on these, and they belong to the whole kernel.
KUBELET_SYSCTLS = {"vm/overcommit_memory": 1, "kernel/panic": 10, "kernel/panic_on_oops": 1}


def run_isolated(command: list[str]) -> int:
    """Runs `command` as process 1 of new namespaces. When it exits, the kernel kills the rest."""
    unshare = ["unshare", *NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
    process = subprocess.Popen([*unshare, *command])
    # The terminal sends Ctrl-C to the command too, which decides what it means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda *_: _kill_child_of(process.pid))
    try:
        return process.wait()
    finally:
        _remove_empty_cgroups()


def _kill_child_of(pid: int) -> None:
    """Killing `unshare` itself would end our wait while containers were still dying."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            os.kill(int(child), signal.SIGKILL)


def _remove_empty_cgroups() -> None:
    """Containers' cgroups are the one thing that outlives the namespaces."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        hierarchy = controllers.removeprefix("name=") or "unified"
        top = CGROUPS / hierarchy / path.lstrip("/") / "k8s.io"
        for folder in [*top.glob("*/"), top]:
            with contextlib.suppress(OSError):
                folder.rmdir()


def set_up_node(state: Path) -> None:
    """Turns fresh namespaces into a node. Must only be called inside them."""
    socket.sethostname(NODE_NAME)
    _set_up_network()
    _hide_host_folders(state)
    _mount_cgroups()
    _shield_sysctls(state)


def _set_up_network() -> None:
    # Both ends of the link stay in here, so the default route leads nowhere.
    script = f"""
        link set lo up
        link add node0 type veth peer name node1
        address add {NODE_ADDRESS}/24 dev node0
        link set node0 up
        link set node1 up
        route add default dev node0
    """
    run("ip", "-batch", "-", stdin=script)
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")


def _hide_host_folders(state: Path) -> None:
    for folder in ("/run", "/var/log"):
        run("mount", "-t", "tmpfs", "scratch", folder)
    # Some paths under /var/lib cannot be configured. Writes go to `state`; reads see the host's.
    upper, work = state / "var-lib", state / "var-lib.work"
    upper.mkdir()
    work.mkdir()
    layers = f"lowerdir=/var/lib,upperdir={upper},workdir={work}"
    run("mount", "-t", "overlay", "-o", layers, "overlay", "/var/lib")
    run("mount", "--make-rshared", "/")


def _mount_cgroups() -> None:
    """Mounted afresh, a hierarchy is rooted at our own cgroup, so pods stay within our limits."""
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    aliases = {link: link.readlink() for link in CGROUPS.iterdir() if link.is_symlink()}
    run("mount", "-t", "tmpfs", "scratch", CGROUPS)
    for _, target, kind, options, *_ in mounts:
        if kind in ("cgroup", "cgroup2") and Path(target).parent == CGROUPS:
            Path(target).mkdir(exist_ok=True)
            kept = [option for option in options.split(",") if "release_agent" not in option]
            run("mount", "-t", kind, "-o", ",".join(kept), kind, target)
    for link, destination in aliases.items():
        link.symlink_to(destination)


def _shield_sysctls(state: Path) -> None:
    """Shows the kubelet plain files that hold the values it wants, and makes the rest read-only."""
    for folder in ("/proc/sys/kernel", "/proc/sys/vm"):
        run("mount", "--bind", "-o", "ro", folder, folder)
    for name, value in KUBELET_SYSCTLS.items():
        stand_in = state / name.replace("/", ".")
        stand_in.write_text(f"{value}\n")
        run("mount", "--bind", stand_in, f"/proc/sys/{name}")

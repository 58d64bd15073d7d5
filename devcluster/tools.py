"""Checks the host, and installs the programs that the cluster is made of."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from devcluster.common import CACHE, SetupError, run, say

APT_PACKAGES = [
    "buildah",
    "conntrack",
    "containerd",
    "containernetworking-plugins",
    "debootstrap",
    "iproute2",
    "iptables",
    "nftables",
    "openssl",
    "qemu-user-static",
    "runc",
]
CONDA_PACKAGES = [
    "etcd",
    "grpcurl",
    "kubernetes-client=1.34.3",
    "kubernetes-helm=4.2.0",
    "kubernetes-node=1.34.3",
    "kubernetes-server=1.34.3",
]
# The containerd.io package, which Docker uses, conflicts with these and holds the same programs.
PROGRAM_PACKAGES = {"containerd", "runc"}


def check_host() -> None:
    if os.geteuid() != 0 or not Path("/sys/fs/cgroup/memory").is_dir():
        raise SetupError(
            "The private cluster needs root on Linux with cgroup v1. "
            "For the demo, use `make demo CLUSTER=kind` or `make demo CLUSTER=current`."
        )
    if not shutil.which("apt-get"):
        raise SetupError("The private cluster needs Debian or Ubuntu, for its packages.")


def install_apt_packages(packages: list[str] = APT_PACKAGES) -> None:
    if missing := [package for package in packages if not _installed(package)]:
        say(f"Installing with apt: {', '.join(missing)}")
        run("apt-get", "update")
        quiet = {"DEBIAN_FRONTEND": "noninteractive"}
        run("apt-get", "install", "--yes", "--no-install-recommends", *missing, env=quiet)


def _installed(package: str) -> bool:
    if package in PROGRAM_PACKAGES and shutil.which(package):
        return True
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status}", package]
    return subprocess.run(query, capture_output=True, text=True).stdout == "installed"


def install_kubernetes() -> Path:
    """Returns the folder that holds etcd, Helm and Kubernetes' own programs."""
    digest = hashlib.sha256(repr(CONDA_PACKAGES).encode()).hexdigest()[:12]
    prefix = CACHE / f"kubernetes-{digest}"
    complete = prefix / ".complete"
    if not complete.exists():
        if not shutil.which("micromamba"):
            raise SetupError(
                "Kubernetes, etcd and Helm are installed with micromamba, which is not on PATH. "
                "Get it from https://mamba.readthedocs.io and try again."
            )
        say(f"Installing Kubernetes, etcd and Helm into {prefix}")
        shutil.rmtree(prefix, ignore_errors=True)
        create = ["micromamba", "create", "--yes", "--override-channels", "-c", "conda-forge"]
        run(*create, "--prefix", prefix, *CONDA_PACKAGES)
        complete.touch()
    return prefix / "bin"


if __name__ == "__main__":
    try:
        install_apt_packages(sys.argv[1:])
    except SetupError as error:
        sys.exit(str(error))

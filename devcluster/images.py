"""Builds the project's images with buildah, on a base made from the host's own distribution."""

import json
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

from devcluster.common import CACHE, REGISTRY, ROOT, TAG, SetupError, run, say

STORE = CACHE / "images"
CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
BUILDAH_ENV = {"CONTAINERS_STORAGE_CONF": str(STORE / "storage.conf")}


def base_image() -> str:
    """The same release as the host, so that the wheel compiled on the host loads in it."""
    return f"{REGISTRY}/arriero-base:{platform.freedesktop_os_release()['VERSION_CODENAME']}"


def build(archives: Path, with_jax: bool) -> None:
    """Writes one archive for each image into `archives`."""
    _configure_store()
    base = base_image()
    if base not in _buildah("images", "--format", "{{.Name}}:{{.Tag}}").split():
        _build_base(base)

    script = [sys.executable, f"{ROOT}/scripts/build_llama_wheel.py", f"{CACHE}/wheels"]
    # Not through `run`, which would hide its progress.
    compiled = subprocess.run([*script, "--portable", "--quick"], stdout=subprocess.PIPE, text=True)
    if compiled.returncode:
        raise SetupError("The images need llama-cpp-python's wheel, and there is none.")
    say("Building the operator and runtime images (the first time takes a few minutes)")
    settings = {
        "BUILDER": "buildah",
        "REGISTRY": REGISTRY,
        "TAG": TAG,
        "BASE": base,
        "WHEEL": compiled.stdout.strip(),
        "VARIANTS": "cpu tpu" if with_jax else "cpu",
        "PUSH": "",
        "PLATFORM": "",
        # The host's certificates, in case it reaches package indexes through a proxy.
        "BUILD_FLAGS": f"--isolation chroot --pull-never --volume {CA_BUNDLE}:{CA_BUNDLE}:ro",
    }
    run(ROOT / "scripts/build_images.sh", env=BUILDAH_ENV | settings)

    names = [base, *(f"{REGISTRY}/arriero-{name}:{TAG}" for name in ("operator", "runtime"))]
    names += [f"{names[-1]}-tpu"] * with_jax
    for number, name in enumerate(names):
        _buildah("push", name, f"docker-archive:{archives}/{number}.tar:{name}")


def _configure_store() -> None:
    """Keeps layers in the development cache, apart from the host's own images."""
    STORE.mkdir(parents=True, exist_ok=True)
    settings = {"driver": "overlay", "graphroot": f"{STORE}/graph", "runroot": f"{STORE}/run"}
    lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
    (STORE / "storage.conf").write_text("\n".join(["[storage]", *lines, ""]))


def _build_base(name: str) -> None:
    say("Making a base image with debootstrap (once, about three minutes)")
    release = platform.freedesktop_os_release()
    flags = ["--variant=minbase", "--include=python3,python3-venv,ca-certificates"]
    if release["ID"] == "ubuntu":
        flags.append("--components=main,universe")
    with tempfile.TemporaryDirectory(dir=STORE) as scratch:
        root = Path(scratch, "root")
        # In a mount namespace, so that an interrupted run leaves no /proc mounted in the folder.
        run("unshare", "--mount", "debootstrap", *flags, release["VERSION_CODENAME"], root)
        for download in [*root.glob("var/cache/apt/**/*.deb"), *root.glob("var/lib/apt/lists/*_*")]:
            download.unlink()
        container = _buildah("from", "scratch")
        _buildah("add", container, root, "/")
        # With this command, the base also serves as the pods' pause image.
        _buildah("config", "--cmd", '["/bin/sleep", "infinity"]', container)
        _buildah("commit", "--rm", container, name)


def _buildah(*arguments: str | Path) -> str:
    return run("buildah", *arguments, env=BUILDAH_ENV)

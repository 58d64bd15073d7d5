"""Builds llama-server natively, from the same llama.cpp source that our backend runs."""

import hashlib
import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

import httpx2

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("ARRIERO_DEV_CACHE") or Path.home() / ".cache/arriero-dev")

_CMAKE_OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DBUILD_SHARED_LIBS=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
]


def llama_server() -> Path:
    lock = tomllib.loads((ROOT / "uv.lock").read_text())
    package = next(p for p in lock["package"] if p["name"] == "llama-cpp-python")
    program = CACHE / f"llama-server-{package['version']}"
    if not program.exists():
        print("Compiling llama-server. This takes about 15 CPU-minutes, once.", file=sys.stderr)
        archive = httpx2.get(package["sdist"]["url"], timeout=300).raise_for_status().content
        if f"sha256:{hashlib.sha256(archive).hexdigest()}" != package["sdist"]["hash"]:
            sys.exit("The source of llama-cpp-python does not match uv.lock.")
        with tempfile.TemporaryDirectory() as scratch:
            with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
                tar.extractall(scratch, filter="data")
            [source] = Path(scratch).glob("*/vendor/llama.cpp")
            build = Path(scratch, "build")
            cmake = [shutil.which("cmake") or sys.exit("The benchmark needs cmake; install it.")]
            jobs = f"--parallel={os.cpu_count()}"
            for step in (
                ["-S", str(source), "-B", str(build), *_CMAKE_OPTIONS],
                ["--build", str(build), "--target", "llama-server", jobs],
            ):
                subprocess.run([*cmake, *step], check=True, stdout=sys.stderr)
            CACHE.mkdir(parents=True, exist_ok=True)
            Path(shutil.move(build / "bin/llama-server", f"{program}.partial")).rename(program)
    return program

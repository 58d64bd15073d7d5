"""Compile llama-cpp-python into a wheel, once, and print the wheel's path.

Runs before any dependency is installed, so it uses the standard library alone.
"""

import argparse
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# One CPU library per instruction set; the runtime loads the best that its host can run.
PORTABLE = [
    "-DGGML_NATIVE=OFF",
    "-DGGML_BACKEND_DL=ON",
    "-DGGML_CPU_ALL_VARIANTS=ON",
    "-DCMAKE_INSTALL_BINDIR=llama_cpp/lib",
]

# The package forces llama.cpp's `common` library on. We never load it, and it is two thirds of
# the build. Only a variable set from inside the project overrides that.
WITHOUT_COMMON = "set(LLAMA_BUILD_COMMON OFF)\n"
# Each x86 library takes two CPU-minutes, and ggml has no option for choosing among its fourteen.
ONLY_AVX2 = r"""
if(PROJECT_NAME STREQUAL "ggml")
  file(READ "${PROJECT_SOURCE_DIR}/src/CMakeLists.txt" text)
  string(REGEX REPLACE "ggml_add_cpu_backend_variant\\(haswell " "KEPT(" text "${text}")
  string(REGEX REPLACE "ggml_add_cpu_backend_variant\\([a-z0-9]+ +SSE42[^)]*\\)" "" text "${text}")
  string(REPLACE "KEPT(" "ggml_add_cpu_backend_variant(haswell " text "${text}")
  file(WRITE "${PROJECT_SOURCE_DIR}/src/CMakeLists.txt" "${text}")
endif()
"""


def locked_version(path: Path) -> str:
    lock = tomllib.loads(path.read_text())
    return next(str(p["version"]) for p in lock["package"] if p["name"] == "llama-cpp-python")


def cpu_features() -> str:
    """This CPU's features. A native build needs them, so they are part of its cache key."""
    cpuinfo = Path("/proc/cpuinfo")
    found = cpuinfo.exists() and re.search(r"^(flags|Features).*", cpuinfo.read_text(), re.M)
    return found[0] if found else platform.processor()


def compile_wheel(version: str, flags: list[str], script: str, folder: Path) -> None:
    if not os.environ.get("CXX") and not any(map(shutil.which, ["c++", "g++", "clang++"])):
        sys.exit("llama.cpp needs a C++17 compiler, and none is on PATH. Install g++, or set CXX.")
    print(f"Compiling llama.cpp (llama-cpp-python {version}). This happens once.", file=sys.stderr)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        override = Path(scratch, "override.cmake")
        override.write_text(script)
        cmake_args = ["-DLLAVA_BUILD=OFF", f"-DCMAKE_PROJECT_INCLUDE={override}", *flags]
        # The Python that runs this may have no pip: uv leaves it out of an environment.
        venv.create(f"{scratch}/venv", symlinks=True, with_pip=True)
        command = [f"{scratch}/venv/bin/pip", "wheel", "-v", "--no-deps", "--no-cache-dir"]
        command += ["--no-binary", "llama-cpp-python", "-w", f"{scratch}/wheel"]
        run_with_progress(
            [*command, f"llama-cpp-python=={version}"],
            {
                "CMAKE_BUILD_PARALLEL_LEVEL": str(os.cpu_count() or 1),
                **os.environ,
                "SKBUILD_CMAKE_ARGS": ";".join(cmake_args),
            },
        )
        shutil.rmtree(folder, ignore_errors=True)
        Path(scratch, "wheel").rename(folder)


def run_with_progress(command: list[str], env: dict[str, str]) -> None:
    started, shown = time.monotonic(), -1
    output = []
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout or ():
            output.append(line)
            # Ninja prints [done/total]; make prints [ 42%].
            if step := re.match(r"\s*\[\s*(\d+)(?:/(\d+)|%)\] ", line):
                percent = 100 * int(step[1]) // int(step[2] or 100)
                if percent // 5 > shown:
                    shown = percent // 5
                    print(f"  {percent:3}%  {time.monotonic() - started:4.0f} s", file=sys.stderr)
    if process.returncode:
        sys.stderr.writelines(output[-40:])
        sys.exit("llama-cpp-python could not be built, for the reason in the lines above.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path, help="folder that keeps built wheels")
    parser.add_argument("--portable", action="store_true", help="for any CPU, not just this one")
    parser.add_argument(
        "--quick", action="store_true", help="with --portable: on x86, no kernels but AVX2's"
    )
    parser.add_argument("--lock", type=Path, default=ROOT / "uv.lock", help="names the version")
    args = parser.parse_args()

    version = locked_version(args.lock)
    flags = PORTABLE if args.portable else ["-DGGML_NATIVE=ON"]
    script = WITHOUT_COMMON + ONLY_AVX2 * args.quick
    key = [*flags, os.environ.get("CMAKE_ARGS", ""), platform.machine()]
    if args.quick:
        key.append(ONLY_AVX2)
    if not args.portable:
        key.append(cpu_features())
    digest = hashlib.sha256(repr(key).encode()).hexdigest()[:12]
    folder = args.cache.resolve() / f"llama-cpp-python-{version}-{digest}"
    if not any(folder.glob("*.whl")):
        compile_wheel(version, flags, script, folder)
    print(next(folder.glob("*.whl")))


if __name__ == "__main__":
    main()

"""Compiles the native backend's C library when the package is built or installed."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

FOLDER = Path("runtime/arriero/backends/native")
LIBRARY = "libarriero.so"
COMPILER = shlex.split(os.environ.get("CC") or "cc")

# The kernels say where they fuse a multiply and an add, so that all compilers round alike.
FLAGS = "-std=c11 -O2 -ftree-vectorize -ffp-contract=off -fno-math-errno -Wall -Wextra"
_AVX2 = "-mavx2 -mfma -mf16c"
_AVX512 = f"-DSIMD_AVX512 {_AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl"
# kernels.c is compiled once for each of these. dispatch.c chooses among them at run time.
INSTRUCTION_SETS = {
    "x86_64": {
        "avx512_vnni": f"{_AVX512} -DSIMD_VNNI -mavx512vnni",
        "avx512": _AVX512,
        "avx2": f"-DSIMD_AVX2 {_AVX2}",
    },
    "aarch64": {"neon": "-DSIMD_NEON -march=armv8.2-a+dotprod"},
}


def compile_library(source: Path, output: Path) -> None:
    compiler = [*COMPILER, *FLAGS.split(), "-fPIC", "-pthread", "-fvisibility=hidden"]
    compiler += shlex.split(os.environ.get("CFLAGS", ""))
    units = [
        [f"-DISA={name}", *flags.split(), str(source / "kernels.c")]
        for name, flags in INSTRUCTION_SETS[platform.machine()].items()
    ]
    units += [[str(path)] for path in sorted(source.glob("*.c")) if path.name != "kernels.c"]
    # The result is renamed into place, as a running server may have the old one mapped.
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch, ThreadPoolExecutor() as pool:
        objects = [f"{scratch}/{number}.o" for number in range(len(units))]
        commands = ([*compiler, *u, "-c", "-o", o] for u, o in zip(units, objects, strict=True))
        list(pool.map(subprocess.check_call, commands))
        subprocess.check_call([*compiler, "-shared", *objects, "-lm", "-o", f"{scratch}/{LIBRARY}"])
        Path(scratch, LIBRARY).replace(output)


def get_build_hook() -> type:
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class Hook(BuildHookInterface):  # type: ignore[misc]
        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            # The operator and the other backends need no library, so they install without one.
            if sys.platform != "linux" or platform.machine() not in INSTRUCTION_SETS:
                return
            if not shutil.which(COMPILER[0]):
                self.app.display_warning("There is no C compiler, so `native` will be missing.")
                return
            folder = Path(self.root, FOLDER)
            compile_library(folder / "csrc", folder / LIBRARY)
            build_data["artifacts"].append(f"/{FOLDER / LIBRARY}")
            # The library is loaded with ctypes, so one wheel serves every version of Python.
            build_data |= {"pure_python": False, "tag": f"py3-none-linux_{platform.machine()}"}

    return Hook

"""The C kernels of every instruction set against a scalar reference, under the sanitizers.

The checks are the C program in kernels/. A failure shows its command, which takes a seed as a
further argument.
"""

import functools
import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from hatch_build import FLAGS, FOLDER, INSTRUCTION_SETS, LIBRARY

pytestmark = pytest.mark.slow

NATIVE = Path(__file__).parents[2] / FOLDER
CSRC = NATIVE / "csrc"
HARNESS = Path(__file__).parent / "kernels"
CHECKS = ["embed", "linear", "lora", "wide", "rows", "attention", "sampling"]

HOST = platform.machine()
HOST_SETS = INSTRUCTION_SETS[HOST]
CC = os.environ.get("CC", "cc")
CROSS_CC = "aarch64-linux-gnu-gcc"
CROSS_PACKAGES = "gcc-aarch64-linux-gnu and libc6-dev-arm64-cross"

# Optimized and instrumented, the kernels take several times as long to compile.
SANITIZED = "-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
# Under qemu, pages that fault stand in for AddressSanitizer, whose shadow memory is slow there.
TRAPPING = "-Og -g1 -fsanitize=undefined -fsanitize-undefined-trap-on-error"
# With so little scratch memory, even a short context runs its KV heads in waves.
SMALL_LIMITS = "-DMAX_SCRATCH_BYTES=100000"
PORTABLE = f"-include {shlex.quote(str(HARNESS / 'portable_avx512.h'))} -Wno-psabi"


def run(*command, hint=""):
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, timeout=300, check=False)
    if result.returncode:
        failure = f"{shlex.join(words)}\nexited with {result.returncode}. {hint}\n{result.stderr}"
        pytest.fail(failure, pytrace=False)
    return result.stdout


def find_program(packages, *names):
    for name in names:
        if shutil.which(name):
            return name
    pytest.fail(f"{names[0]} is not on PATH; install Debian's {packages}.", pytrace=False)


def host_runs(name):
    features = set(Path("/proc/cpuinfo").read_text().replace("_", "").split())
    if name == "neon":
        return "asimddp" in features
    return {flag[2:] for flag in HOST_SETS[name].split() if flag.startswith("-m")} <= features


def portable_flags(name):
    return " ".join([*(f for f in HOST_SETS[name].split() if "-mavx512" not in f), PORTABLE])


class Toolchain:
    def __init__(self, compiler, packages, folder):
        self.command = [*shlex.split(compiler), *FLAGS.split(), "-pthread", f"-I{CSRC}"]
        self.hint = f"This needs Debian's {packages}."
        self.folder = folder
        self.objects = {}
        find_program(packages, self.command[0])

    def compile(self, source, flags):
        if (source, flags) not in self.objects:
            output = self.folder / f"{len(self.objects)}-{source.stem}.o"
            run(*self.command, *shlex.split(flags), "-c", source, "-o", output, hint=self.hint)
            self.objects[source, flags] = output
        return self.objects[source, flags]

    def link(self, name, objects, flags=""):
        output = self.folder / name
        run(*self.command, *objects, *shlex.split(flags), "-lm", "-o", output, hint=self.hint)
        return output

    def library(self, instruction_sets, flags):
        kernels = [
            self.compile(CSRC / "kernels.c", f"-DISA={name} {own} {flags} {SMALL_LIMITS}")
            for name, own in instruction_sets.items()
        ]
        # Every instruction set was compiled to run here, so dispatch.c must offer them all.
        flags += " '-D__builtin_cpu_supports(feature)=1'"
        others = sorted(set(CSRC.glob("*.c")) - {CSRC / "kernels.c"})
        return kernels + [self.compile(source, flags) for source in others]

    def checks(self, *, use_malloc=False):
        """The reference is not instrumented, as it would then take most of the time."""
        sources = sorted(set(HARNESS.glob("*.c")) - {HARNESS / "pool_stress.c"})
        memory_flags = "-O1 -DUSE_MALLOC" if use_malloc else "-O1"
        return [self.compile(s, memory_flags if s.stem == "memory" else "-O1") for s in sources]


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return Toolchain(CC, "gcc", tmp_path_factory.mktemp("host"))


@pytest.fixture(scope="module")
def sanitized(host):
    if not any(map(host_runs, HOST_SETS)):
        pytest.fail("These tests need a processor with AVX2, or with Arm's dot product extension.")
    sets = {n: flags if host_runs(n) else portable_flags(n) for n, flags in HOST_SETS.items()}
    objects = host.library(sets, SANITIZED) + host.checks(use_malloc=True)
    return host.link("sanitized", objects, SANITIZED)


@pytest.fixture(scope="module")
def installed(host):
    """The checks, on the optimized library that servers load."""
    if not (NATIVE / LIBRARY).exists():
        pytest.fail(f"{NATIVE / LIBRARY} is missing; run `make test`, which builds it.")
    return host.link("installed", [*host.checks(), NATIVE / LIBRARY])


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", HOST_SETS)
def test_sanitized_kernels_match_the_reference(sanitized, name, check):
    run(sanitized, name, check)


@pytest.mark.parametrize("check", CHECKS)
def test_installed_kernels_match_the_reference(installed, check):
    for name in filter(host_runs, HOST_SETS):
        run(installed, name, check, 1)


def test_the_library_offers_what_the_processor_runs_best_first(installed):
    assert run(installed).split() == list(filter(host_runs, HOST_SETS))


def test_the_thread_pool_has_no_races(host):
    flags = "-O1 -g1 -fsanitize=thread"
    objects = [host.compile(s, flags) for s in (CSRC / "pool.c", HARNESS / "pool_stress.c")]
    run(host.link("pool", objects, flags))


if HOST == "x86_64":

    @pytest.fixture(scope="module")
    def emulated(tmp_path_factory):
        qemu = find_program("qemu-user-static", "qemu-aarch64-static", "qemu-aarch64")
        cross = Toolchain(CROSS_CC, CROSS_PACKAGES, tmp_path_factory.mktemp("aarch64"))
        objects = cross.library(INSTRUCTION_SETS["aarch64"], TRAPPING) + cross.checks()
        program = cross.link("emulated", objects, "-static")
        return functools.partial(run, qemu, "-cpu", "neoverse-n1", program)

    @pytest.mark.arm
    @pytest.mark.parametrize("check", CHECKS)
    def test_emulated_neon_kernels_match_the_reference(emulated, check):
        emulated("neon", check)

    def test_kernels_that_run_on_portable_intrinsics_compile_with_the_real_ones(host):
        for name, flags in HOST_SETS.items():
            if not host_runs(name):
                host.compile(CSRC / "kernels.c", f"-DISA={name} {flags} -O0")

"""Measures how fast this machine reads memory, which bounds the speed of one stream's decoding."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from arriero.backends import host
from arriero.model.formats.gguf_header import read_gguf_header
from arriero.model.sources.folder import FolderFiles
from arriero.units import GIB


class Bandwidth(NamedTuple):
    bytes_per_second: float
    method: str

    def __str__(self) -> str:
        return f"{self.bytes_per_second / 1e9:.1f} GB/s ({self.method})"


def measure(buffer_bytes: int | None = None) -> Bandwidth:
    """The fastest of the ways of reading that bandwidth.c tries."""
    source = Path(__file__).with_suffix(".c")
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch, "bandwidth")
        compiler = shlex.split(os.environ.get("CC") or "cc")
        flags = ["-O2", "-march=native", "-pthread"]
        subprocess.run([*compiler, *flags, source, "-o", program], check=True)
        output = subprocess.check_output([program, str(buffer_bytes or _buffer_bytes())], text=True)
    return max(
        Bandwidth(float(rate), f"streams per thread: {streams}, prefetch: {hint} +{distance}")
        for rate, streams, hint, distance in map(str.split, output.splitlines())
    )


def _buffer_bytes() -> int:
    """Far more than all the last-level caches hold together."""
    caches = {
        (folder / "shared_cpu_list").read_text(): (folder / "size").read_text().strip("K\n")
        for folder in Path("/sys/devices/system/cpu").glob("cpu*/cache/index3")
    }
    cached = 1024 * sum(map(int, caches.values()))
    return min(max(GIB, 30 * cached), host.available_memory() // 2)


def bytes_per_token(gguf: Path) -> int:
    """The weights that one token reads: all but the embedding, unless that is also the head."""
    tensors = dict(read_gguf_header(FolderFiles(gguf.parent), gguf.name).tensors)
    if "output.weight" in tensors:
        del tensors["token_embd.weight"]
    return sum(tensor.nbytes for tensor in tensors.values())


if __name__ == "__main__":
    print(measure())

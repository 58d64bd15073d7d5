"""Starts servers on loopback, one at a time, and reads their memory."""

import contextlib
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import httpx2

from benchmarks.peer import CACHE

ARRIERO = str(Path(sys.executable).with_name("arriero"))
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def gguf_of(model: str, weight_type: str) -> str:
    if model.endswith(".gguf"):
        return model
    path = CACHE / "models" / f"{Path(model).name}-{weight_type}.gguf"
    if not path.exists():
        command = [ARRIERO, "convert", model, "-o", str(path), "--quantize", weight_type]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return str(path)


def arriero_command(gguf: str) -> list[str]:
    return [ARRIERO, "serve", gguf, "--grpc-port", "0"]


@dataclass(frozen=True)
class Running:
    url: str
    start_seconds: float
    process: subprocess.Popen[bytes]
    log: IO[str]

    @property
    def pid(self) -> int:
        return self.process.pid

    def megabytes(self, field: str) -> float:
        """Resident memory, mapped weights included. `field` is VmRSS, or VmHWM for the peak."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) * 1024 / 1e6


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def running(command: Sequence[str]) -> Iterator[Running]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with httpx2.Client() as client, tempfile.TemporaryFile("w+") as log:
        started = time.monotonic()
        with subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as process:
            try:
                while not _is_healthy(client, url):
                    if process.poll() is not None:
                        log.seek(0)
                        sys.exit(f"{command[0]} did not start:\n{log.read()}")
                    time.sleep(0.03)
                yield Running(url, time.monotonic() - started, process, log)
            finally:
                process.terminate()


def _is_healthy(client: httpx2.Client, url: str) -> bool:
    with contextlib.suppress(httpx2.TransportError):
        status = client.get(f"{url}/health").status_code
        return status in (
            200,
            404,
        )  # llama-cpp-python's has no such route, and listens once loaded.
    return False

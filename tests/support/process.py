"""The installed commands, run as users run them."""

import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx2

BIN = Path(sys.executable).parent


def wait_until(condition, seconds=60):
    """The limit only ends a hang. It is no statement about speed."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def _environment(extra):
    return {**os.environ, **{name: str(value) for name, value in (extra or {}).items()}}


def arriero(*args, env=None, program=BIN / "arriero", **options):
    command = [str(part) for part in (program, *args)]
    return subprocess.run(
        command, env=_environment(env), capture_output=True, text=True, timeout=200, **options
    )


def refusal(*args, **options):
    """Runs a command that must fail with one line and no traceback, and returns that line."""
    return refusal_in(arriero(*args, **options))


def refusal_in(result):
    assert result.returncode == 1, result.stderr
    assert "Traceback" not in result.stderr
    [line] = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    assert result.stderr.endswith(f"{line}\n")
    return line


class Process:
    """A command in the background, with its output in `log`. It ends with the `with` block."""

    def __init__(self, *command, env=None, **options):
        self.log = ""
        self.popen = subprocess.Popen(
            [str(part) for part in command],
            env=_environment(env),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self.popen.stdout as lines:
            for line in lines:
                self.log += line

    def wait_for(self, pattern, seconds=200):
        wait_until(lambda: re.search(pattern, self.log) or not self._reader.is_alive(), seconds)
        match = re.search(pattern, self.log)
        assert match, self.log
        return match

    def wait(self):
        code = self.popen.wait(60)
        self._reader.join()
        return code

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.popen.kill()
        self.wait()


class Serving(Process):
    """`arriero serve` on free ports. Entering the `with` block waits until it is ready."""

    def __init__(self, *args, launcher=(BIN / "arriero",), ready_seconds=200, **options):
        self._ready_seconds = ready_seconds
        super().__init__(*launcher, "serve", "--port=0", "--grpc-port=0", *args, **options)

    def __enter__(self):
        try:
            self.wait_for("Ready after", self._ready_seconds)
        except BaseException:
            self.__exit__()
            raise
        self.url = self.wait_for(r"HTTP is on (http://[\d.:]+)")[1]
        self.grpc = self.wait_for(r"The shard API is on ([\d.]+:\d+)")[1]
        self.http = httpx2.Client(base_url=self.url, timeout=120)
        return self

"""Generate the shard API's Python modules under the given folder."""

import subprocess
import sys
from pathlib import Path

RUNTIME = Path(__file__).resolve().parent.parent / "runtime"


def main(output: str) -> None:
    plugin = Path(sys.executable).with_name("protoc-gen-mypy")
    command = [sys.executable, "-m", "grpc_tools.protoc", f"--proto_path={RUNTIME}"]
    command += [f"--plugin={plugin}", f"--python_out={output}", f"--mypy_out=quiet:{output}"]
    subprocess.run([*command, *sorted(RUNTIME.rglob("*.proto"))], check=True)


if __name__ == "__main__":
    main(sys.argv[1])

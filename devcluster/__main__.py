"""Prepares what needs the network, then runs a command in a private cluster."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import filelock
import huggingface_hub
from huggingface_hub.utils.tqdm import disable_progress_bars

from devcluster import common, images, isolation, tools

LOGS = common.ROOT / "build/cluster-logs"


def download_model(name: str = common.MODEL, megabytes: int = 270) -> str:
    common.say(f"Fetching {name} ({megabytes} MB the first time)")
    disable_progress_bars()
    try:
        return huggingface_hub.snapshot_download(
            name, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["onnx/*"]
        )
    except OSError as error:
        raise common.SetupError(f"Could not download {name}: {error}") from None


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m devcluster", description=__doc__)
    parser.add_argument(
        "--parts",
        choices=["all", "api-server"],
        default="all",
        help="api-server has no controllers, no node and no images",
    )
    parser.add_argument(
        "--test-images",
        action="store_true",
        help="also the jax image, earlier releases' images, and the tests' servers and models",
    )
    parser.add_argument(
        "--prepare-only", action="store_true", help="fill the caches, and start no cluster"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a shell, unless given")
    arguments = parser.parse_args()
    command = arguments.command or [os.environ.get("SHELL", "sh")]

    tools.check_host()
    LOGS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="devcluster-") as state:
        archives = Path(state, "archives")
        archives.mkdir()
        with filelock.FileLock(common.CACHE / "devcluster.lock"):
            programs = [tools.install_kubernetes()]
            tools.install_apt_packages()
            names = []
            if arguments.parts == "all":
                os.environ[common.MODEL_VARIABLE] = download_model()
                names = images.build(arguments.test_images)
            if arguments.test_images:
                programs += tools.install_servers()
                folders = {n: download_model(n, 90) for n in (common.EMBEDDER, common.RERANKER)}
                os.environ[common.POOLING_VARIABLE] = json.dumps(folders)
            if arguments.prepare_only:
                return 0
            images.save(names, archives)
        os.environ["PATH"] = os.pathsep.join([*map(str, programs), os.environ["PATH"]])
        # A proxy is out of reach in there, and every address is local.
        os.environ["NO_PROXY"] = os.environ["no_proxy"] = "*"
        common.say(f"Starting a private cluster (logs in {LOGS})")
        inside = [sys.executable, "-m", "devcluster.inside", state, str(LOGS), arguments.parts]
        return isolation.run_isolated([*inside, *command])


if __name__ == "__main__":
    try:
        sys.exit(main())
    except common.SetupError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)

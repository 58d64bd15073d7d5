"""Names and helpers that the harness's modules share. Standard library only."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("ARRIERO_DEV_CACHE") or Path.home() / ".cache/arriero-dev")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
REGISTRY = "localhost"
TAG = "dev"

NODE_NAME = "node1"
NODE_ADDRESS = "10.77.0.1"
SERVICE_RANGE = "10.78.0.0/16"
POD_RANGE = "10.79.0.0/24"
DOMAIN = "cluster.local"

# Set for the command that runs in the cluster, beside KUBECONFIG.
VALUES_VARIABLE = "DEVCLUSTER_VALUES"  # Helm values that name the loaded images and the Hub stub.
MODEL_VARIABLE = "DEVCLUSTER_MODEL"  # The folder that the Hub stub serves as MODEL.
POOLING_VARIABLE = "DEVCLUSTER_POOLING"  # With --test-images, the other two's folders, as JSON.
# Sent to process 1, it kills the API server and starts it again.
RESTART_SIGNAL = signal.SIGUSR1


class SetupError(Exception):
    """A failure that is shown as its message alone, with no traceback."""


def say(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def run(*command: str | Path, env: dict[str, str] | None = None, stdin: str = "") -> str:
    """Returns what the command prints. Shows its output only if it fails."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
            words, input=stdin, capture_output=True, text=True, env={**os.environ, **(env or {})}
        )
    except FileNotFoundError:
        raise SetupError(f"{words[0]} is not on PATH. Install it and try again.") from None
    if done.returncode:
        tail = [*done.stdout.splitlines()[-15:], *done.stderr.splitlines()[-25:]]
        raise SetupError("\n".join([f"This failed: {shlex.join(words)}", *tail]))
    return done.stdout.strip()

"""Process 1 of the private namespaces: starts the cluster and a Hub stub, then runs a command."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from devcluster import common, dns, images, isolation
from devcluster.daemons import Cluster
from tests.support.hub_stub import HubStub


def main(state: Path, logs: Path, parts: str, command: list[str]) -> int:
    if os.getpid() != 1:
        raise common.SetupError("This would change the host. Run `python -m devcluster` instead.")
    isolation.set_up_node(state)
    cluster = Cluster(state, logs)
    signal.signal(common.RESTART_SIGNAL, lambda *_: cluster.restart_api_server())
    if parts != "all":
        cluster.start_api_server()
        return _run(command)
    cluster.start(state / "archives", pause_image=images.base_image())
    dns.serve()

    # Pods have no way out, so the host's copy of the model is served at the node's address.
    with HubStub({common.MODEL: os.environ[common.MODEL_VARIABLE]}, common.NODE_ADDRESS) as hub:
        values = {
            "image": {"registry": common.REGISTRY, "tag": common.TAG, "pullPolicy": "Never"},
            "runtime": {"hubEndpoint": hub.url},
        }
        values_file = state / "values.json"
        values_file.write_text(json.dumps(values))
        os.environ[common.VALUES_VARIABLE] = str(values_file)
        return _run(command)


def _run(command: list[str]) -> int:
    process = subprocess.Popen(command)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    return process.wait()


if __name__ == "__main__":
    try:
        sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], sys.argv[4:]))
    except common.SetupError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)

"""Times the operator on many resources that are already inspected, on Node objects with no kubelet.

Run by `make bench-operator`, in a private cluster.
"""

import argparse
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx2

from arriero_operator.kube.client import Kube
from arriero_operator.kube.login import connect
from arriero_operator.objects import names
from arriero_operator.objects.names import Json
from benchmarks.servers import Running
from devcluster.common import ROOT, VALUES_VARIABLE, run
from tests.e2e.cluster import inspected, manifest
from tests.support import nodes
from tests.support.llamas import FACTS_8B, FACTS_Q4

_ADDRESS = "127.0.0.1:18080"
_RESYNC_SECONDS = 20
_EDITS = 20


def add_nodes(count: int) -> None:
    """Adds Node objects. An average one fits 6.25 replicas, so most pools fill up."""
    makers = [lambda: nodes.tpu("v6e", 1), lambda: nodes.l4(8), lambda: nodes.t4(8), nodes.h100]
    items = [make() for make in itertools.islice(itertools.cycle(makers), count)]
    run(
        "kubectl",
        "create",
        "-f-",
        stdin=json.dumps({"kind": "List", "apiVersion": "v1", "items": items}),
    )
    run("kubectl", "taint", "nodes", "--all", "node.kubernetes.io/not-ready-")


def add_resources(kube: Kube, namespace: str, count: int) -> None:
    def add(number: int) -> None:
        source, facts = (
            ("hf://llama/8b", FACTS_8B) if number % 2 else ("hf://llama/8b:Q4", FACTS_Q4)
        )
        spec = {"model": {"source": source}}
        body = manifest(f"m{number}", spec, namespace=namespace)
        kube.create(body)
        status = {"status": {"model": inspected(spec, facts)}}
        kube.apply(body | status, force=True, subresource="status")

    run("kubectl", "create", "namespace", namespace)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(count)))


@contextmanager
def operator(namespace: str) -> Iterator[Running]:
    program = str(Path(sys.executable).with_name("arriero-operator"))
    flags = [f"--namespace={namespace}", f"--health-address={_ADDRESS}"]
    flags += [f"--resync-seconds={_RESYNC_SECONDS}"]
    with (
        (ROOT / "build/cluster-logs/operator.log").open("w") as log,
        subprocess.Popen([program, *flags], stderr=log) as process,
    ):
        try:
            yield Running(f"http://{_ADDRESS}", 0, process, log)
        finally:
            process.terminate()


def metrics(server: Running) -> str:
    try:
        return httpx2.get(f"{server.url}/metrics", timeout=60).text
    except httpx2.ConnectError:
        return ""


def writes(server: Running) -> int:
    counts = re.findall(r'api_requests_total{method="(?!GET)\w+"} (\S+)', metrics(server))
    return int(sum(map(float, counts)))


def wait_until(condition: Callable[[], object], pause: float) -> None:
    deadline = time.monotonic() + 900
    while not condition():
        if time.monotonic() > deadline:
            sys.exit("The operator did not converge. See build/cluster-logs/operator.log.")
        time.sleep(pause)


def has_converged(server: Running, count: int) -> bool:
    text = metrics(server)
    placed = re.findall(r'service_ready{hardware="[^"]+",.*reason="Progressing"', text)
    return len(placed) == count and "queue_depth 0.0" in text


def edit_seconds(kube: Kube, namespace: str, number: int) -> float:
    spec = (kube.get(names.KIND, namespace, f"m{number}") or {})["spec"]
    body = manifest(f"m{number}", spec | {"limits": {"maxNewTokens": 77}}, namespace=namespace)

    def has_arrived() -> bool:
        deployment: Json = kube.get("Deployment", namespace, f"m{number}") or {}
        return "--max-new-tokens=77" in json.dumps(deployment["spec"])

    started = time.monotonic()
    kube.apply(body, force=True)
    wait_until(has_arrived, 0.01)
    return time.monotonic() - started


def measure(kube: Kube, count: int) -> str:
    namespace = f"scale-{count}"
    add_resources(kube, namespace, count)
    started = time.monotonic()
    with operator(namespace) as server:
        wait_until(lambda: has_converged(server, count), 1 if count > 200 else 0.2)
        seconds, to_converge = time.monotonic() - started, writes(server)
        settled = writes(server)
        time.sleep(2 * _RESYNC_SECONDS)
        afterwards = writes(server) - settled
        edits = [edit_seconds(kube, namespace, number) for number in range(_EDITS)]
        peak = server.megabytes("VmHWM")
    cells = [count, f"{seconds:.1f}", to_converge, f"{peak:.0f}", afterwards]
    cells.append(f"{statistics.median(edits):.2f} ({max(edits):.2f})")
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=200)
    parser.add_argument("--resources", type=int, nargs="+", default=[100, 1000])
    args = parser.parse_args()
    if os.getppid() != 1 or VALUES_VARIABLE in os.environ:
        sys.exit("This fills the cluster that it is given: run it with `make bench-operator`.")
    run("kubectl", "apply", f"--filename={ROOT}/crds")
    run("kubectl", "wait", f"--filename={ROOT}/crds", "--for=condition=Established")
    add_nodes(args.nodes)
    kube = connect(None)
    print("| Resources | Seconds | Writes | Peak memory, MB | Once settled | An edit, s (most) |")
    print(f"|{'---|' * 6}", flush=True)
    for count in args.resources:
        print(measure(kube, count), flush=True)


if __name__ == "__main__":
    main()

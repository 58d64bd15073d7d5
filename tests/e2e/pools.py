"""Node objects with no kubelet. The real scheduler binds pods to them, and the pods never start."""

import json

from devcluster.common import run
from tests.e2e.cluster import eventually


class Pools:
    def __init__(self, ns):
        self._ns = ns
        self._pools = {}

    def add(self, *nodes):
        for node in nodes:
            name = node["metadata"]["name"]
            # Keeps pods that must really run, such as the operator's, on the real node.
            taints = [*node["spec"]["taints"], {"key": "fake", "effect": "PreferNoSchedule"}]
            run("kubectl", "create", "--filename=-", stdin=json.dumps(node))
            run(
                "kubectl",
                "patch",
                "node",
                name,
                "--patch",
                json.dumps({"spec": {"taints": taints}}),
            )
            self._pools[name] = node["metadata"]["labels"]["pool"]

    def remove(self, node):
        run("kubectl", "delete", "node", node["metadata"]["name"])

    def fill(self, node):
        """Adds a pod of somebody else's, which takes all the node's devices."""
        name = node["metadata"]["name"]
        devices = {key: n for key, n in node["status"]["allocatable"].items() if "/" in key}
        container = {"name": "other", "image": "other", "resources": {"limits": devices}}
        spec = {"nodeName": name, "containers": [container]}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"on-{name}"}, "spec": spec}
        run("kubectl", "create", "--filename=-", stdin=json.dumps(pod))

    def vacate(self, node):
        run("kubectl", "delete", "pod", f"on-{node['metadata']['name']}", "--force")

    def pods(self, name):
        selector = f"arriero.dev/inference-service={name},app.kubernetes.io/component=server"
        found = json.loads(self._ns.kubectl("get", "pods", "-ojson", "-l", selector))["items"]
        return [pod for pod in found if "deletionTimestamp" not in pod["metadata"]]

    def wait_for(self, name, *pools):
        """Waits until the service's pods are bound to exactly these pools. None means unbound."""

        def are_bound():
            found = [self._pools.get(pod["spec"].get("nodeName")) for pod in self.pods(name)]
            return sorted(found, key=str) == sorted(pools, key=str)

        eventually(are_bound, lambda: self._ns.kubectl("get", "aisvc,pods", "-owide"))

    def report(self, pod, ready, **container):
        """Writes what a kubelet would."""
        state = {"name": "runtime", "image": "runtime", "imageID": "", "restartCount": 0}
        state |= {"ready": ready, "state": {"running": {}}, "lastState": {}} | container
        conditions = [{"type": "Ready", "status": str(ready)}]
        status = {"phase": "Running", "conditions": conditions, "containerStatuses": [state]}
        flags = ["--subresource=status", "--type=merge", "--patch", json.dumps({"status": status})]
        self._ns.kubectl("patch", "pod", pod["metadata"]["name"], *flags)

    def finish(self, pod):
        """Force-deletes, as no kubelet will confirm that a pod has stopped."""
        self._ns.kubectl("delete", "pod", pod["metadata"]["name"], "--force", "--ignore-not-found")

    def clear(self):
        print(self._ns.kubectl("get", "aisvc,pods", "-owide"))  # Shown only on a failure.
        self._ns.kubectl("delete", "aisvc,deployments,replicasets,statefulsets", "--all")
        self._ns.kubectl("delete", "pods", "--all", "--force")
        for name in self._pools:
            run(
                "kubectl",
                "delete",
                f"node/{name}",
                f"pod/on-{name}",
                "--force",
                "--ignore-not-found",
            )

"""An API server for one namespace, with the calls of `Kube`. The cache sees every change."""

import functools
import itertools
import json
from datetime import UTC, datetime

from arriero_operator.controller.state import ClusterState
from arriero_operator.kube.cache import KINDS
from arriero_operator.objects import pods

NAMESPACE = "team"
RESTARTED_KEY = "kubectl.kubernetes.io/restartedAt"


def clone(body):
    return json.loads(json.dumps(body))


def field(body, path):
    return functools.reduce(lambda node, key: node.get(key, {}), path.split("."), body)


class FakeApi:
    def __init__(self):
        self.now = datetime(2026, 1, 1, tzinfo=UTC)
        self.objects, self.writes, self.version = {}, [], 0
        self.before_stop = lambda pod: None
        self.admit = lambda body: None  # It may raise an ApiError.
        self.next_number = itertools.count(1).__next__
        self.restart_operator()

    def restart_operator(self):
        self.state, self.has_events = ClusterState(), True
        for body in self.objects.values():
            if body["kind"] in KINDS:
                self._notify(self.state.cache.put, body)

    def get(self, kind, namespace, name):
        return clone(self.objects.get((kind, name)))

    def pages(self, kind, namespace=None, selector="", fields=""):
        terms = [term.split("=") for term in fields.split(",") if term]
        items = [body for body in self.list(kind) if all(field(body, k) == v for k, v in terms)]
        yield {"metadata": {"resourceVersion": str(self.version)}, "items": clone(items)}

    def create(self, body):
        body = clone(body)
        if body["kind"] == "Event":
            body["metadata"]["name"] = str(self.next_number())
        assert (body["kind"], body["metadata"]["name"]) not in self.objects
        body["metadata"] |= {"uid": str(self.next_number()), "generation": 1}
        body["metadata"]["creationTimestamp"] = self.now.isoformat()
        return clone(self.store(body))

    def apply(self, body, force, subresource="", manager=None, dry_run=False):
        self.admit(body)
        if dry_run:
            return clone(body)
        self.writes.append((body["kind"], subresource))
        body, live = clone(body), self.objects.get((body["kind"], body["metadata"]["name"]))
        if live is None:
            return self.create(body)
        if subresource:
            live["status"] = body["status"]
        else:
            if live["metadata"].get("managedFields"):  # What an undo brought back is kubectl's.
                annotations = live["metadata"]["annotations"] | body["metadata"]["annotations"]
                body["metadata"]["annotations"] = annotations
            live["metadata"] |= body["metadata"] | {
                "generation": live["metadata"]["generation"] + 1
            }
            live["metadata"].pop("managedFields", None)
            if body["kind"] == "Deployment":  # An apply leaves the fields of others.
                theirs = live["spec"]["template"]["metadata"]["annotations"].get(RESTARTED_KEY)
                if theirs:
                    body["spec"]["template"]["metadata"]["annotations"][RESTARTED_KEY] = theirs
            live |= {part: body[part] for part in ("spec", "data") if part in body}
        return clone(self.store(live))

    def overwrite(self, body):
        """Only annotations are merged."""
        self.writes.append((body["kind"], "patch"))
        self.admit(body)
        live = self.objects[body["kind"], body["metadata"]["name"]]
        merged = live["metadata"]["annotations"] | body["metadata"]["annotations"]
        live["metadata"]["annotations"] = {k: v for k, v in merged.items() if v is not None}
        return clone(self.store(live))

    def scale(self, kind, metadata, replicas, manager):
        self.writes.append((kind, "scale"))
        live = self.objects[kind, metadata["name"]]
        if live["spec"]["replicas"] != replicas:
            live["spec"]["replicas"] = replicas
            self.store(live)

    def replace_template(self, body, stale):
        live = self.objects[body["kind"], body["metadata"]["name"]]
        for key in stale:
            del live["metadata"]["annotations"][key]
        live["spec"]["template"] = clone(body["spec"]["template"])
        live["metadata"]["generation"] += 1
        return clone(self.store(live))

    def delete(self, kind, metadata):
        if live := self.objects.get((kind, metadata["name"])):
            self.remove(live)

    def list(self, kind):
        return [body for (its, _), body in self.objects.items() if its == kind]

    def identity(self, body):
        return {key: body["metadata"][key] for key in ("name", "uid")}

    def metadata_under(self, owner, name):
        reference = {"kind": owner["kind"], **self.identity(owner)}
        return {"name": name, "namespace": NAMESPACE, "ownerReferences": [reference]}

    def dependents(self, owner, kind):
        uid = owner["metadata"]["uid"]
        return [
            body
            for body in self.list(kind)
            if any(each["uid"] == uid for each in body["metadata"].get("ownerReferences", ()))
        ]

    def set_status(self, body, status):
        if body.get("status") != status:
            body["status"] = status
            self.store(body)

    def stop(self, pod):
        """One that has a node keeps its room until the kubelet has seen it end."""
        if pods.is_terminating(pod):
            return
        self.before_stop(pod)
        if "nodeName" in pod["spec"] and not pods.has_ended(pod):
            pod["metadata"]["deletionTimestamp"] = self.now.isoformat()
            self.store(pod)
        else:
            self.remove(pod)

    def store(self, body):
        self.objects[body["kind"], body["metadata"]["name"]] = body
        self._notify(self.state.cache.put, body)
        return body

    def remove(self, body):
        del self.objects[body["kind"], body["metadata"]["name"]]
        self._notify(self.state.cache.drop, body)

    def _notify(self, update, body):
        self.version += 1
        body["metadata"]["resourceVersion"] = str(self.version)
        if body["kind"] in KINDS:
            self.has_events |= bool(update(body["kind"], body))

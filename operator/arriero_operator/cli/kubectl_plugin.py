"""`kubectl arriero plan`: prints where the operator would place a manifest. It only reads."""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pydantic
import yaml
from kubernetes.config.config_exception import ConfigException
from kubernetes.config.kube_config import list_kube_config_contexts, new_client_from_config

from arriero.planning.redaction import without_queries
from arriero_operator.api.health import BlockedError
from arriero_operator.api.policy import admit
from arriero_operator.api.records import Inspected, InspectedModel
from arriero_operator.api.spec import InvalidSpecError, Spec, parse_spec
from arriero_operator.cli.installed import installed_config
from arriero_operator.cli.plan_report import Result, as_json, as_table
from arriero_operator.controller import inspection
from arriero_operator.controller.claims import read_claims
from arriero_operator.controller.departures import known_departures
from arriero_operator.controller.placer import Placer
from arriero_operator.controller.request import placement_request
from arriero_operator.controller.state import ClusterState
from arriero_operator.kube.client import ApiError, Kube
from arriero_operator.objects import names
from arriero_operator.objects.names import Json, Key
from arriero_operator.placement.platforms import PLATFORMS
from arriero_operator.render.inspect_job import inspect_variables

_MAX_FILE_BYTES = 16 << 20


class PlanError(Exception):
    pass


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="kubectl arriero")
    about = "Prints where each InferenceService in a file would run, and why. Changes nothing."
    plan = parser.add_subparsers(dest="command", required=True).add_parser(
        "plan", help=about, description=about, epilog="Exits with 1 if any cannot be placed."
    )
    plan.add_argument(
        "-f",
        "--filename",
        required=True,
        help="the manifests, as YAML or JSON; - is standard input",
    )
    plan.add_argument(
        "--facts",
        help="a file with the output of `arriero inspect --json`, in place of reading the model",
    )
    plan.add_argument("--draft-facts", help="the same for the draft model")
    plan.add_argument("-n", "--namespace", help="the namespace of resources that name none")
    plan.add_argument(
        "-o",
        "--output",
        choices=["table", "json"],
        default="table",
        help="the format (default: table)",
    )
    plan.add_argument(
        "--platform",
        choices=PLATFORMS,
        help="as the chart's platform (default: the operator's, or else told from the nodes)",
    )
    plan.add_argument(
        "--architecture",
        choices=["amd64", "arm64"],
        help="as the chart's image.architecture (default: the operator's)",
    )
    plan.add_argument("--context", help="the kubeconfig context to use")
    plan.add_argument("--kubeconfig", help="the kubeconfig file to use")
    return parser.parse_args(argv)


def read_documents(name: str) -> list[Any]:
    try:
        with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise PlanError(f"{name} is over {_MAX_FILE_BYTES >> 20} MiB; split it.")
        try:
            return [json.loads(data)]  # YAML forbids the tabs that JSON may be indented with.
        except ValueError:
            return list(yaml.safe_load_all(data))  # Given bytes, both follow a byte order mark.
    except OSError as error:
        raise PlanError(f"Cannot read {name}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:  # Its text quotes the line, which may be a signed URL.
        line = f", in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise PlanError(f"{name} is not valid YAML: {error.problem}{line}.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise PlanError(f"{name} is not valid YAML: {' '.join(str(error).split())}") from None


def inference_services(documents: list[Any]) -> Iterator[Json]:
    for document in documents:
        if not isinstance(document, dict):
            continue
        if isinstance(document.get("items"), list):
            yield from inference_services(document["items"])
        elif (document.get("apiVersion"), document.get("kind")) == (names.API_VERSION, names.KIND):
            try:
                _Metadata.model_validate(document.get("metadata"))
            except pydantic.ValidationError:
                raise PlanError(
                    "metadata needs a name, and its annotations must be text."
                ) from None
            yield document


class _Metadata(pydantic.BaseModel):
    name: str = pydantic.Field(min_length=1)
    namespace: str = ""
    annotations: dict[str, str] = {}


def read_facts(report: object, origin: str) -> InspectedModel:
    try:
        return InspectedModel.model_validate(report)
    except pydantic.ValidationError:
        raise PlanError(f"{origin} is not the output of `arriero inspect --json`.") from None


def inspect_locally(spec: Spec, flag: str = "--facts") -> InspectedModel:
    if spec.model.claim_and_path:
        raise PlanError(
            f"{spec.model.source} cannot be read from here; "
            f"run `arriero inspect --json` on a copy, and give its output with {flag}."
        )
    revision = [f"--revision={spec.model.revision}"] if spec.model.revision else []
    command = [sys.executable, "-m", "arriero", "inspect", "--json", *revision]
    command += ["--", spec.model.source]
    variables = os.environ | inspect_variables(spec)
    done = subprocess.run(command, capture_output=True, text=True, env=variables)
    if done.returncode:
        raise PlanError(done.stderr.strip().rpartition("\n")[2].removeprefix("error: "))
    return read_facts(json.loads(done.stdout), "The report")


class Planner:
    def __init__(self, kube: Kube, platform: str | None, architecture: str | None) -> None:
        self._kube, self._state = kube, ClusterState()
        self._now = datetime.now(UTC).replace(microsecond=0)
        for kind in ("Node", "Pod", "Deployment", "Service", names.KIND):
            try:
                self._state.cache.relist(kube, kind, None)
            except ApiError as error:
                if error.code == 404:  # Arriero need not be installed yet.
                    continue
                if error.code != 403 or kind == "Node":
                    raise
                print(f"warning: you may not list every {kind}, so none counts.", file=sys.stderr)
        config = installed_config(kube, self._state.capacity.reservations.nodes.values())
        self._config = dataclasses.replace(
            config,
            platform=platform or config.platform,
            architecture=architecture or config.architecture,
        )
        # As the operator does, reserve capacity for other resources' pods that have no node yet.
        for key in self._state.cache.resources():
            resource = self._state.cache.get(names.KIND, key) or {}
            if "pool" in resource.get("status", {}).get("placement", {}):
                try:
                    model = read_facts(resource["status"].get("model"), "")
                    if model.draft or not parse_spec(resource.get("spec")).model.draft:
                        self.decide(key, resource, model, model.draft)
                except (PlanError, InvalidSpecError, BlockedError, ApiError):
                    continue

    def decide(
        self, key: Key, manifest: Json, model: InspectedModel | None, draft: Inspected | None
    ) -> Result:
        spec = admit(manifest.get("spec"), self._config)
        stored = self._state.cache.get(names.KIND, key) or {"metadata": {}}
        deployment = self._state.cache.get("Deployment", (key[0], names.child_name(key[1])))
        annotated_child = self._state.cache.annotated_child(key)
        # `kubectl apply` leaves an annotation that was set by hand.
        annotations = (each["metadata"].get("annotations", {}) for each in (stored, manifest))
        applied = {
            "metadata": {"annotations": {k: v for each in annotations for k, v in each.items()}}
        }
        model_key = inspection.inspection_key(applied, spec)
        model = model or inspection.recorded_model(stored, annotated_child, model_key)
        model = model or inspect_locally(spec)
        if spec.model.draft:
            drafts = spec.for_inspection(draft=True)
            draft_key = inspection.inspection_key(applied, drafts)
            draft = draft or inspection.recorded_draft(stored, annotated_child, draft_key)
            draft = draft or inspect_locally(drafts, "--draft-facts")
        model = model.with_draft(draft if spec.model.draft else None)
        try:
            claims = read_claims(self._kube, key[0], spec)
        except BlockedError:  # The same file may be about to create it.
            claims = {}
        spec, digest = spec.as_scaled(deployment, stored), inspection.replace_digest(applied)
        current = inspection.recorded_placement(stored, annotated_child)
        departures = known_departures(current, own_pods=())
        request = placement_request(self._config, key[0], spec, model, digest, claims, departures)
        placer = Placer(self._state, self._config, key, request, deployment, self._now)
        decision = placer.place(current)
        pool = decision.placement.pool if decision.deploy else None
        needs_node = pool is not None and placer.capacities(pool)[1].awaits_node
        return Result(request, decision, needs_node)


def _connect(arguments: argparse.Namespace) -> tuple[Kube, str]:
    """Returns a client, and the namespace that kubectl would use."""
    try:
        contexts, current = list_kube_config_contexts(arguments.kubeconfig)  # type: ignore[no-untyped-call]
        client = new_client_from_config(
            arguments.kubeconfig, arguments.context, persist_config=False
        )  # type: ignore[no-untyped-call]
    except ConfigException as error:
        raise PlanError(f"No cluster was found ({error}); set KUBECONFIG.") from None
    chosen = next((each for each in contexts if each["name"] == arguments.context), current)
    return Kube(client), arguments.namespace or chosen["context"].get("namespace", "default")


def _given_facts(flag: str, file: str | None, sources: set[str]) -> InspectedModel | None:
    if not file:
        return None
    if len(sources) > 1:
        raise PlanError(f"{flag} describes one model, and the file has several; split it.")
    return read_facts(next(iter(read_documents(file)), None), file)


def plan(arguments: argparse.Namespace) -> bool:
    """Prints the plan, and returns whether every resource can be placed."""
    manifests = list(inference_services(read_documents(arguments.filename)))
    if not manifests:
        raise PlanError(f"{arguments.filename} has no {names.KIND} of {names.API_VERSION}.")
    models = [parse_spec(manifest.get("spec")).model for manifest in manifests]
    model = _given_facts("--facts", arguments.facts, {each.source for each in models})
    draft_sources = {each.draft.source for each in models if each.draft}
    draft = _given_facts("--draft-facts", arguments.draft_facts, draft_sources)

    kube, namespace = _connect(arguments)
    planner, results = Planner(kube, arguments.platform, arguments.architecture), {}
    for manifest in manifests:
        key = manifest["metadata"].get("namespace") or namespace, manifest["metadata"]["name"]
        results[key] = planner.decide(key, manifest, model, draft)
    print(as_json(results) if arguments.output == "json" else as_table(results))
    return not any(result.decision.problem for result in results.values())


def main() -> None:
    try:
        sys.exit(0 if plan(parse_arguments()) else 1)
    except (PlanError, InvalidSpecError, ApiError) as error:
        sys.exit(without_queries(f"error: {error}"))

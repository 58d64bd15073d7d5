"""Takes model.adapters to the running pods, apart from inspection, placement and rollouts.

Those see only `Spec.with_adapter_claims`, which an edit of the list leaves as it is. ConfigMaps are
not watched, as that needs the right to list everyone's. Drift is found by reading ours again.
"""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta

import pydantic

from arriero.planning.adapters import STATES_PATH
from arriero_operator.api.adapters import AdapterStatus
from arriero_operator.api.health import Health, Phase
from arriero_operator.api.records import Placement
from arriero_operator.api.spec import ModelSpec, Spec
from arriero_operator.config import Config
from arriero_operator.controller import adapter_status, claims, inspection, stages
from arriero_operator.controller.adapter_poller import Answer
from arriero_operator.controller.adapter_status import Listed, Replica
from arriero_operator.controller.state import ClusterState
from arriero_operator.controller.status import recorded_adapters
from arriero_operator.kube.children import Children
from arriero_operator.kube.client import ApiError, Kube
from arriero_operator.objects import names, pods
from arriero_operator.objects.names import Json, Key
from arriero_operator.render import adapters as rendering

logger = logging.getLogger(__name__)

_CLAIM_SECONDS = 15  # Claims are not watched either.
_SECOND_NUDGE = timedelta(seconds=2)
_PINS = pydantic.TypeAdapter(dict[str, str])


@dataclass
class AdapterController:
    """The adapters' part of one reconcile."""

    kube: Kube
    state: ClusterState
    config: Config
    key: Key
    resource: Json
    children: Children
    now: datetime
    recheck_in: Callable[[float], None]

    def __post_init__(self) -> None:
        self._model: ModelSpec | None = None
        # A mistake elsewhere in the spec does not hold up the list.
        with contextlib.suppress(pydantic.ValidationError):
            self._model = ModelSpec.model_validate(self.resource.get("spec", {}).get("model"))
        self._has_config_map = bool(pods.condition(self.resource, adapter_status.CONDITION))
        self._answers = self.state.adapters.answers(self.key)
        self._listed = self._list(copies={})
        self._claim_problems: dict[str, Health] = {}

    def publish(self, templates: list[Json]) -> None:
        """Writes the lists for these pod templates and for the pods. It precedes any new pod."""
        if not (model := self._model):
            return
        servers = [pod for pod in self.state.cache.pods_of(self.key) if pods.is_server(pod)]
        servers = [pod for pod in servers if not pods.has_ended(pod)]
        in_use = set(filter(None, map(rendering.list_of, [*templates, *servers])))
        name = names.child_name(self.key[1] + rendering.SUFFIX)
        has_room = "maxTotalLoraRank" in self.resource["spec"].get("limits", {})
        if model.adapters is None and not (has_room or in_use):
            if self._has_config_map:
                self._remove(name)
            self._has_config_map = False
            return
        self._has_config_map = True
        self.recheck_in(self.config.resync_seconds)
        live = self.children.find("ConfigMap", name)
        self._listed = self._list(_pins_in(live))
        # A pod gives room in this order. So a restart takes none from an adapter that has served.
        ordered = sorted(self._listed, key=lambda each: not self._has_served(each))
        entries = [rendering.entry_of(each.adapter, each.id, each.pin) for each in ordered]
        pins = {each.observed_for: each.pin for each in self._listed if each.pin}
        owner = self.resource["metadata"]
        desired = rendering.render_config_map(owner, model, entries, pins, in_use, live)
        version = self.children.apply_over(desired, live)["metadata"]["resourceVersion"]
        if not live or live["metadata"]["resourceVersion"] != version:
            self.state.adapters_written[self.key] = self.now
        self._nudge(servers, version)

    def for_pods(self, spec: Spec, placement: Placement | None, templates: list[Json]) -> Spec:
        """Leaves out the claims that would keep pods from starting. Their adapters fail alone."""
        if not spec.lora_ranks:
            return spec
        hosts = min((option.hosts or 1 for option in spec.hardware or ()), default=1)
        hosts = max(hosts, placement.pool.hosts if placement and placement.pool else 1)
        mounted = {claim for template in templates for claim in rendering.claims_of(template)}
        self._claim_problems = claims.problems_for_adapters(
            self.kube, self.key[0], spec, hosts, mounted
        )
        if self._claim_problems:
            self.recheck_in(_CLAIM_SECONDS)
        return spec.with_adapter_claims(spec.adapter_claims - self._claim_problems.keys())

    def observe(
        self, health: Health, servers: list[Json], wanted_digest: object
    ) -> list[AdapterStatus] | None:
        """Also says which pods to ask next. None if the service has nothing to do with adapters."""
        serving = [pod for pod in servers if pods.is_serving(pod) and not pods.is_follower(pod)]
        targets = [rendering.list_of(pod) and stages.target_at(pod, STATES_PATH) for pod in serving]
        pins = {each.id: each.pin for each in self._listed}
        self.state.adapters.follow(self.key, [target for target in targets if target], pins)
        if not self._has_config_map:
            return None
        if not self._model:
            return recorded_adapters(self.resource)
        replicas = [
            Replica(
                self._answers.get(target, Answer()) if target else None,
                rendering.list_of(pod) == rendering.list_for(self._model),
                health.phase is Phase.PROGRESSING and pods.digest(pod) != wanted_digest,
            )
            for pod, target in zip(serving, targets, strict=True)
        ]
        problems = self._claim_problems
        return [
            adapter_status.status_of(each, replicas, problems.get(each.adapter.claim or ""))
            for each in self._listed
        ]

    def _list(self, copies: dict[str, str]) -> list[Listed]:
        """`copies` are the ConfigMap's pins, which outlive a restore that loses the status."""
        if not (self._model and self._model.adapters):
            return []
        recorded = {each.observed_for: each for each in recorded_adapters(self.resource)}
        replace_digest, listed = inspection.replace_digest(self.resource), []
        for adapter in self._model.adapters:
            id_ = rendering.entry_id(self.resource["metadata"], adapter, replace_digest)
            observed_for = names.digest([adapter.to_json(), replace_digest])
            before = recorded.get(observed_for)
            pin = (before and before.revision) or copies.get(observed_for)
            pin = pin or adapter_status.first_revision(adapter, id_, [*self._answers.values()])
            listed.append(Listed(adapter, id_, observed_for, before, pin))
        return listed

    def _has_served(self, listed: Listed) -> bool:
        is_on_record = listed.pin or (listed.before and listed.before.rank)
        return bool(is_on_record) or any(a.serves(listed.id, None) for a in self._answers.values())

    def _remove(self, name: str) -> None:
        """A refusal is ignored, as the operator may never have had the right to make it."""
        try:
            self.children.remove("ConfigMap", name)
        except ApiError as error:
            if not error.is_refusal:
                raise

    def _nudge(self, servers: list[Json], version: str) -> None:
        """A kubelet refreshes a pod's volumes when the pod changes, or else only once a minute.

        It may hear of the pod before the ConfigMap, so the pod is changed again a moment later.
        """
        written = self.state.adapters_written.get(self.key)
        if written and self.now - written < _SECOND_NUDGE:
            version += "-new"
            self.recheck_in(_SECOND_NUDGE.total_seconds())
        for pod in servers:
            is_running = pod["spec"].get("nodeName") and not pods.is_terminating(pod)
            if not (rendering.list_of(pod) and is_running):
                continue
            if pod["metadata"]["annotations"].get(names.ADAPTERS_VERSION_KEY) == version:
                continue
            try:
                self.kube.overwrite(pods.annotating(pod, {names.ADAPTERS_VERSION_KEY: version}))
            except ApiError as error:  # The kubelet's own refresh remains.
                logger.debug("%s/%s: cannot annotate a pod: %s", *self.key, error)


def _pins_in(config_map: Json | None) -> dict[str, str]:
    annotations = config_map["metadata"].get("annotations", {}) if config_map else {}
    with contextlib.suppress(pydantic.ValidationError):
        pins = _PINS.validate_json(annotations.get(names.ADAPTER_PINS_KEY, "")).items()
        return {key: pin for key, pin in pins if adapter_status.REVISION.fullmatch(pin)}
    return {}

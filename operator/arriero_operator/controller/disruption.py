"""Keeps node autoscalers from evicting a service's only replica, which no budget protects.

The annotations go on the live pods. In the template, a change of scale would restart every pod.
"""

import logging

from arriero_operator.kube.client import ApiError, Kube
from arriero_operator.objects import names, pods
from arriero_operator.objects.names import Json, Key

logger = logging.getLogger(__name__)

PROTECTION = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}
ADDED_KEY = f"{names.GROUP}/added-annotations"  # Which of those are ours, and not the user's.


class DisruptionGuard:
    def __init__(self) -> None:
        self._refused: dict[Key, set[tuple[str, bool]]] = {}
        """By service: each pod's uid, and whether the patch was to protect it."""

    def forget(self, key: Key) -> None:
        self._refused.pop(key, None)

    def converge(self, kube: Kube, key: Key, servers: list[Json], is_lone: bool) -> bool:
        """Returns False if it should be tried again. It raises nothing, as the model serves on."""
        done = True
        if refused := self._refused.get(key):
            refused &= {(pod["metadata"]["uid"], is_lone) for pod in servers}
        for pod in servers:
            attempt = pod["metadata"]["uid"], is_lone
            if attempt in self._refused.get(key, ()) or not (changes := _changes(pod, is_lone)):
                continue
            try:
                # The reply is not cached, as that would hide the event of any change that it has.
                kube.overwrite(pods.annotating(pod, changes))
            except ApiError as error:
                if not error.is_refusal:
                    done &= error.code == 404
                    continue
                if key not in self._refused:
                    logger.warning("%s/%s: cannot tell autoscalers about a pod: %s", *key, error)
                self._refused.setdefault(key, set()).add(attempt)
        return done


def _changes(pod: Json, is_lone: bool) -> dict[str, str | None]:
    """A merge patch for the pod's annotations, which is empty if they are as they should be."""
    if not pod["spec"].get("nodeName") or pods.is_terminating(pod) or pods.has_ended(pod):
        return {}
    present = pod["metadata"].get("annotations", {})
    ours = PROTECTION.keys() & present.get(ADDED_KEY, "").split(",")
    if is_lone:
        missing = {key: value for key, value in PROTECTION.items() if key not in present}
        return {**missing, ADDED_KEY: ",".join(sorted(ours | set(missing)))} if missing else {}
    unedited = [key for key in ours if present.get(key) == PROTECTION[key]]
    return dict.fromkeys([*unedited, ADDED_KEY]) if ours else {}

"""The last spec that served, kept in a ControllerRevision so that the service can go back to it.

It is not in the status, as it holds a pod template: whoever can write it can create pods.
"""

import contextlib
import logging

import pydantic

from arriero_operator.api.records import InspectedModel, Placement, Record
from arriero_operator.api.spec import Spec
from arriero_operator.config import Config
from arriero_operator.kube.children import Children
from arriero_operator.kube.client import ApiError
from arriero_operator.objects import names, pods
from arriero_operator.objects.names import Json
from arriero_operator.render.common import child

logger = logging.getLogger(__name__)

KIND = "ControllerRevision"


class Failure(Record):
    attempt: str
    reason: str
    message: str


class Revision(Record):
    attempt: str
    spec: Json
    model: InspectedModel
    placement: Placement
    template: Json
    """The pod template as it ran. Rendering it again might give another image."""
    failure: Failure | None = None
    """Why a later spec was rolled back. That attempt is not repeated."""

    @property
    def digest(self) -> object:
        return pods.digest(self.template)


def without_counts(spec: Spec) -> Json:
    counts = {"replicas", "autoscaling"}
    return spec.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude=counts)


def attempt_of(spec: Spec, replace_digest: str, config: Config) -> str:
    """A digest of the inputs whose change retries a failed spec. Scaling is not among them."""
    return names.digest([without_counts(spec), replace_digest, config.for_pods])


class Revisions:
    def __init__(self, children: Children, owner: Json) -> None:
        self._children, self._owner = children, owner
        self._stored = sorted(children.all(KIND), key=lambda body: body["revision"])
        self.last_good: Revision | None = None
        with contextlib.suppress(IndexError, KeyError, pydantic.ValidationError):
            self.last_good = Revision.model_validate(self._stored[-1]["data"])

    def save(self, revision: Revision) -> bool:
        """Creates a ControllerRevision and deletes the one before, as they are immutable."""
        number = self._stored[-1]["revision"] + 1 if self._stored else 1
        suffix = "-" + names.digest([self._owner["uid"], number])[:10]
        body = child("apps/v1", KIND, self._owner, revision.to_json(), suffix)
        body |= {"data": body.pop("spec"), "revision": number}
        try:
            self._children.create(body)
        except ApiError as error:
            if not error.is_refusal:
                raise
            logger.warning("%s will have no spec to go back to: %s", self._owner["name"], error)
            return False
        for old in self._stored:
            self._children.remove(KIND, old["metadata"]["name"])
        self._stored, self.last_good = [body], revision
        return True

"""The JSON that passes between the operator and a pod.

The operator tells a pod its plan in a variable. A pod that loads says how far it is in /health, and
one that fails leaves a report in its termination message. Either side may be of another release,
so readers ignore unknown keys.
"""

import contextlib
import dataclasses
import json
from dataclasses import dataclass

from arriero.errors import ArrieroError, OptionError, Part, Reason, Setting
from arriero.planning.options import ExpectedPlan
from arriero.planning.redaction import without_queries

__all__ = ["Part", "Reason", "Setting"]  # The operator imports nothing outside of planning.

PLAN_VARIABLE = "ARRIERO_PLAN"
REQUIRE_FILES_VARIABLE = "ARRIERO_REQUIRE_FILES"  # The check has the same files as the server.
OPTIONS_GIVEN_VARIABLE = "ARRIERO_OPTIONS_GIVEN"  # The inspection has the server's task and trust.
TERMINATION_LOG = "/dev/termination-log"

LOAD_PHASES = ("Downloading", "Converting", "Loading")  # In the order in which they come.

# Kubernetes cuts a termination message at 4 KiB, which would break the JSON.
_MAX_SENTENCE_BYTES = 1000
_MAX_REPORT_BYTES = 3000


def encode_plan(plan: ExpectedPlan) -> str:
    fields = {name: value for name, value in dataclasses.asdict(plan).items() if value is not None}
    return json.dumps(fields, separators=(",", ":"))


def decode_plan(text: str) -> ExpectedPlan:
    try:
        return _plan_from(json.loads(text))
    except (ValueError, KeyError, TypeError):
        raise OptionError(
            Setting(PLAN_VARIABLE), " is not a plan from the operator; unset it."
        ) from None


def _plan_from(fields: dict[str, object]) -> ExpectedPlan:
    backend, weight_type, device, id_ = (
        str(fields[name]) for name in ("backend", "weight_type", "device", "id")
    )
    tokens = fields.get("kv_cache_tokens")
    return ExpectedPlan(backend, weight_type, device, id_, tokens if type(tokens) is int else None)


@dataclass(frozen=True)
class Stage:
    """How far a replica is on its way to serving."""

    phase: str
    percent: int | None = None

    def __str__(self) -> str:
        return self.phase if self.percent is None else f"{self.phase} {self.percent}%"


def decode_stage(health: bytes) -> Stage | None:
    """Reads the body of /health. The pod may be anyone's, so no free text is taken from it."""
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        body = json.loads(health)
        if body["phase"] in LOAD_PHASES:
            percent = body.get("percent")
            is_valid = type(percent) is int and 0 <= percent <= 100
            return Stage(body["phase"], percent if is_valid else None)
    return None


@dataclass(frozen=True)
class Departure:
    """What a pod can serve in place of the plan that it was told."""

    told: ExpectedPlan
    backend: str
    weight_type: str
    why: str


class DepartureError(ArrieroError):
    """The pod's requests were computed for another plan, so it exits to be sized again."""

    def __init__(self, told: ExpectedPlan, backend: str, weight_type: str, why: str) -> None:
        super().__init__(
            f"This pod was sized for {told.backend} with {told.weight_type} weights, but must "
            f"run {backend} with {weight_type} weights, as {why}; the operator will replace it.",
            reason=Reason.PLAN_CHANGED,
        )
        self.departure = Departure(told, backend, weight_type, without_queries(why))


@dataclass(frozen=True)
class ErrorReport:
    reason: str
    """A `Reason`, though perhaps one that this release does not know."""
    parts: tuple[Part, ...]
    departure: Departure | None = None


def sentence_of(error: ArrieroError) -> str:
    """The message on one line, worded for the command line and cut to fit a report."""
    line = " ".join("".join(c if c.isprintable() else " " for c in str(error)).split())
    data = without_queries(line).encode(errors="replace")
    return data[:_MAX_SENTENCE_BYTES].decode(errors="ignore")


def encode_error(error: ArrieroError) -> str:
    """One line. "error" is the whole sentence, and "parts" lets a reader word the settings."""
    report: dict[str, object] = {"reason": error.reason, "error": sentence_of(error)}
    if isinstance(error, DepartureError):
        report["departure"] = dataclasses.asdict(error.departure)
    parts = [
        without_queries(part) if isinstance(part, str) else dataclasses.asdict(part)
        for part in error.parts
    ]
    line = json.dumps(report | {"parts": parts})
    return line if len(line) <= _MAX_REPORT_BYTES else json.dumps(report, ensure_ascii=False)


def decode_error(message: str) -> ErrorReport | None:
    """None if the termination message does not start with a report, as after a crash."""
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        report = json.loads(message.partition("\n")[0])
        reason, sentence = str(report["reason"]), str(report["error"])
        parts = tuple(
            part if isinstance(part, str) else Setting(str(part["name"]), part["value"])
            for part in report.get("parts") or [sentence]
        )
        departure = None
        if fields := report.get("departure"):
            actual = (str(fields[key]) for key in ("backend", "weight_type", "why"))
            departure = Departure(_plan_from(fields["told"]), *actual)
        return ErrorReport(reason, parts, departure)
    return None

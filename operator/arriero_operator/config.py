"""The operator's own settings, which the chart passes as flags."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Config:
    runtime_image: str
    image_pull_policy: str = "IfNotPresent"
    image_pull_secrets: tuple[str, ...] = ()
    hub_endpoint: str | None = None
    # How long a pod may take to download, convert and load its model.
    startup_seconds: int = 3600
    allow_args: bool = True

"""The operator's own settings, which the chart passes as flags and variables."""

from dataclasses import dataclass

from arriero.planning.backends import ImageVariant

# Time for scheduling and the image pull, which come before the start-up probe begins.
_SCHEDULE_AND_PULL_SECONDS = 1200


@dataclass(frozen=True)
class Config:
    runtime_image: str = "arriero-runtime:latest"
    cuda_image: str | None = None
    tpu_image: str | None = None
    xla_image: str | None = None
    image_pull_policy: str = "IfNotPresent"
    image_pull_secrets: tuple[str, ...] = ()
    hub_endpoint: str | None = None
    gpu_runtime_class: str | None = None
    # How long a pod may take to download, convert and load its model.
    startup_seconds: int = 3600
    # How long pods may have no node before the next hardware is tried.
    unschedulable_seconds: int = 120
    # The same limit, for hardware that a node autoscaler may provision.
    provision_seconds: int = 600
    allow_custom_pods: bool = True
    has_gateway: bool = True
    # The namespaces to watch. None means all.
    namespaces: tuple[str, ...] | None = None
    # Namespaces in which another NetworkPolicy says who may reach models.
    guarded_namespaces: tuple[str, ...] = ()
    resync_seconds: int = 120

    @property
    def progress_deadline_seconds(self) -> int:
        return self.startup_seconds + _SCHEDULE_AND_PULL_SECONDS

    @property
    def for_pods(self) -> list[object]:
        """The settings that can keep a pod from starting. Changing one retries a failed spec."""
        images = [self.runtime_image, self.cuda_image, self.tpu_image, self.xla_image]
        pulling = [self.image_pull_policy, self.image_pull_secrets]
        return [*images, *pulling, self.hub_endpoint, self.gpu_runtime_class, self.startup_seconds]

    def image_for(self, variant: ImageVariant) -> str:
        if variant == "cpu":
            return self.runtime_image
        given = {"cuda": self.cuda_image, "tpu": self.tpu_image, "xla": self.xla_image}[variant]
        tagged = self.runtime_image.partition("@")[0]  # The digest is only the CPU image's.
        if ":" not in tagged.rpartition("/")[2]:
            tagged += ":latest"
        return given or f"{tagged}-{variant}"

"""The `arriero-operator` command."""

import argparse
import asyncio
import errno
import logging
import sys

from kubernetes.client.api_client import ApiClient
from kubernetes.config.config_exception import ConfigException
from kubernetes.config.incluster_config import load_incluster_config
from kubernetes.config.kube_config import load_kube_config

from arriero_operator import names
from arriero_operator.config import Config
from arriero_operator.controller import Controller
from arriero_operator.kube import ApiError, Kube


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=names.OPERATOR,
        description="Runs InferenceServices. Outside a pod, it uses the cluster in KUBECONFIG.",
    )
    add = parser.add_argument
    add("--runtime-image", required=True, help="the image that serves models")
    add(
        "--image-pull-policy",
        choices=["Always", "IfNotPresent", "Never"],
        default=Config.image_pull_policy,
    )
    add("--image-pull-secret", action="append", default=[], help="may be repeated")
    add("--hub-endpoint", help="a mirror of the Hugging Face Hub")
    add(
        "--startup-seconds",
        type=int,
        default=Config.startup_seconds,
        help="how long a pod may take to load its model (default: %(default)s)",
    )
    add("--no-args", action="store_true", help="refuse InferenceServices that set spec.args")
    add(
        "--health-address",
        default="127.0.0.1:8080",
        help="where to serve /health (default: %(default)s)",
    )
    add("--verbose", action="store_true", help="log watches and requests too")
    arguments = parser.parse_args(argv)
    if arguments.startup_seconds < 1:
        parser.error("--startup-seconds must be at least 1")
    return arguments


def connect() -> Kube:
    # The same order as kopf's own login, so that both talk to the same cluster.
    try:
        load_incluster_config()  # type: ignore[no-untyped-call]
    except ConfigException:
        try:
            load_kube_config()  # type: ignore[no-untyped-call]
        except ConfigException:
            sys.exit("No cluster was found: set KUBECONFIG, or run the operator in a pod.")
    kube = Kube(ApiClient())
    # kopf looks for the CRD once, and would idle forever without it.
    try:
        kube.find(names.KIND)
    except ApiError as error:
        if error.code == 404:
            sys.exit("The InferenceService CRD is not installed: run `kubectl apply -f crds/`.")
        sys.exit(f"Cannot list InferenceServices. {error}")
    return kube


def main() -> None:
    arguments = parse_arguments()
    logging.basicConfig(
        level=logging.DEBUG if arguments.verbose else logging.WARNING,
        format="%(asctime)s %(levelname)s %(name)s: %(message)s",
    )
    logger = logging.getLogger("arriero_operator")
    logger.setLevel(logging.INFO)
    config = Config(
        runtime_image=arguments.runtime_image,
        image_pull_policy=arguments.image_pull_policy,
        image_pull_secrets=tuple(arguments.image_pull_secret),
        hub_endpoint=arguments.hub_endpoint,
        startup_seconds=arguments.startup_seconds,
        allow_args=not arguments.no_args,
    )
    controller = Controller(connect(), config)
    logger.info("Watching InferenceServices, to serve them with %s.", config.runtime_image)
    try:
        asyncio.run(controller.run(f"http://{arguments.health_address}/health"))
    except ExceptionGroup as errors:
        if any(getattr(error, "errno", None) == errno.EADDRINUSE for error in errors.exceptions):
            sys.exit(f"{arguments.health_address} is in use: choose another --health-address.")
        raise

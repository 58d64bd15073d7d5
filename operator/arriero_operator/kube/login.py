"""Connects to the cluster at start-up, or exits with the reason."""

import sys
from collections.abc import Sequence

from kubernetes.client.api_client import ApiClient
from kubernetes.config.config_exception import ConfigException
from kubernetes.config.incluster_config import load_incluster_config
from kubernetes.config.kube_config import load_kube_config

from arriero_operator.kube.client import ApiError, Kube
from arriero_operator.objects import names


def connect(namespaces: Sequence[str] | None) -> Kube:
    # The same order as kopf's own login, so that both talk to the same cluster.
    try:
        load_incluster_config()  # type: ignore[no-untyped-call]
    except ConfigException:
        try:
            load_kube_config()  # type: ignore[no-untyped-call]
        except ConfigException:
            sys.exit("No cluster was found: set KUBECONFIG, or run this in a pod.")
    kube = Kube(ApiClient())
    # kopf looks for the CRD once, and would idle forever without it.
    try:
        next(kube.pages(names.KIND, namespaces[0] if namespaces else None))
    except ApiError as error:
        if error.code == 404:
            sys.exit("The InferenceService CRD is not installed: run `kubectl apply -f crds/`.")
        sys.exit(f"Cannot list InferenceServices. {error}")
    return kube

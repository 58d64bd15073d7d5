"""Builds the served model of an embedder or a reranker."""

from arriero.api.served_model import ServedModel
from arriero.backends.loading import LoadRequest
from arriero.cli.options import ServeOptions
from arriero.net.api_keys import ApiKeys
from arriero.planning.plan import Plan


def build_pooling_model(
    options: ServeOptions, plan: Plan, request: LoadRequest, api_keys: ApiKeys | None
) -> ServedModel:
    raise NotImplementedError

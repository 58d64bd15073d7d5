"""What a request gets when the model that it names cannot answer."""

from arriero.errors import RequestError


class UnknownModelError(RequestError):
    status = 404
    code = "model_not_found"


class AdapterLoadingError(RequestError):
    status = 503
    code = "adapter_loading"


class AdapterFailedError(RequestError):
    status = 424  # Clients retry a 5xx at once, and a proxy counts it against the replica.
    code = "adapter_failed"

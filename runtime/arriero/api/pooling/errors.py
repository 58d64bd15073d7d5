"""The refusals that have a status of their own in Text Embeddings Inference (TEI)."""

from arriero.errors import PromptTooLongError, RequestError
from arriero.net.error_formats import NO_INPUTS


class PoolingRequestError(RequestError):
    """Its message never quotes the client, so it is logged whole."""

    tei_status = 422


class NoInputsError(PoolingRequestError):
    code = NO_INPUTS
    tei_status = 400


class TooManyInputsError(PoolingRequestError):
    tei_status = 413


class InputTooLongError(PoolingRequestError):
    code = PromptTooLongError.code
    tei_status = 413


class WrongTaskError(PoolingRequestError):
    """The route is for another kind of model."""

    code = "wrong_task"
    tei_status = 424

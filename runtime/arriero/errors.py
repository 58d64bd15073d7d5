"""Errors that are shown to users as they are: one sentence, with the cause and the remedy."""


class ArrieroError(Exception):
    """Anything else that reaches a user is a bug, and keeps its traceback."""

    reason = "ModelUnusable"
    """One word for programs, which the operator puts in a resource's status."""


class ModelError(ArrieroError):
    """The model cannot be found, read or run."""

    def __init__(self, message: str, reason: str = ArrieroError.reason) -> None:
        super().__init__(message)
        self.reason = reason


class OptionError(ArrieroError):
    """An option cannot take effect."""


class GroupError(ArrieroError):
    """Another host of the model is missing."""


class RequestError(ArrieroError):
    """The request is at fault, and would fail again."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class PromptTooLongError(RequestError):
    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(
            f"The prompt has {tokens} tokens and this server takes at most {limit}; shorten it."
        )
        self.tokens = tokens
        self.limit = limit


class ChatTemplateError(RequestError):
    """The model has no chat template, or its template refuses these messages."""


class OverloadedError(ArrieroError):
    """There is no room now; the same request may succeed later."""


class UnavailableError(ArrieroError):
    """This server is shutting down or its engine has stopped; another replica may answer."""


class GenerationError(ArrieroError):
    """A request failed after it had been accepted."""

"""The error for a request that is rejected before it reaches a route."""


class HttpError(Exception):
    """A status and a message, which each server formats as it does its other errors."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

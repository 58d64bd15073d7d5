"""A request that is turned away before a route sees it."""


class HttpError(Exception):
    """Each server gives it the shape of its own errors."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

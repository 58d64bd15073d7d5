"""Checks the API key, for HTTP and gRPC."""

import hmac


def is_authorized(authorization: str, api_key: str | None) -> bool:
    """Whether an Authorization header has the key as a bearer token. With no key, any passes."""
    if api_key is None:
        return True
    scheme, _, token = authorization.partition(" ")
    matches = hmac.compare_digest(token.strip().encode(), api_key.encode())
    return matches and scheme.lower() == "bearer"

"""Checks the API key, for HTTP and gRPC."""

import hmac
from collections.abc import Mapping


def is_authorized(authorization: str, api_key: str | None) -> bool:
    """Whether an Authorization header has the key as a bearer token. With no key, any passes."""
    if api_key is None:
        return True
    scheme, _, token = authorization.partition(" ")
    matches = hmac.compare_digest(token.strip().encode(), api_key.encode())
    return matches and scheme.lower() == "bearer"


def has_key(headers: Mapping[str, str], api_key: str | None) -> bool:
    """Whether either HTTP header has the key. Anthropic's clients send it in x-api-key."""
    offers = headers.get("authorization", ""), f"Bearer {headers.get('x-api-key', '')}"
    return any(is_authorized(offer, api_key) for offer in offers)

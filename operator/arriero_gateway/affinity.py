"""Chooses a replica by rendezvous hashing with bounded load. It is pure, so gateways agree."""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any

_MESSAGE_CHARACTERS = 1024
_PROMPT_CHARACTERS = 256  # Fewer, as a prompt grows with each turn and only its start is stable.
_PROMPT_TOKENS = 64
_OPENING_MESSAGES = 16
_LOAD_FACTOR = 1.25
_SLACK = 3  # Replicas batch, so a few more requests cost less than a cold prefix does.
_FOLLOW_UP_SLACK = 6  # Moving a later turn to another replica recomputes its whole history.


def prefix_key(request: Mapping[str, Any]) -> bytes:
    """A hash that is equal for every turn of a conversation. Validation is left to the replica."""
    prefix: object = request.get("prompt_cache_key")
    messages, prompt = request.get("messages"), request.get("prompt")
    if not prefix and isinstance(messages, list):
        prefix = _opening(messages)
    elif not prefix:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if isinstance(prompt, str | list):
            prefix = prompt[: _PROMPT_CHARACTERS if isinstance(prompt, str) else _PROMPT_TOKENS]
    return hashlib.blake2b(json.dumps(prefix).encode(), digest_size=16).digest()


def _opening(messages: list[Any]) -> list[str]:
    """The messages up to the first user message, as a system prompt alone is common to many."""
    texts = []
    for message in messages[:_OPENING_MESSAGES]:
        if not isinstance(message, dict):
            break
        content = message.get("content")
        texts.append((content if isinstance(content, str) else str(content))[:_MESSAGE_CHARACTERS])
        if message.get("role") == "user":
            break
    return texts


def is_follow_up(request: Mapping[str, Any]) -> bool:
    """Whether a chat has an assistant message, so that one replica probably has it cached."""
    messages = request.get("messages")
    return isinstance(messages, list) and any(
        isinstance(message, dict) and message.get("role") == "assistant"
        for message in messages[:_OPENING_MESSAGES]
    )


def choose(key: bytes, loads: Mapping[str, int], *, follow_up: bool = False) -> str:
    """The key's highest-ranked replica under the load bound. `loads` counts requests in flight."""
    share = math.ceil(_LOAD_FACTOR * (sum(loads.values()) + 1) / len(loads))
    bound = share + (_FOLLOW_UP_SLACK if follow_up else _SLACK)
    under_bound = (url for url, load in loads.items() if load < bound)
    return max(under_bound, key=lambda url: hashlib.blake2b(key + url.encode()).digest())

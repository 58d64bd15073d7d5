"""Chooses a replica by rendezvous hashing with bounded load. Pure, so all gateways agree."""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any

_MESSAGE_CHARACTERS = 1024
_PROMPT_CHARACTERS = 256  # Fewer, as a prompt grows by turns and only its start stays the same.
_PROMPT_TOKENS = 64
_OPENING_MESSAGES = 16
_LOAD_FACTOR = 1.25
_SLACK = 3  # Replicas batch, so a few more requests cost less than a cold prefix does.
_WARM_SLACK = 6  # A later turn that moves has its whole history computed again.


def prefix_key(request: Mapping[str, Any]) -> bytes:
    """The same for every turn of a conversation. Takes any JSON: the replica is the judge."""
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
    """Up to the user's first words: a system prompt alone would send everyone to one replica."""
    texts = []
    for message in messages[:_OPENING_MESSAGES]:
        if not isinstance(message, dict):
            break
        content = message.get("content")
        texts.append((content if isinstance(content, str) else str(content))[:_MESSAGE_CHARACTERS])
        if message.get("role") == "user":
            break
    return texts


def is_warm(request: Mapping[str, Any]) -> bool:
    """Whether it goes on from an answer, which its first choice is then likely to have cached."""
    messages = request.get("messages")
    return isinstance(messages, list) and any(
        isinstance(message, dict) and message.get("role") == "assistant"
        for message in messages[:_OPENING_MESSAGES]
    )


def choose(key: bytes, loads: Mapping[str, int], *, warm: bool = False) -> str:
    """From each replica's requests in flight to the key's first choice that has room."""
    share = math.ceil(_LOAD_FACTOR * (sum(loads.values()) + 1) / len(loads))
    bound = share + (_WARM_SLACK if warm else _SLACK)
    with_room = (url for url, load in loads.items() if load < bound)
    return max(with_room, key=lambda url: hashlib.blake2b(key + url.encode()).digest())

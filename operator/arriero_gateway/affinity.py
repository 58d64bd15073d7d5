"""Chooses a replica by rendezvous hashing with bounded load. It is pure, so gateways agree."""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any

from arriero.net.phrases import BILLING_PREFIX

_MESSAGE_CHARACTERS = 1024
_PROMPT_CHARACTERS = 256  # Fewer, as a prompt grows with each turn and only its start is stable.
_PROMPT_TOKENS = 64
_OPENING_MESSAGES = 16
_OPENING_PARTS = 16  # Of one message.
_REPLY_ITEMS = ("function_call", "reasoning", "item_reference")
_LOAD_FACTOR = 1.25
_SLACK = 3  # Replicas batch, so a few more requests cost less than a cold prefix does.
_FOLLOW_UP_SLACK = 6  # Moving a later turn to another replica recomputes its whole history.


def prefix_key(request: Mapping[str, Any]) -> bytes:
    """A hash that is equal for every turn of a conversation. Validation is left to the replica."""
    prefix: object = request.get("prompt_cache_key")
    messages, prompt = _first_messages(request), request.get("prompt")
    if not prefix and messages:
        prefix = _texts(request.get("system") or request.get("instructions")) + _opening(messages)
    elif not prefix:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if isinstance(prompt, str | list):
            prefix = prompt[: _PROMPT_CHARACTERS if isinstance(prompt, str) else _PROMPT_TOKENS]
    return hashlib.blake2b(json.dumps(prefix).encode(), digest_size=16).digest()


def _first_messages(request: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Those of a chat or of Anthropic's API, or the input items of the Responses API."""
    given = request.get("messages", request.get("input"))
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    messages = given[:_OPENING_MESSAGES] if isinstance(given, list) else []
    return [message for message in messages if isinstance(message, dict)]


def _opening(messages: list[dict[str, Any]]) -> list[str]:
    """The messages up to the first user message, as a system prompt alone is common to many."""
    texts = []
    for message in messages:
        texts += _texts(message.get("content"))
        if message.get("role") == "user":
            break
    return texts


def _texts(content: object) -> list[str]:
    """Only the text of each part, as clients move cache_control from turn to turn."""
    parts = content[:_OPENING_PARTS] if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return [
        text[:_MESSAGE_CHARACTERS]
        for text in texts
        if isinstance(text, str) and not text.startswith(BILLING_PREFIX)
    ]


def is_follow_up(request: Mapping[str, Any]) -> bool:
    """Whether the model has had a turn, so that one replica probably has the chat cached."""
    return any(
        message.get("role") == "assistant" or message.get("type") in _REPLY_ITEMS
        for message in _first_messages(request)
    )


def choose(key: bytes, loads: Mapping[str, int], *, follow_up: bool = False) -> str:
    """The key's highest-ranked replica under the load bound. `loads` counts requests in flight."""
    share = math.ceil(_LOAD_FACTOR * (sum(loads.values()) + 1) / len(loads))
    bound = share + (_FOLLOW_UP_SLACK if follow_up else _SLACK)
    under_bound = (url for url, load in loads.items() if load < bound)
    return max(under_bound, key=lambda url: hashlib.blake2b(key + url.encode()).digest())

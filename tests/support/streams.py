"""Reads server-sent events down to what a client can tell apart."""

import json


def events_of(data):
    """Asserts that the stream is whole."""
    *events, done = (e[6:] for e in data.split(b"\n\n") if e.startswith(b"data: "))
    assert done == b"[DONE]"
    return [json.loads(event) for event in events]


def answers_of(data):
    """Each choice's chunks, and the usage. Choices interleave as they like, and ids are random."""
    events, answers = events_of(data), {}
    assert not [event for event in events if "error" in event]
    assert len({(event["id"], event["created"]) for event in events}) == 1
    for event in events:
        if usage := event.get("usage"):
            assert usage.pop("prompt_tokens_details")["cached_tokens"] <= usage["prompt_tokens"]
            answers.setdefault("usage", []).append(usage)
        for choice in event["choices"]:
            for call in choice.get("delta", {}).get("tool_calls", ()):
                call["id"] = "id" in call
            answers.setdefault(choice["index"], []).append(choice)
    return answers

"""Reads the Responses API's answers as a strict client does."""

import json
import typing

from openai.types.responses import Response, ResponseStreamEvent

_EVENTS = {
    typing.get_args(model.model_fields["type"].annotation)[0]: model
    for model in typing.get_args(typing.get_args(ResponseStreamEvent)[0])
}
_TEXT_OF = {
    "message": lambda item: item["content"][0]["text"],
    "reasoning": lambda item: item["summary"][0]["text"],
    "function_call": lambda item: item["arguments"],
}


def events_of(data):
    """A whole stream's events, each checked against the SDK's types and the final response."""
    events = []
    for block in data.split(b"\n\n"):
        if block and not block.startswith(b":"):
            name, payload = block.split(b"\n")
            events.append(json.loads(payload.removeprefix(b"data: ")))
            assert name.decode() == f"event: {events[-1]['type']}"
            _EVENTS[events[-1]["type"]].model_validate(events[-1])
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    created, in_progress, *middle, last = events
    assert (created["type"], in_progress["type"]) == ("response.created", "response.in_progress")
    assert (created["response"]["status"], created["response"]["output"]) == ("in_progress", [])
    assert last["type"] == f"response.{last['response']['status']}"

    output, places = last["response"]["output"], [event["output_index"] for event in middle]
    assert places == sorted(places)
    assert set(places) == set(range(len(output)))
    for index, item in enumerate(output):
        added, *inner, done = (event for event in middle if event["output_index"] == index)
        assert (added["type"], added["item"]["id"]) == ("response.output_item.added", item["id"])
        assert (done["type"], done["item"]) == ("response.output_item.done", item)
        assert {event["item_id"] for event in inner} == {item["id"]}
        assert "".join(event.get("delta", "") for event in inner) == _TEXT_OF[item["type"]](item)
    return events


def summary_of(response):
    """Each item's type, or a call's name, with its text."""
    return [(i.get("name", i["type"]), _TEXT_OF[i["type"]](i)) for i in response["output"]]


def respond(server, **body):
    """The whole response, once a streamed one has been found to agree with it."""
    body = {"input": "Weather?", "seed": 1} | body
    reply = server.http.post("/v1/responses", json=body)
    assert reply.status_code == 200, reply.text
    whole = reply.json()
    Response.model_validate(whole)
    stream = server.http.post("/v1/responses", json=body | {"stream": True})
    assert _without_ids(events_of(stream.content)[-1]["response"]) == _without_ids(whole)
    return whole


def refusal(server, status=400, path="/v1/responses", **body):
    reply = server.http.post(path, json={"input": "Weather?"} | body)
    assert reply.status_code == status, reply.text
    return reply.json()["error"]


def _without_ids(value):
    varying = ("id", "call_id", "created_at", "cached_tokens")
    if isinstance(value, dict):
        return {key: _without_ids(each) for key, each in value.items() if key not in varying}
    return list(map(_without_ids, value)) if isinstance(value, list) else value

"""The gateway's journal against the runtime's side of the protocol, cut at every update."""

import json
import re

import pytest

from arriero_gateway.journal import HEADER, VERSION, Journal
from tests.api.test_tools import ASK, IN_TAGS, TOOLS
from tests.support.scripted import ScriptedServer, noisy
from tests.support.streams import answers_of

STREAM = {"stream": True, "stream_options": {"include_usage": True}}
CHAT = {"messages": ASK, "max_tokens": 8}
PATTERN = {"type": "regex", "value": "[a-z]{3,9} [A-Z][a-z]{2,9}!"}
# Each case is a request body and the model's scripted reply, or None to sample one.
CASES = {
    "no seed": (CHAT, None),
    "penalties": (CHAT | {"seed": -5, "frequency_penalty": 2, "repetition_penalty": 3}, None),
    "logprobs": (CHAT | {"logprobs": True, "top_logprobs": 2}, None),
    "choices that end apart": ({"prompt": ["a", "b"], "n": 2, "max_tokens": 5, "stop": "t"}, None),
    "echo": ({"prompt": "One two", "echo": True, "logprobs": 1, "max_tokens": 4}, None),
    "scores alone": (
        {"prompt": ["a b", "c d"], "echo": True, "logprobs": 1, "max_tokens": 0},
        None,
    ),
    "grammar": ({"prompt": "x", "response_format": PATTERN}, "uniform"),
    "stop string": ({"prompt": "x", "stop": "two three five"}, "two three four two three five 6"),
    "split characters": ({"messages": ASK}, "a 🦙 in 安第斯"),
    "tool call": ({"messages": ASK, "tools": TOOLS}, f"Well. {IN_TAGS}"),
}


@pytest.fixture(scope="module")
def server(smollm):
    with ScriptedServer(smollm, identity="first") as running:
        yield running


def post(server, body):
    path = "/v1/chat/completions" if b'"messages"' in body else "/v1/completions"
    return server.http.post(path, content=body, headers={HEADER: VERSION})


def follow(journal, data):
    journal.begin(resumable=True)
    return b"".join(journal.feed(data[at : at + 97]) for at in range(0, len(data), 97))


@pytest.mark.slow
@pytest.mark.parametrize(("fields", "reply"), CASES.values(), ids=CASES)
def test_a_resumed_stream_equals_the_undisturbed_one_wherever_it_is_cut(server, fields, reply):
    script = noisy(server.tokenizer.size)
    if reply == "uniform":
        server.backend.script = lambda tokens: script(tokens).clip(-3)
    elif reply:
        server.say(reply)
    else:
        server.backend.script = script
    body = json.dumps(fields | STREAM).encode()
    whole = post(server, body).raise_for_status().content
    expected = answers_of(follow(Journal(), whole))
    assert answers_of(whole) == expected

    # After each comment, and between the next update's events and their comment.
    comments = list(re.finditer(rb"^:.*\n\n", whole, re.M))
    assert len(comments) > 2
    for cut in [c.end() for c in comments[::2]] + [c.start() for c in comments[1:]] + [-3]:
        journal = Journal()
        seen = follow(journal, whole[:cut])
        rest = post(server, journal.request(body)).raise_for_status().content
        seen += follow(journal, rest[: len(rest) // 2])
        seen += follow(journal, post(server, journal.request(body)).raise_for_status().content)
        assert journal.done
        assert answers_of(seen) == expected
        assert not re.search(rb"^:\w", seen, re.M)
    server.wait_until_idle()


def test_a_stream_has_no_comments_unless_it_asks_in_a_known_version(server):
    for headers in ({}, {HEADER: "2"}):
        response = server.http.post("/v1/chat/completions", json=CHAT | STREAM, headers=headers)
        assert HEADER not in response.headers
        assert not re.search(rb"^:\w", response.content, re.M)


TICKET = {"model": "first", "id": "i", "created": 1, "seed": 2, "prompts": [[900]], "limits": [3]}


@pytest.mark.parametrize(
    ("change", "fields", "words"),
    [
        ({"version": 2}, {}, "arriero_resume.version"),
        ({"ticket": TICKET | {"model": "second"}}, {}, "another model"),
        ({"ticket": TICKET | {"limits": [5000]}}, {}, "higher token limits"),
        ({"ticket": TICKET | {"limits": [-1]}}, {}, "exceeds"),
        ({"ticket": TICKET | {"prompts": [[900] * 2000]}}, {}, "2000 tokens"),
        ({"said": {"1": [5]}}, {}, "another request"),
        ({"said": {"0": [1 << 40]}}, {}, "Token ids in said"),
        ({"said": {"0": [900] * 4}}, {}, "past its own end"),
        ({"said": {"0": [2, 900]}}, {}, "past its own end"),
        ({}, {"response_format": {"type": "regex", "value": "[0-9]+"}}, "grammar"),
        ({}, {"stream": False}, "needs stream"),
    ],
)
def test_invalid_resume_state_is_refused(server, change, fields, words):
    resume = {"version": 1, "ticket": TICKET, "said": {"0": [900]}}
    body = {"prompt": "x", "stream": True, "arriero_resume": resume}
    assert post(server, json.dumps(body).encode()).status_code == 200
    response = post(
        server, json.dumps(body | fields | {"arriero_resume": resume | change}).encode()
    )
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]
    server.wait_until_idle()


def test_a_stream_without_the_protocol_is_forwarded_by_event_and_cannot_be_resumed():
    journal = Journal()
    journal.begin(resumable=False)
    assert journal.feed(b'data: {"a"') == b""
    assert journal.can_retry
    assert journal.feed(b": 1}\r\n\r\ndata: {") == b'data: {"a": 1}\n\n'
    assert not journal.can_retry


def test_a_stream_can_restart_while_nothing_has_been_delivered():
    journal = Journal()
    assert follow(journal, b":ticket {}\n\n:said 0 5\n\n") == b""
    assert journal.discard_ticket()
    assert journal.request(b'{"a":1}') == b'{"a":1}'

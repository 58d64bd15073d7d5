"""TGI's HTTP routes: their shapes and status codes."""

import json
import re

import pytest

from tests.support.scripted import noisy

SCHEMA = {
    "type": "object",
    "properties": {"n": {"enum": [1, 2, 3]}},
    "required": ["n"],
    "additionalProperties": False,
}


def generate(server, inputs="Hello", **parameters):
    return server.http.post("/generate", json={"inputs": inputs, "parameters": parameters})


def events(reply):
    assert reply.headers["content-type"].startswith("text/event-stream")
    return [json.loads(event.removeprefix("data: ")) for event in reply.text.split("\n\n")[:-1]]


def test_a_plain_reply_has_only_the_text_and_timing_headers(server):
    server.say(" big world")
    reply = generate(server)
    assert reply.json() == {"generated_text": " big world"}
    assert (reply.headers["x-prompt-tokens"], reply.headers["x-generated-tokens"]) == ("1", "3")
    assert reply.headers["x-compute-characters"] == "5"
    assert reply.headers["x-total-time"].isdecimal()


def test_details(server):
    server.say(" big")
    details = generate(server, "Hello you", decoder_input_details=True, top_n_tokens=2).json()[
        "details"
    ]
    assert (details["finish_reason"], details["generated_tokens"], details["seed"]) == (
        "eos_token",
        2,
        None,
    )
    assert [(t["text"], t["special"]) for t in details["tokens"]] == [
        (" big", False),
        ("<|im_end|>", True),
    ]
    assert [(t["text"], t["logprob"] is None) for t in details["prefill"]] == [
        ("Hello", True),
        (" you", False),
    ]
    assert [top[0] for top in details["top_tokens"]] == details["tokens"]


def test_the_stream_counts_from_one_and_ends_with_the_whole_text(server):
    server.say(" a🦙")
    body = {"inputs": "Hello", "parameters": {"details": True}}
    *first, last = streamed = events(server.http.post("/generate_stream", json=body))
    assert [event["index"] for event in streamed] == list(range(1, len(streamed) + 1))
    assert "".join(event["token"]["text"] for event in first) == last["generated_text"] == " a🦙"
    assert all(event["generated_text"] is event["details"] is None for event in first)
    assert last["details"] == {
        "finish_reason": "eos_token",
        "generated_tokens": len(streamed),
        "seed": None,
        "input_length": 1,
    }


def test_the_root_route_wraps_its_reply_and_repeats_the_prompt(server):
    server.say(" you")
    body = {"inputs": "Hello", "options": {"wait_for_model": True}}
    assert server.http.post("/", json=body).json() == [{"generated_text": "Hello you"}]
    body |= {"stream": True, "parameters": {"return_full_text": False}}
    assert events(server.http.post("/", json=body))[-1]["generated_text"] == " you"


def test_a_stop_string_stays_in_the_text_even_if_it_ends_inside_a_token(server):
    server.say(" one two three")
    reply = generate(server, stop=["e tw"], details=True).json()
    assert (reply["generated_text"], reply["details"]["finish_reason"]) == (
        " one two",
        "stop_sequence",
    )


def test_only_truncate_cuts_a_prompt_and_it_keeps_the_end(server):
    server.say("!")
    long = " a" * 2000 + " b c"
    assert generate(server, long).json() == {
        "error": "Input validation error: `inputs` must have less than 1023 tokens. Given: 2002",
        "error_type": "validation",
    }
    assert generate(server, long, truncate=3).status_code == 200
    assert server.tokenizer.decode(server.prompts[0]) == " a b c"


def test_sampling_is_on_only_when_asked_for_and_reports_its_seed(server):
    server.backend.script = noisy(server.tokenizer.size)

    def run(**parameters):
        reply = generate(server, max_new_tokens=8, details=True, **parameters).json()
        return reply["generated_text"], reply["details"]["seed"]

    greedy, (text, seed) = run(), run(top_k=500)
    assert greedy == run(seed=1) == run(temperature=0, top_p=1.0, do_sample=True)
    assert run(top_k=500, seed=seed) == (text, seed)
    assert greedy[0] not in (text, run(watermark=True)[0])


def test_best_of_returns_the_likeliest(server):
    server.backend.script = noisy(server.tokenizer.size)
    details = generate(server, best_of=3, do_sample=True, max_new_tokens=5, details=True).json()[
        "details"
    ]
    totals = [
        sum(t["logprob"] for t in d["tokens"]) for d in (details, *details["best_of_sequences"])
    ]
    assert totals == sorted(totals, reverse=True)
    assert len(set(totals)) == 3


@pytest.mark.parametrize(
    "grammar",
    [
        {"type": "regex", "value": r'\{"n": [1-3]\}'},
        {"type": "json", "value": SCHEMA},
        {"type": "json", "value": json.dumps(SCHEMA)},
        {"type": "json_schema", "value": {"name": "n", "schema": SCHEMA}},
    ],
)
def test_grammars(server, grammar):
    assert re.fullmatch(
        r'\{"n": [1-3]\}', generate(server, grammar=grammar).json()["generated_text"]
    )


@pytest.mark.parametrize(
    "parameters",
    [
        {"temperature": -1},
        {"top_k": 0},
        {"max_new_tokens": 0},
        {"frequency_penalty": 3},
        {"best_of": 2},
        {"truncate": 5000},
        {"adapter_id": "mine"},
        {"grammar": {"type": "json", "value": "{"}},
    ],
)
def test_a_broken_rule_gives_422_and_names_the_parameter(server, parameters):
    reply = generate(server, **parameters)
    assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")
    assert next(iter(parameters)) in reply.json()["error"]


def test_tokenize_gives_byte_offsets(server):
    tokens = server.http.post("/tokenize", json={"inputs": "é is here"}).json()
    assert [token["id"] for token in tokens] == server.tokenizer.encode("é is here")
    assert [(t["text"], t["start"], t["stop"]) for t in tokens] == [
        ("é", 0, 2),
        (" is", 2, 5),
        (" here", 5, 10),
    ]


def test_info_has_the_limits(server):
    info = server.http.get("/info").json()
    assert (info["model_id"], info["max_input_tokens"], info["max_total_tokens"]) == (
        "scripted",
        1023,
        1024,
    )

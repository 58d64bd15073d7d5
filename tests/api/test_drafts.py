"""An update that holds several tokens gives each API's client what single tokens would."""

import json

import pytest

from tests.support.scripted import ScriptedServer

TEXT = " one two three four five six seven eight nine ten"
OPENAI = {"prompt": TEXT, "max_tokens": 26, "temperature": 0, "logprobs": 1, "stream": True}
TGI = {"max_new_tokens": 26, "details": True, "top_n_tokens": 1, "seed": 1}


@pytest.fixture(scope="module")
def servers(smollm):
    def copying(tokens):
        return tokens[-10]

    with (
        ScriptedServer(smollm, copying) as plain,
        ScriptedServer(smollm, copying, engine={"max_drafts": 7}) as drafting,
    ):
        yield plain, drafting
        assert drafting.metric("arriero_draft_tokens_accepted_total") > 0


def events(server, path, body):
    lines = server.http.post(path, json=body).text.splitlines()
    return [json.loads(line[5:]) for line in lines if line.startswith("data: {")]


@pytest.mark.parametrize("stop", [[], ["x sev"]])
def test_tgis_stream_is_the_same(servers, stop):
    body = {"inputs": TEXT, "parameters": TGI | {"stop": stop}}
    plain, drafted = (events(server, "/generate_stream", body) for server in servers)
    assert drafted == plain
    assert len(plain) == (7 if stop else 26)


@pytest.mark.parametrize("stop", [[], ["x sev"]])
def test_openais_stream_adds_up_to_the_same(servers, stop):
    def whole(server):
        choices = [
            e["choices"][0] for e in events(server, "/v1/completions", OPENAI | {"stop": stop})
        ]
        scored = [choice["logprobs"] for choice in choices if choice["logprobs"]]
        logprobs = {key: [item for each in scored for item in each[key]] for key in scored[0]}
        return "".join(choice["text"] for choice in choices), choices[-1]["finish_reason"], logprobs

    plain, drafted = map(whole, servers)
    assert drafted == plain
    assert plain[1] == ("stop" if stop else "length")

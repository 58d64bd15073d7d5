"""A real model over three real processes."""

import signal
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tests.multihost.conftest import SMALL
from tests.support.process import Serving
from tests.support.streams import events_of

PROMPTS = [
    "The capital of France is",
    "1, 2, 3, 4, 5,",
    "Monday, Tuesday, Wednesday,",
    "a b c d e f g",
    "def add(a, b):\n    return",
]
OPTIONS = [
    {"logit_bias": {"5": 100}},
    {"response_format": {"type": "regex", "value": "[0-9]{9}"}},
    {"repetition_penalty": 1.5},
]


def answers(http):
    """Six clients for four slots, so that steps mix prefills and decodes."""
    bodies = [{"prompt": prompt} for prompt in PROMPTS]
    bodies += [{"prompt": PROMPTS[1], **options} for options in OPTIONS]

    def ask(body):
        body |= {"max_tokens": 8, "temperature": 0, "logprobs": 2}
        reply = http.post("/v1/completions", json=body).raise_for_status().json()
        return reply["choices"][0]["logprobs"]

    with ThreadPoolExecutor(6) as pool:
        return list(pool.map(ask, bodies))


@pytest.mark.timeout(900)
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_three_hosts_answer_as_one_hold_a_third_each_and_drain_together(backend, hosts, smollm):
    with Serving(smollm, f"--backend={backend}", *SMALL) as one:
        expected = answers(one.http)
    group = hosts(smollm, 3, f"--backend={backend}")
    http = group.serve()
    for ours, theirs in zip(answers(http), expected, strict=True):
        assert ours["tokens"] == theirs["tokens"]
        assert ours["token_logprobs"] == pytest.approx(theirs["token_logprobs"], abs=1e-3)
    assert expected[0]["tokens"][0] == " Paris"
    for process in group.processes:
        assert process.wait_for(r"holds .* layers' weights \((\d+)%")[1] == "33"

    follower = group.processes[2]
    port = follower.wait_for(r"Health is on port (\d+)")[1]
    assert httpx2.get(f"http://127.0.0.1:{port}/health").status_code == 200
    assert httpx2.get(f"http://127.0.0.1:{port}/v1/models").status_code == 421
    body = {"prompt": "a", "max_tokens": 20, "ignore_eos": True, "stream": True}
    with http.stream("POST", "/v1/completions", json=body) as response:
        follower.popen.send_signal(signal.SIGTERM)
        group.processes[0].wait_for("Draining")
        group.processes[0].popen.send_signal(signal.SIGTERM)  # As when a StatefulSet is deleted.
        assert events_of(response.read())[-1]["choices"][0]["finish_reason"] == "length"
    assert [process.wait() for process in group.processes] == [0, 0, 0]

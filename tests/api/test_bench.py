"""`arriero bench`, against our own server and a minimal OpenAI-compatible one."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from arriero.client.connection import connect
from arriero.client.load import Answer, Run, run_workload
from arriero.client.workloads import WORKLOADS
from arriero.errors import RequestError
from tests.support.process import arriero, refusal


@pytest.mark.slow
def test_its_counts_are_the_servers(serve):
    server = serve(api_key="key")
    flags = [f"--url={server.url}/v1", "--api-key=key\n", "--clients=3", "--max-tokens=5"]
    done = arriero("bench", *flags, "--workload=Conversations", "--rounds=2", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["requests"], report["output_tokens"]) == (0, 24, 120)
    assert report["prompt_tokens"] == server.metric("tgi_request_input_length_sum")
    assert report["cached_tokens"] == server.metric("arriero_prompt_tokens_cached_total") > 0
    assert "API key" in refusal("bench", f"--url={server.url}")


def test_the_table(server):
    lines = arriero("bench", f"--url={server.url}", "--max-tokens=4").stdout.splitlines()
    assert lines[4].startswith("Output tokens   32, ")
    assert [line[:16].strip() for line in lines[-2:]] == ["To first token", "Between tokens"]


def test_refused_requests_are_counted_and_fail_the_command(server):
    done = arriero("bench", f"--url={server.url}", "--json", '--extra={"top_p": 7}')
    assert (done.returncode, json.loads(done.stdout)["failed"]) == (1, 8)
    assert "8 of 8 requests failed" in done.stderr
    assert "top_p" in done.stderr


@pytest.mark.parametrize("extra", ["[1]", "{top_k: 1}", '{"a": NaN}'])
def test_extra_must_be_an_object(extra):
    assert "not a JSON object" in refusal("bench", "--url=127.0.0.1:1", f"--extra={extra}")


@pytest.mark.slow
def test_the_shared_prefix_is_shared_within_a_run_and_not_between_runs(serve):
    with connect(serve(pool=8192).url, None, None) as server:
        runs = [run_workload(server, WORKLOADS["shared-prefix"], seed) for seed in "ab"]
    for run in runs:
        assert 7 * 512 < run.report()["cached_tokens"] < 7 * 530


def test_a_long_prompt_is_new_in_each_round(serve):
    with connect(serve(context=4224, pool=16384).url, None, None) as server:
        report = run_workload(server, WORKLOADS["long-prompt"], "a", rounds=2).report()
    assert (report["failed"], report["output_tokens"]) == (0, 128)
    assert report["prompt_tokens"] > 2 * 4096
    assert report["cached_tokens"] < 64


def test_percentiles_are_measured_times():
    answers = [Answer(0, [n / 1000, n / 1000 + 0.5]) for n in range(1, 201)]
    report = Run([*answers, Answer(0, [9.0], error="no")], 4).report()
    expected = {"p50": 100, "p90": 180, "p99": 198, "max": 200}
    assert report["time_to_first_token_ms"] == pytest.approx(expected)
    assert report["time_between_tokens_ms"]["p50"] == pytest.approx(500)
    assert (report["output_tokens_per_second"], report["failed"]) == (100, 1)


@contextlib.contextmanager
def answering(status, *events, separator="\r\n\r\n"):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.end_headers()
            for event in events:
                self.wfile.write(f"data:{event}{separator}".encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        try:
            with connect(f"127.0.0.1:{http.server_port}", None, "theirs") as server:
                yield server
        finally:
            http.shutdown()


def event(**choice):
    return json.dumps({"choices": [choice], "error": None})


WORD, END = event(delta={"content": "a"}), event(finish_reason="stop")
NOT_OPENAI = "The server does not answer as OpenAI's API does; check --url."
USAGE = '{"usage": {"prompt_tokens": 3, "completion_tokens": %s}}'


@pytest.mark.parametrize(
    ("reply", "tokens", "error"),
    [
        ((200, event(delta={"reasoning_content": "so"}), WORD, END), 2, None),
        ((200, WORD, "", END, USAGE % 7, "[DONE]", "not read"), 7, None),
        ((200, END, USAGE % "1e999"), 0, NOT_OPENAI),
        ((200, WORD.replace('"a"', '"a\u2028b"'), END), 1, None),
        ((200, WORD.replace(" ", "\ndata: ", 1), f"{END}\n: a comment"), 1, None),
        ((200, WORD, '{"error": {"message": "It broke."}}'), 0, "It broke."),
        ((200, "<html>"), 0, NOT_OPENAI),
        ((200, " " * (2 << 20)), 0, NOT_OPENAI),
        ((200, WORD, WORD), 0, "The stream ended before the answer did."),
        ((502,), 0, "The server answered with status 502."),
    ],
)
def test_another_server(reply, tokens, error):
    with answering(*reply) as server:
        report = run_workload(server, WORKLOADS["single"], "").report()
    assert (report["output_tokens"], report["first_error"]) == (tokens, error)


@pytest.mark.parametrize(
    ("events", "separator"), [((WORD, END, "[DONE]"), "\n"), (("[DONE]",), "\n\n"), ((), "")]
)
def test_a_stream_without_events_is_an_error(events, separator):
    with (
        answering(200, *events, separator=separator) as server,
        pytest.raises(RequestError, match=r"held no events.*blank line"),
    ):
        list(server.chat({}))

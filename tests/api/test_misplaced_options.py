"""An option takes effect or is refused, wherever it is put."""

import pytest

from arriero.cli import logs, tgi_launcher
from arriero.errors import OptionError

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"response_format": {"type": "json_object", "json_schema": {"schema": {}}}}, "no effect"),
        ({"response_format": {"type": "text", "json_schema": {"schema": {}}}}, "no effect"),
        ({"response_format": {"type": "text", "schema": {}}}, "no effect"),
        ({"chat_template_kwargs": {"tools": []}}, "tools is a field"),
        ({"chat_template_kwargs": {"add_generation_prompt": False}}, "prompt is a field"),
    ],
)
def test_chat_refuses_what_it_would_not_use(server, fields, message):
    reply = server.http.post("/v1/chat/completions", json=CHAT | fields)
    assert (reply.status_code, message in reply.text) == (400, True)


@pytest.mark.parametrize("path", ["/", "/generate", "/generate_stream"])
def test_a_parameter_outside_parameters_is_refused(server, path):
    reply = server.http.post(path, json={"inputs": "a", "max_new_tokens": 1})
    assert (reply.status_code, "max_new_tokens belongs in parameters" in reply.text) == (422, True)


def test_documents_reach_the_template(serve):
    server = serve(template={"default": "{{ documents | tojson }}"})
    server.say("!")
    for variables in ({}, {"documents": ["a"]}):
        server.http.post("/v1/chat/completions", json=CHAT | {"chat_template_kwargs": variables})
    assert [server.tokenizer.decode(prompt) for prompt in server.prompts] == ["null", '["a"]']


def test_our_log_level_wins_over_the_launchers(monkeypatch):
    levels = []
    monkeypatch.setattr(logs, "set_up_logging", lambda level, *_, **__: levels.append(level))
    monkeypatch.setenv("ARRIERO_LOG_LEVEL", "DEBUG")
    with pytest.raises(OptionError, match="sharded"):
        tgi_launcher.serve("model", logger_level="INFO", sharded=True)
    assert levels == ["DEBUG"]

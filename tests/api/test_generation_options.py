"""Other servers' options: those that end or show output, and those that are only accepted."""

import logging

import pytest

from arriero.api.http.bodies import note_ignored
from arriero.model.generation_config import GenerationConfig
from tests.support.scripted import noisy
from tests.support.streams import events_of

ASK = [{"role": "user", "content": "Hello"}]


def complete(server, **body):
    reply = server.http.post("/v1/completions", json={"prompt": "a", "temperature": 0} | body)
    assert reply.status_code == 200, reply.text
    [choice] = reply.json()["choices"]
    return choice["text"], choice["finish_reason"], reply.json()["usage"]["completion_tokens"]


def test_min_tokens_holds_back_every_way_to_stop(server):
    [two] = server.tokenizer.vocabulary.encode(" two")
    server.backend.script = lambda tokens: server.tokenizer.eos_id
    assert complete(server, min_tokens=3)[1:] == ("stop", 4)
    server.backend.script = lambda tokens: two
    assert complete(server, min_tokens=3, stop="two") == (" two two two ", "stop", 4)
    text, reason, count = complete(server, min_tokens=3, stop_token_ids=[two])
    assert ("two" in text, reason, count) == (False, "stop", 4)


def test_a_finished_grammar_ends_a_reply_before_min_tokens(server):
    assert complete(server, min_tokens=50, guided_choice=["yes"])[:2] == ("yes", "stop")


def test_a_stop_token_ends_the_reply_unseen(server):
    server.say(" one two three")
    stop = server.tokenizer.vocabulary.encode(" two")
    assert complete(server, stop_token_ids=stop) == (" one", "stop", 2)


def test_special_tokens_are_shown_on_request(server):
    server.say(" one<repo_name> two")
    assert complete(server)[0] == " one two"
    assert complete(server, skip_special_tokens=False)[0] == " one<repo_name> two"
    body = {"messages": ASK, "skip_special_tokens": False}
    [choice] = server.http.post("/v1/chat/completions", json=body).json()["choices"]
    assert choice["message"]["content"] == " one<repo_name> two"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"min_tokens": 3, "max_tokens": 2}, "min_tokens"),
        ({"stop_token_ids": [-1]}, "stop_token_ids"),
        ({"tfs_z": 0.5}, "tfs_z"),
        ({"dry_multiplier": 0.8, "dry_base": 1.75}, "dry_multiplier"),
        ({"repeat_last_n": 64, "repeat_penalty": 1.1}, "repeat_last_n"),
        ({"repeat_last_n": 0, "presence_penalty": 1}, "repeat_last_n"),
        ({"top_n_sigma": 1}, "top_n_sigma"),
        ({"functions": [{"name": "tide"}]}, "functions"),
        ({"function_call": {"name": "tide"}}, "function_call"),
        ({"return_progress": True}, "return_progress"),
        ({"reasoning_format": "none"}, "reasoning_format"),
        ({"n_predict": 1, "max_tokens": 2}, "max_tokens and n_predict are one option"),
        ({"repeat_penalty": 1, "repetition_penalty": 2}, "and repeat_penalty are one option"),
        ({"reasoning_effort": "vast"}, "reasoning_effort"),
    ],
)
def test_an_option_that_cannot_take_effect_is_named(server, options, named):
    reply = server.http.post("/v1/chat/completions", json={"messages": ASK} | options)
    assert (reply.status_code, named in reply.json()["error"]["message"]) == (400, True)


def test_hints_and_neutral_values_are_accepted_with_one_line_in_the_log(server, caplog):
    options = {"store": True, "verbosity": "low", "mirostat": 0, "mirostat_tau": 5, "tfs_z": 1.0}
    note_ignored.cache_clear()
    with caplog.at_level(logging.INFO):
        for _ in range(2):
            body = {"messages": ASK, "max_tokens": 1} | options
            assert server.http.post("/v1/chat/completions", json=body).status_code == 200
    assert [caplog.text.count(f"sent {name},") for name in options] == [1] * len(options)


@pytest.mark.parametrize(
    "options",
    [
        {"repeat_last_n": 64},
        {"repeat_last_n": 0, "repeat_penalty": 1},
        {"repeat_last_n": -1, "repeat_penalty": 1.1},
        {"repeat_last_n": 1024, "repeat_penalty": 1.1},  # The whole context.
        {"top_n_sigma": 0},
        {"top_n_sigma": -1},
        {"functions": [], "function_call": "none"},
        {"function_call": "auto"},
        {"return_progress": False},
        {"reasoning_format": "deepseek"},
        {"reasoning_format": "auto"},
        {"n_predict": 1},
        {"repeat_penalty": 1.1, "repetition_penalty": 1.1},
    ],
    ids=str,
)
def test_a_neutral_value_is_accepted(server, options):
    body = {"messages": ASK, "max_tokens": 1} | options
    assert server.http.post("/v1/chat/completions", json=body).status_code == 200
    assert complete(server, max_tokens=1, add_special_tokens=True, **options)[2] == 1


def test_a_window_is_refused_for_the_models_own_penalty_too(serve):
    server = serve(defaults=GenerationConfig(repetition_penalty=1.1))
    body = {"prompt": "a", "max_tokens": 1, "repeat_last_n": 64}
    for stream in (False, True):
        reply = server.http.post("/v1/completions", json=body | {"stream": stream})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "repeat_last_n")
    assert complete(server, **body, repetition_penalty=1)[2] == 1


def test_the_seed_minus_one_is_a_random_one(server):
    server.backend.script = noisy(server.tokenizer.size)

    def replies(seed):
        return {complete(server, seed=seed, temperature=1, max_tokens=12) for _ in range(2)}

    assert (len(replies(-1)), len(replies(-2))) == (2, 1)


def test_usage_may_come_with_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": [5, 6], "max_tokens": 3, "stream": True, "stream_options": options}
    usages = [e["usage"] for e in events_of(server.http.post("/v1/completions", json=body).content)]
    counts = [(usage["prompt_tokens"], usage["completion_tokens"]) for usage in usages]
    assert counts == [(2, 1), (2, 2), (2, 3), (2, 3)]


def test_allowed_tools_narrow_the_choice(server):
    tools = [{"type": "function", "function": {"name": name}} for name in ("tide", "time")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    reply = server.openai.chat.completions.create(
        model="", messages=ASK, tools=tools, tool_choice=choice, parallel_tool_calls=False
    )
    assert [call.function.name for call in reply.choices[0].message.tool_calls] == ["time"]

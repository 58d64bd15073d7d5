"""The OpenAI routes, through OpenAI's own SDK."""

import json
import math
import re

import openai
import pydantic
import pytest

from arriero.model.generation_config import GenerationConfig
from tests.support.scripted import continuation, counting, noisy

HELLO = [{"role": "user", "content": "Hello"}]
VOCABULARY = 49152


def chat(server, **options):
    return server.openai.chat.completions.create(model="any", **{"messages": HELLO} | options)


def complete(server, prompt="Hello", **options):
    return server.openai.completions.create(model="any", prompt=prompt, **options)


def chat_both_ways(server, **options):
    """The text and the finish reason, which must not depend on streaming."""
    whole = chat(server, **options).choices[0]
    chunks = [chunk.choices[0] for chunk in chat(server, stream=True, **options)]
    assert chunks[0].delta.role == "assistant"
    assert "".join(chunk.delta.content or "" for chunk in chunks) == whole.message.content
    assert [chunk.finish_reason for chunk in chunks if chunk.finish_reason] == [whole.finish_reason]
    return whole.message.content, whole.finish_reason


def test_the_model_is_listed(server):
    assert [model.id for model in server.openai.models.list()] == ["scripted"]
    assert server.openai.models.retrieve("scripted").id == "scripted"


@pytest.mark.parametrize("text", ["🦙龘", "a ... b , c", "  two\n\nlines\u2028 "])
def test_text_arrives_unchanged(server, text):
    server.say(text)
    assert chat_both_ways(server) == (text, "stop")


def test_a_limit_in_mid_character_is_no_error(server):
    server.say("ok🦙")
    assert chat_both_ways(server, max_tokens=2) == ("ok", "length")


@pytest.mark.parametrize(
    ("stop", "text"),
    [("wo thr", "One t"), (["four", "tw"], "One "), (["five!"], "One two three four five")],
)
def test_stop_strings_are_cut_off(server, stop, text):
    server.say("One two three four five")
    assert chat_both_ways(server, stop=stop) == (text, "stop")


def test_a_special_token_is_hidden_but_can_be_a_stop_string(server):
    server.say("One<|im_start|> two")
    assert chat_both_ways(server) == ("One two", "stop")
    assert chat_both_ways(server, stop="<|im_start|>") == ("One", "stop")


def test_without_a_limit_a_long_reply_arrives_whole(server):
    server.say(list(range(5000, 5300)))
    reply = chat(server, max_tokens=None)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (301, "stop")


def test_max_completion_tokens_wins(server):
    reply = chat(server, max_completion_tokens=3, max_tokens=50)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")


def test_ignore_eos_runs_to_the_limit(server):
    server.say("Hi")
    assert chat(server, max_tokens=7, extra_body={"ignore_eos": True}).usage.completion_tokens == 7


def test_asking_for_more_than_the_cap_or_the_context_ends_with_length(serve):
    server = serve(context=256, limits={"max_new_tokens": 20})
    for prompt_length, expected in ((10, 20), (250, 6)):
        reply = complete(server, [7] * prompt_length, max_tokens=5000)
        assert reply.usage.completion_tokens == expected
        assert reply.choices[0].finish_reason == "length"
    assert server.http.get("/info").json()["max_new_tokens"] == 20


def test_a_prompt_past_the_context_is_refused_before_the_stream_with_both_numbers(serve):
    with pytest.raises(openai.BadRequestError, match="300 tokens > 255") as caught:
        complete(serve(context=256), [7] * 300, stream=True)
    assert caught.value.code == "context_length_exceeded"


def test_usage_comes_last_and_only_when_asked_for(server):
    server.say("Hi there")
    chat(server)
    usage = chat(server).usage
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], usage)
    assert all(chunk.choices and not chunk.usage for chunk in [*chunks, *chat(server, stream=True)])


def test_neutral_values_give_a_greedy_answer(server):
    server.backend.script = script = noisy(VOCABULARY)
    neutral = {"top_p": 1, "frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}}
    reply = complete(server, [7], temperature=0, max_tokens=5, **neutral)
    best = continuation(lambda tokens: int(script(tokens).argmax()), [7], 5)
    assert reply.choices[0].text == server.tokenizer.decode(best)


def test_the_models_defaults_apply_and_a_request_overrides_them(serve):
    server = serve(noisy(VOCABULARY), defaults=GenerationConfig(top_k=1, temperature=0.6))

    def texts(**options):
        return {c.text for c in complete(server, n=4, max_tokens=6, seed=1, **options).choices}

    assert texts() == texts(temperature=0, extra_body={"top_k": 0})
    assert len(texts(extra_body={"top_k": 0})) == 4


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"min_p": 1}, {"top_p": 0.001}])
def test_filters_reach_the_sampler(server, narrow):
    server.backend.script = noisy(VOCABULARY)
    greedy = complete(server, temperature=0, max_tokens=8).choices[0].text
    assert complete(server, max_tokens=8, seed=3).choices[0].text != greedy
    assert complete(server, max_tokens=8, seed=3, extra_body=narrow).choices[0].text == greedy


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 1.2}]
)
def test_penalties_and_bias_reach_the_sampler(server, penalty):
    server.backend.script = lambda _: 1000
    options = {"max_tokens": 2, "temperature": 0, "logit_bias": {"1001": 49}}
    decode = server.tokenizer.decode
    assert complete(server, **options).choices[0].text == decode([1000, 1000])
    assert complete(server, extra_body=penalty, **options).choices[0].text == decode([1000, 1001])


def test_choices_differ_and_repeat_with_their_seed(server):
    server.backend.script = noisy(VOCABULARY)
    options = {"prompt": ["A", "B c"], "n": 2, "seed": -7, "max_tokens": 6}
    reply = complete(server, **options)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert len({choice.text for choice in reply.choices}) == 4
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 24)
    streamed = [""] * 4
    for chunk in complete(server, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [choice.text for choice in reply.choices]


def test_prompts_may_be_lists_of_token_ids(server):
    reply = complete(server, [[5, 6], [7]], max_tokens=3)
    expected = [server.tokenizer.decode(continuation(counting, p, 3)) for p in ([5, 6], [7])]
    assert [choice.text for choice in reply.choices] == expected


def test_chat_logprobs_give_the_bytes_of_partial_characters(server):
    server.say("a🦙")
    entries = chat(server, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries[:-1]).decode() == "a🦙"
    assert all(e.top_logprobs[0].token == e.token and len(e.top_logprobs) == 2 for e in entries)
    assert math.exp(entries[0].logprob) == pytest.approx(1)
    chunks = [
        c.choices[0].logprobs for c in chat(server, logprobs=True, top_logprobs=2, stream=True)
    ]
    assert [entry for chunk in chunks if chunk for entry in chunk.content] == entries


def test_a_last_assistant_message_can_be_continued(server):
    server.say("ris")
    messages = [*HELLO, {"role": "assistant", "content": "Pa"}]
    chat(server, messages=messages, extra_body={"continue_final_message": True})
    assert server.tokenizer.decode(server.prompts[0]).endswith("assistant\nPa")


class Llama(pydantic.BaseModel):
    woolly: bool
    legs: int = pydantic.Field(ge=2, le=4)


def test_a_json_schema_is_enforced_on_every_choice(server):
    reply = server.openai.chat.completions.parse(
        model="any", messages=HELLO, response_format=Llama, n=3, seed=0
    )
    assert all(isinstance(choice.message.parsed, Llama) for choice in reply.choices)


def test_json_object_and_regex_formats(server):
    server.say('{"a": [1]}')
    assert json.loads(chat_both_ways(server, response_format={"type": "json_object"})[0]) == {
        "a": [1]
    }
    pattern = {"type": "regex", "value": r"[0-9]{3}/(é|x)"}
    assert re.fullmatch(
        pattern["value"], chat_both_ways(server, response_format=pattern, seed=1)[0]
    )


def schema(value):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": value}}
    }


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"temperature": -1}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"n": 257}, "n"),
        ({"max_tokens": "many"}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": HELLO * 4097}, "4096"),
        ({"messages": [{"role": "robot"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"stop": "x" * 1025}, "stop"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"logit_bias": {str(n): 1 for n in range(1025)}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"best_of": 2}, "best_of is not supported"),
        ({"mirostat": 1}, "mirostat is not supported"),
        ({"tool_choice": "required"}, "tool_choice"),
        (schema({"type": "llama"}), "response_format"),
        (schema({"$ref": "https://example.com/schema"}), "response_format"),
        (schema(nested(64)), "64 deep"),
        (schema({"description": "x" * 300_000}), "bytes"),
        ({"response_format": {"type": "regex", "value": "("}}, "response_format"),
    ],
)
def test_bad_options_are_named_in_openais_shape(server, options, named):
    reply = server.http.post("/v1/chat/completions", json={"messages": HELLO} | options)
    assert reply.status_code == 400
    error = reply.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert named in error["message"]
    assert len(error["message"]) < 400


def test_other_servers_options_are_accepted_at_their_defaults(server):
    ignored = {"user": "u", "store": False, "best_of": 1, "mirostat": None, "max_tokens": 1}
    assert server.http.post("/v1/completions", json={"prompt": "a"} | ignored).status_code == 200


@pytest.mark.parametrize(
    ("template", "message"),
    [({}, "no chat template"), ({"default": "{{ raise_exception('Not so') }}"}, "Not so")],
)
def test_a_template_fault_is_the_requests_error(serve, template, message):
    with pytest.raises(openai.BadRequestError, match=message):
        chat(serve(template=template))

"""A schema within the stated limits works, or is refused as the request's fault."""

import json

import grpc
import pytest

from arriero.engine.grammar import MAX_PROPERTIES
from tests.support.router import Shard

ASK = [{"role": "user", "content": "Hello"}]
WIDEST = {"type": "object", "properties": {f"p{n}": {} for n in range(MAX_PROPERTIES)}}
ANSWER = f'{{"p0": 1, "p{MAX_PROPERTIES - 1}": "a", "other": [2]}}'
CALL = f'<tool_call>\n{{"name": "f", "arguments": {ANSWER}}}\n</tool_call>'


def complete(server, schema, max_tokens=60):
    body = {"prompt": "a", "max_tokens": max_tokens, "temperature": 0}
    return server.http.post(
        "/v1/completions", json=body | {"response_format": {"type": "json", "schema": schema}}
    )


def generate(server, schema):
    parameters = {"max_new_tokens": 60, "grammar": {"type": "json", "value": schema}}
    return server.http.post("/generate", json={"inputs": "a", "parameters": parameters})


def on_shard(server, schema):
    parameters = {"grammar": json.dumps(schema), "grammar_type": "GRAMMAR_TYPE_JSON"}
    with Shard(server.socket) as shard:
        return shard.generate("a", 60, parameters=parameters)[-1].generated_text.text


@pytest.mark.slow
def test_every_property_may_be_optional(serve):
    server = serve(context=8192, pool=8192, step_tokens=8192)  # The prompt describes the tool.
    server.say(ANSWER)
    assert complete(server, WIDEST).json()["choices"][0]["text"] == ANSWER
    assert generate(server, WIDEST).json()["generated_text"] == ANSWER
    assert on_shard(server, WIDEST) == ANSWER
    server.say(CALL)
    tools = [{"type": "function", "function": {"name": "f", "parameters": WIDEST}}]
    reply = server.openai.chat.completions.create(
        model="", messages=ASK, tools=tools, tool_choice="required", temperature=0
    )
    assert reply.choices[0].message.tool_calls[0].function.arguments == ANSWER


def requiring(value, **more):
    return {"type": "object", "properties": {"a": value}, "required": ["a"], **more}


LOOP = requiring({"$ref": "#/$defs/b"}, **{"$defs": {"b": {"$ref": "#/$defs/b"}}})


@pytest.mark.parametrize(
    ("schema", "remedy"),
    [
        ({"enum": [[n] for n in range(6000)]}, "fewer alternatives"),
        (requiring({"$ref": "#"}), "no recursion that cannot end"),
        (LOOP, "leads only to itself"),
        ({"patternProperties": {f"^k{n}_": {} for n in range(201)}}, "within 200"),
    ],
    ids=["alternatives", "endless", "loop", "patterns"],
)
def test_what_cannot_be_followed_is_the_requests_fault(server, schema, remedy):
    server.say('{"a": 1}')
    reply = complete(server, schema)
    assert (reply.status_code, remedy in reply.text) == (400, True)


def test_a_late_fault_is_the_requests_in_every_protocol(server):
    server.say('{"a": 1}')
    assert generate(server, LOOP).status_code == 422
    with pytest.raises(grpc.RpcError, match="leads only to itself") as caught:
        on_shard(server, LOOP)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    "schema",
    [
        requiring({"const": "ab " * 60_000}),
        requiring({"type": "array", "minItems": 10**9, "items": {"const": 1}}),
        requiring({"type": "string", "pattern": "^(a{1000}){1000}$"}),
    ],
    ids=["constant", "items", "pattern"],
)
def test_a_huge_fixed_text_is_not_spelt_out_ahead(server, schema):
    assert complete(server, schema, max_tokens=12).json()["choices"][0]["text"].startswith('{"a": ')

"""Each server's fields for a constrained answer, and which schemas are strict."""

import json

import pytest

ROUTES = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}]},
    "/v1/completions": {"prompt": "Hello"},
}
SEVEN = {"const": 7}
A_SET = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}


def ask(server, fields, path="/v1/chat/completions"):
    return server.http.post(path, json=ROUTES[path] | {"max_tokens": 20, "temperature": 0} | fields)


def answer(reply):
    choice = reply.json()["choices"][0]
    return choice["text"] if "text" in choice else choice["message"]["content"]


def wrapped(**json_schema):
    return {"response_format": {"type": "json_schema", "json_schema": json_schema}}


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"json": SEVEN, "disable_any_whitespace": True}},
        {"structured_outputs": {"regex": "7", "json_object": False, "whitespace_pattern": None}},
        {"structured_outputs": {"choice": ["7"]}},
        {"structured_outputs": {"grammar": 'root ::= "7"'}},
        {"guided_json": json.dumps(SEVEN), "guided_decoding_backend": "outlines"},
        {"guided_regex": "^7$", "response_format": {"type": "text"}},
        {"guided_choice": ["7"]},
        {"guided_grammar": 'start: "7"'},
        {"grammar": "root ::= [7]"},
        {"json_schema": SEVEN, "grammar": ""},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_each_field_constrains_both_routes(server, fields):
    server.say("Seven.")
    assert [answer(ask(server, fields, path)) for path in ROUTES] == ["7", "7"]


@pytest.mark.parametrize(
    "fields", [{"structured_outputs": {"json_object": True}}, wrapped(name="n"), wrapped()]
)
def test_with_no_schema_the_answer_is_any_object(server, fields):
    server.say('{"a": 1}')
    assert answer(ask(server, fields)) == '{"a": 1}'
    server.say("Seven.")
    assert answer(ask(server, fields)).startswith("{")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"guided_regex": "a", "grammar": 'root ::= "a"'}, "guided_regex and grammar both"),
        (wrapped() | {"guided_json": {}}, "response_format and guided_json both"),
        ({"structured_outputs": {"regex": "a", "json": {}}}, "json and structured_outputs.regex"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"structured_outputs": {"disable_additional_properties": True}}, "additional_properties"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_json": 7}, "guided_json must be a JSON object"),
        ({"guided_json": r'{"const": "\ud800"}'}, "guided_json is not valid JSON"),
        ({"guided_json": '{"items":' * 65 + "{}" + "}" * 65}, "nests over 64"),
        ({"guided_json": '{"items":' * 999 + "{}" + "}" * 999}, "nests over 64"),
        ({"guided_grammar": r'start: %json {"const": "\ud800"}'}, "is not valid JSON"),
        ({"grammar": "root ::= <|im_start|>"}, "names a token"),
        (wrapped(type="integer"), "schema is missing"),
        (wrapped(schema={}, strict="yes"), "true or false"),
        (wrapped(schema=A_SET, strict=True), "uniqueItems, at the property tags"),
    ],
)
def test_a_refusal_names_the_field(server, fields, message):
    reply = ask(server, fields)
    assert (reply.status_code, message in reply.text) == (400, True)


def test_a_schema_as_text_may_be_as_deep_as_an_object(server):
    text = '{"const": 7, "default": ' + "[" * 63 + "]" * 63 + "}"
    assert [answer(ask(server, {"guided_json": s})) for s in (text, json.loads(text))] == ["7"] * 2


def test_a_schema_that_is_not_strict_is_relaxed(server):
    server.say(said := '{"tags": [1, 2]}')
    for fields in (
        wrapped(schema=A_SET),
        wrapped(schema=A_SET, strict=None),
        {"guided_json": A_SET},
    ):
        assert answer(ask(server, fields)) == said
    parameters = {"grammar": {"type": "json", "value": A_SET}}
    reply = server.http.post("/generate", json={"inputs": "a", "parameters": parameters})
    assert reply.json()["generated_text"] == said

import json

import openai
import pytest

from tests.clients.tides import (
    ANSWER,
    DESCRIPTION,
    FORECAST,
    INSTRUCTIONS,
    MODEL,
    PARAMETERS,
    QUESTION,
    THOUGHTS,
    TOO_LONG,
    Forecast,
)

# The SDK's parsing helpers take only strict tools.
TOOL = {"name": "tide", "description": DESCRIPTION, "parameters": PARAMETERS, "strict": True}


@pytest.fixture
def client(server):
    with openai.OpenAI() as client:
        yield client


def complete(client, stream, **request):
    if not stream:
        return client.chat.completions.parse(model=MODEL, **request).choices[0]
    with client.chat.completions.stream(model=MODEL, **request) as events:
        return events.get_final_completion().choices[0]


def respond(client, stream, **request):
    if not stream:
        return client.responses.parse(model=MODEL, **request)
    with client.responses.stream(model=MODEL, **request) as events:
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        response = events.get_final_response()
    assert "".join(deltas) == response.output_text
    return response


def thoughts_in(response):
    [item] = [item for item in response.output if item.type == "reasoning"]
    return "".join(part.text for part in item.content)


def test_chat_completions(client, harbour, stream, structured):
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": QUESTION}]
    request = {"messages": messages, "tools": [{"type": "function", "function": TOOL}]}
    request |= {"response_format": Forecast} if structured else {}

    first = complete(client, stream, **request)
    assert (first.finish_reason, first.message.content or "") == ("tool_calls", "")
    messages.append(first.message)
    for call in first.message.tool_calls:
        height = harbour.tide(**call.function.parsed_arguments)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": str(height)})
    last = complete(client, stream, **request)

    harbour.check_loop(thoughts_replayed=True)
    assert [choice.message.reasoning_content for choice in (first, last)] == THOUGHTS
    assert last.finish_reason == "stop"
    assert last.message.parsed == FORECAST if structured else last.message.content == ANSWER


@pytest.mark.parametrize("history", ["replayed", "stored"])
def test_responses(client, harbour, stream, structured, history):
    request = {"instructions": INSTRUCTIONS, "tools": [{"type": "function", **TOOL}]}
    request |= {"text_format": Forecast} if structured else {}

    first = respond(client, stream, input=QUESTION, **request)
    assert [item.type for item in first.output] == ["reasoning", "function_call", "function_call"]
    results = [
        {
            "type": "function_call_output",
            "call_id": call.call_id,
            "output": str(harbour.tide(**json.loads(call.arguments))),
        }
        for call in first.output[1:]
    ]
    if history == "stored":
        request |= {"input": results, "previous_response_id": first.id}
    else:
        request |= {"input": [{"role": "user", "content": QUESTION}, *first.output, *results]}
    last = respond(client, stream, **request)

    harbour.check_loop(thoughts_replayed=True)
    assert [thoughts_in(first), thoughts_in(last)] == THOUGHTS
    assert last.status == "completed"
    assert last.output_parsed == FORECAST if structured else last.output_text == ANSWER


@pytest.mark.parametrize(("ask", "field"), [(complete, "messages"), (respond, "input")])
def test_a_long_prompt_has_openais_code(client, stream, ask, field):
    with pytest.raises(openai.BadRequestError) as raised:
        ask(client, stream, **{field: [{"role": "user", "content": TOO_LONG}]})
    assert raised.value.code == "context_length_exceeded"

import anthropic
import pytest

from tests.clients.tides import (
    ANSWER,
    API_KEY,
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

TOOLS = [{"name": "tide", "description": DESCRIPTION, "input_schema": PARAMETERS}]
ASKED = [{"role": "user", "content": QUESTION}]


@pytest.fixture
def client(server):
    with anthropic.Anthropic() as client:
        yield client


def send(client, stream, **request):
    request |= {"model": MODEL, "max_tokens": 2048}
    if not stream:
        return client.messages.parse(**request)
    with client.messages.stream(**request) as events:
        text = "".join(events.text_stream)
        message = events.get_final_message()
    assert text == "".join(block.text for block in message.content if block.type == "text")
    return message


def test_messages(client, harbour, stream, structured):
    request = {"system": INSTRUCTIONS, "tools": TOOLS}
    request |= {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    request |= {"output_format": Forecast} if structured else {}

    first = send(client, stream, messages=ASKED, **request)
    assert [block.type for block in first.content] == ["thinking", "tool_use", "tool_use"]
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": str(harbour.tide(**call.input))}
        for call in first.content[1:]
    ]
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    last = send(client, stream, messages=ASKED + turns, **request)

    harbour.check_loop(thoughts_replayed=True)
    assert (first.stop_reason, last.stop_reason) == ("tool_use", "end_turn")
    thinking, text = last.content
    assert [first.content[0].thinking, thinking.thinking] == THOUGHTS
    assert last.parsed_output == FORECAST if structured else text.text == ANSWER


def test_the_sdks_own_tool_runner(client, harbour, stream):
    @anthropic.beta_tool
    def tide(port: str, days: int, high: bool) -> str:
        """Gives the height of the tide in metres."""
        return str(harbour.tide(port, days, high))

    runner = client.beta.messages.tool_runner(
        model=MODEL,
        max_tokens=2048,
        system=INSTRUCTIONS,
        messages=ASKED,
        tools=[tide],
        stream=stream,
    )
    assert runner.until_done().content[-1].text == ANSWER
    harbour.check_loop(thoughts_replayed=True)


def test_count_tokens_gives_the_length_of_the_prompt(client, server):
    request = {"system": INSTRUCTIONS, "tools": TOOLS, "messages": ASKED}
    counted = client.messages.count_tokens(model=MODEL, **request).input_tokens
    usage = send(client, False, **request).usage
    [prompt] = server.prompts()
    assert counted == prompt["tokens"] == usage.input_tokens + (usage.cache_read_input_tokens or 0)


def test_the_key_may_come_in_x_api_key(client):
    """The SDK sends a bearer token. Its older releases and other clients send this header."""

    def ask(key):
        headers = {"Authorization": anthropic.omit, "X-Api-Key": key}
        return send(client, False, messages=ASKED, extra_headers=headers)

    assert ask(API_KEY).type == "message"
    with pytest.raises(anthropic.AuthenticationError) as raised:
        ask("wrong")
    assert raised.value.body["error"]["type"] == "authentication_error"


def test_a_long_prompt_is_an_invalid_request(client, stream):
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as raised:
        send(client, stream, messages=[{"role": "user", "content": TOO_LONG}])
    assert raised.value.body["error"]["type"] == "invalid_request_error"

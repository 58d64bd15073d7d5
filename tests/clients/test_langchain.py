import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

from tests.clients.tides import (
    ANSWER,
    FORECAST,
    INSTRUCTIONS,
    MODEL,
    QUESTION,
    THOUGHTS,
    TOO_LONG,
    Forecast,
)

pytestmark = pytest.mark.parametrize("api", ["chat", "responses", "messages"])


@pytest.fixture
def model(server, api):
    if api == "messages":
        return ChatAnthropic(model=MODEL)
    return ChatOpenAI(model=MODEL, use_responses_api=api == "responses" or None)


def run(agent, stream):
    question = {"messages": [{"role": "user", "content": QUESTION}]}
    if not stream:
        return agent.invoke(question)
    # It is the mode `messages` that makes the model stream.
    events = list(agent.stream(question, stream_mode=["messages", "values"]))
    assert any(mode == "messages" and data[0].type == "AIMessageChunk" for mode, data in events)
    return [data for mode, data in events if mode == "values"][-1]


def test_an_agent(harbour, model, api, stream, structured):
    schema = Forecast if structured else None
    agent = create_agent(model, [harbour.tide], system_prompt=INSTRUCTIONS, response_format=schema)
    state = run(agent, stream)

    replies = [message for message in state["messages"] if message.type == "ai"]
    assert [reply.text for reply in replies] == ["", "" if structured else ANSWER]
    assert state.get("structured_response") == (FORECAST if structured else None)
    # ChatOpenAI drops the thoughts of a chat completion.
    harbour.check_loop(thoughts_replayed=api != "chat")
    if api != "chat":
        assert [reply.content_blocks[0]["reasoning"] for reply in replies] == THOUGHTS


def test_with_structured_output(model, stream):
    calls = [{"name": "tide", "args": {}, "id": port} for port in ("Vigo", "Bilbao")]
    messages = [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "Vigo", "content": "3.7"},
        {"role": "tool", "tool_call_id": "Bilbao", "content": "4.2"},
    ]
    chain = model.with_structured_output(Forecast)
    assert (list(chain.stream(messages))[-1] if stream else chain.invoke(messages)) == FORECAST


def test_a_long_prompt_raises_its_own_type(model, stream):
    with pytest.raises(ContextOverflowError):
        list(model.stream(TOO_LONG)) if stream else model.invoke(TOO_LONG)

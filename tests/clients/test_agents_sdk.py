import asyncio

import pytest
from agents import Agent, OpenAIChatCompletionsModel, ReasoningItem, Runner, function_tool
from openai import AsyncOpenAI

from tests.clients.tides import (
    ANSWER,
    FORECAST,
    INSTRUCTIONS,
    MODEL,
    QUESTION,
    THOUGHTS,
    Forecast,
)


async def run(agent, stream, **options):
    if not stream:
        return await Runner.run(agent, QUESTION, **options)
    result = Runner.run_streamed(agent, QUESTION, **options)
    raw = [e.data async for e in result.stream_events() if e.type == "raw_response_event"]
    text = "".join(event.delta for event in raw if event.type == "response.output_text.delta")
    assert (
        Forecast.model_validate_json(text) if agent.output_type else text
    ) == result.final_output
    return result


@pytest.fixture(scope="module")
def loop():
    """The SDK keeps one HTTP client for the process, which belongs to one event loop."""
    with asyncio.Runner() as runner:
        yield runner


@pytest.mark.parametrize("api", ["responses", "previous_response_id", "chat"])
def test_an_agent(harbour, loop, api, stream, structured):
    agent = Agent(
        name="Pilot",
        instructions=INSTRUCTIONS,
        model=OpenAIChatCompletionsModel(MODEL, AsyncOpenAI()) if api == "chat" else MODEL,
        tools=[function_tool(harbour.tide)],
        output_type=Forecast if structured else None,
    )
    chained = api == "previous_response_id"
    result = loop.run(run(agent, stream, auto_previous_response_id=chained))

    assert result.final_output == (FORECAST if structured else ANSWER)
    harbour.check_loop(thoughts_replayed=api != "chat")
    items = [item.raw_item for item in result.new_items if isinstance(item, ReasoningItem)]
    assert [item.summary[0].text for item in items] == THOUGHTS

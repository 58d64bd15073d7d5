import asyncio

import pytest
from pydantic_ai import Agent, ThinkingPart
from pydantic_ai.exceptions import ModelContextWindowExceededError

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

# Plain `openai` is the Responses API.
pytestmark = pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])


async def run(agent, stream, prompt):
    async with agent:
        if not stream:
            result = await agent.run(prompt)
            return result.output, result.all_messages()
        async with agent.run_stream(prompt) as result:
            return await result.get_output(), result.all_messages()


def thoughts_in(messages):
    return [part.content for m in messages for part in m.parts if isinstance(part, ThinkingPart)]


def test_an_agent(harbour, provider, stream, structured):
    agent = Agent(
        f"{provider}:{MODEL}",
        instructions=INSTRUCTIONS,
        tools=[harbour.tide],
        output_type=Forecast if structured else str,
    )
    output, messages = asyncio.run(run(agent, stream, QUESTION))

    assert output == (FORECAST if structured else ANSWER)
    harbour.check_loop(thoughts_replayed=True)
    assert thoughts_in(messages) == THOUGHTS


def test_a_long_prompt_raises_its_own_type(server, provider, stream):
    with pytest.raises(ModelContextWindowExceededError):
        asyncio.run(run(Agent(f"{provider}:{MODEL}"), stream, TOO_LONG))

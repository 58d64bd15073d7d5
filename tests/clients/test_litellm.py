import json

import litellm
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

TOOL = {"name": "tide", "description": DESCRIPTION, "parameters": PARAMETERS}

pytestmark = [
    pytest.mark.parametrize("provider", ["openai", "openai/responses", "anthropic"]),
    # pydantic remarks on LiteLLM's own types.
    pytest.mark.filterwarnings("ignore:.*`ReadOnly` qualifier", "ignore:Pydantic serializer"),
]


def complete(provider, stream, **request):
    reply = litellm.completion(f"{provider}/{MODEL}", stream=stream, **request)
    return (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message


def test_completion(harbour, provider, stream, structured):
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": QUESTION}]
    request = {"messages": messages, "tools": [{"type": "function", "function": TOOL}]}

    first = complete(provider, stream, **request)
    assert not first.content
    messages.append(first)
    for call in first.tool_calls:
        height = harbour.tide(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": str(height)})
    # Only now, as for Anthropic's API LiteLLM turns a format into a forced call.
    last = complete(provider, stream, response_format=Forecast if structured else None, **request)

    if structured:
        assert Forecast.model_validate_json(last.content) == FORECAST
    else:
        assert last.content == ANSWER
    harbour.check_loop(thoughts_replayed=True)
    assert [first.reasoning_content, last.reasoning_content] == THOUGHTS


def test_a_long_prompt_raises_its_own_type(server, provider, stream):
    with pytest.raises(litellm.ContextWindowExceededError):
        complete(provider, stream, messages=[{"role": "user", "content": TOO_LONG}])

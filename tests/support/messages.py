"""Reads a stream of Anthropic's Messages API, and asserts that its events are in order."""

import json

from tests.support.tool_calls import CITY

THINKER = r"""{% if tools %}<|im_start|>system
{{ tools | tojson }} Call one in <tool_call> tags.<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for c in m.tool_calls or [] %}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
TOOLS = [{"name": "weather", "input_schema": CITY}, {"name": "time", "input_schema": {}}]


def named_events(data):
    events = []
    for event in data.split(b"\n\n"):
        if event and not event.startswith(b":"):
            name, payload = event.split(b"\n")
            events.append(json.loads(payload.removeprefix(b"data: ")))
            assert name == b"event: " + events[-1]["type"].encode()
    return events


def message_of(data):
    start, *events, last, stop = named_events(data)
    assert [event["type"] for event in (start, last, stop)] == [
        *("message_start", "message_delta", "message_stop")
    ]
    blocks, block = [], None
    for event in events:
        assert event["index"] == len(blocks)
        assert (block is None) == (event["type"] == "content_block_start")
        if block is None:
            block = event["content_block"]
        elif event["type"] == "content_block_stop":
            blocks.append(block)
            block = None
        elif (delta := event["delta"])["type"] == "input_json_delta":
            block["input"] = json.loads(delta["partial_json"])
        else:
            key = delta["type"].removesuffix("_delta")
            block[key] += delta[key]
    assert block is None
    return start["message"] | last["delta"] | {"content": blocks, "usage": last["usage"]}


def comparable(message):
    """Without what differs between two requests: ids, and the share that was cached."""
    usage = dict(message["usage"])
    usage["input_tokens"] += usage.pop("cache_read_input_tokens")
    content = [
        block | {key: bool(block[key]) for key in block.keys() & {"id", "signature"}}
        for block in message["content"]
    ]
    return message | {"id": message["id"][:4], "content": content, "usage": usage}

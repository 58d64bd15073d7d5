"""Renders a conversation and its tools as a prompt, with the model's chat template."""

import json
from typing import Any

from arriero.chat.messages import Conversation, Message
from arriero.chat.tools import CLOSE_TAG, OPEN_TAG, Tool, ToolConfig, tool_style
from arriero.model.tokenizer.chat_template import ChatTemplate

Json = dict[str, Any]

TOOL_PROMPT = (
    "You can call these functions:\n{functions}\n\nTo call one, reply with:\n"
    + OPEN_TAG
    + '\n{{"name": "the function\'s name", "arguments": {{...}}}}\n'
    + CLOSE_TAG
)


def render_prompt(template: ChatTemplate, conversation: Conversation, tools: ToolConfig) -> str:
    """Call it off the event loop: a template may be slow on a long conversation."""
    messages = [_template_message(message) for message in conversation.messages]
    functions = [_template_function(tool) for tool in tools.offered]
    if tool_style(template) == "prompted":
        _inline_tools(messages, functions)
        functions = []
    return template.render(
        messages,
        tools=[{"type": "function", "function": function} for function in functions],
        add_generation_prompt=conversation.add_generation_prompt,
        continue_final_message=conversation.continue_final_message,
        variables=conversation.template_variables,
    )


def _template_function(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {key: value for key, value in function.items() if value is not None}


def _template_message(message: Message) -> Json:
    result: Json = {"role": message.role, "content": message.content, **message.extra}
    if message.tool_calls:  # Templates test for the key, so an empty list is left out.
        result["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for call in message.tool_calls
        ]
    return result


def _inline_tools(messages: list[Json], functions: list[Json]) -> None:
    """Rewrites tools, calls and results as plain text, for a template that would drop them."""
    for index, message in enumerate(messages):
        texts = [message["content"]] if message["content"] else []
        for call in message.pop("tool_calls", ()):
            written = json.dumps(call["function"], ensure_ascii=False)
            texts.append(f"{OPEN_TAG}\n{written}\n{CLOSE_TAG}")
        content = "\n".join(texts)
        if message["role"] in ("tool", "ipython"):
            response = f"<tool_response>\n{content}\n</tool_response>"
            messages[index] = {"role": "user", "content": response}
        else:
            message["content"] = content
    if functions:
        listing = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
        # It joins the first message, because some templates reject a system message.
        first = messages[0]
        first["content"] = f"{TOOL_PROMPT.format(functions=listing)}\n\n{first['content']}"

"""Renders a conversation and its tools as a prompt, with the model's chat template."""

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from arriero.chat import conventions
from arriero.chat.messages import Conversation, Message
from arriero.chat.shape import Json, MessageShape, template_messages
from arriero.chat.syntax import CallSyntax
from arriero.chat.tools import Tool
from arriero.errors import ChatTemplateError
from arriero.model.tokenizer.chat_template import ChatTemplate

TOOL_PROMPT = "You can call these functions:\n{functions}\n\nTo call one, reply with:\n{example}"


@dataclass(frozen=True)
class Renderer:
    template: ChatTemplate
    shape: MessageShape = dataclasses.field(default_factory=MessageShape)
    calls: CallSyntax = conventions.HERMES
    """For what the template leaves out: telling the model how to call, or its earlier calls."""

    def render(self, conversation: Conversation, tools: Sequence[Tool]) -> str:
        """Call it off the event loop: a template may be slow on a long conversation."""
        functions = [_function(tool) for tool in tools]
        if functions and self.shape.lists_tools:
            # Many templates fail on a tool that leaves out what OpenAI's API calls optional.
            for listed in (functions, [_completed(function) for function in functions]):
                with contextlib.suppress(ChatTemplateError):
                    return self._render(conversation, conversation.messages, listed)
        messages = conversation.messages
        if functions:
            messages = self._with_listing(messages, functions)
        return self._render(conversation, messages, [])

    def render_natively(self, conversation: Conversation, tools: Sequence[Tool]) -> str:
        """Like `render`, with no second try and no listing of our own."""
        return self._render(conversation, conversation.messages, list(map(_function, tools)))

    def _render(
        self, conversation: Conversation, messages: Sequence[Message], functions: list[Json]
    ) -> str:
        return self.template.render(
            template_messages(messages, self.shape, self.calls),
            tools=[{"type": "function", "function": function} for function in functions],
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            variables=_variables(conversation),
        )

    def _with_listing(self, messages: Sequence[Message], functions: list[Json]) -> list[Message]:
        listing = TOOL_PROMPT.format(
            functions="\n".join(json.dumps(f, ensure_ascii=False) for f in functions),
            example=self.calls.write([("the function's name", ...)]),
        )
        # It joins the first message, as a new system message would replace the template's own.
        first = dataclasses.replace(messages[0], content=f"{listing}\n\n{messages[0].content}")
        return [first, *messages[1:]]


def _variables(conversation: Conversation) -> Json:
    effort, thinking = conversation.reasoning_effort, conversation.thinking
    variables: Json = {}
    if effort:
        variables["reasoning_effort"] = effort
        thinking = effort != "none" if thinking is None else thinking
    if thinking is not None:  # Templates know the switch by one of these names.
        variables["enable_thinking"] = variables["thinking"] = thinking
    return variables | conversation.template_variables


def _function(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {key: value for key, value in function.items() if value is not None}


def _completed(function: Json) -> Json:
    schema: dict[str, Any] = {"type": "object", "properties": {}, "required": []}
    schema |= function.get("parameters", {})
    if isinstance(properties := schema["properties"], dict):
        schema["properties"] = {
            key: {"description": "", **value} if isinstance(value, dict) else value
            for key, value in properties.items()
        }
    return {"name": function["name"], "description": "", **function, "parameters": schema}

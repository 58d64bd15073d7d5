"""Builds the grammar that constrains a reply to valid tool calls."""

import json

from arriero.chat.tools import CLOSE_TAG, OPEN_TAG, NamedTool, ToolConfig, ToolStyle
from arriero.engine.grammar import Grammar, json_rule
from arriero.errors import RequestError

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def build_grammar(
    config: ToolConfig, style: ToolStyle, answer: Grammar | None = None
) -> Grammar | None:
    """Returns the grammar of the whole reply, or None if the reply is unconstrained.

    `answer` is the grammar of a reply that calls no tool. Calls are constrained if one is forced,
    if a tool is strict, or if there is an `answer`.
    """
    tools, choice = config.offered, config.choice
    if isinstance(choice, NamedTool):
        tools = [tool for tool in tools if tool.name == choice.name]
    forced = choice not in ("none", "auto")
    if forced and not tools:
        raise RequestError("tool_choice asks for a tool that is not in tools.", "tool_choice")
    if not tools or not (forced or answer or any(tool.strict for tool in tools)):
        return answer

    key = "parameters" if style == "llama" else "arguments"
    rules = [f"call: {' | '.join(f'call_{index}' for index in range(len(tools)))}"]
    schemas = [{"type": "object"} | (tool.parameters or _NO_PARAMETERS) for tool in tools]
    for index, (tool, schema) in enumerate(zip(tools, schemas, strict=True)):
        # These match JSON's own lexemes. With one long literal, the lexer would commit to a call
        # at the first brace, and a JSON answer would be impossible.
        lexemes = ("{", '"name"', ": ", f'"{tool.name}"', ", ", f'"{key}"', ": ")
        head = " ".join(map(json.dumps, lexemes))
        rules.append(f'call_{index}: {head} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {json_rule(schema, 'tools')}")

    several = config.parallel_calls and not isinstance(choice, NamedTool)
    if style == "llama":
        calls, calls_or_text = "call", r"call | /[^{\s](?s:.*)/"
    else:
        rules.append(rf'rest: "\n" call "\n{CLOSE_TAG}"')
        calls = f'"{OPEN_TAG}" rest' + (rf' ("\n{OPEN_TAG}" rest)*' if several else "")
        # Any text is allowed, but once it opens a tag, a valid call must follow.
        rules += ["TEXT: /(?s:.*)/", f'lead[lazy]: TEXT "{OPEN_TAG}"']
        calls_or_text = "(lead rest)* TEXT"
    if forced:
        start = calls
    elif answer is None:
        start = calls_or_text
    else:
        start = f"{calls} | answer"
        rules.append(f"answer: {answer.start}")
        schemas += answer.schemas
    return Grammar(start, "tools", tuple(rules), tuple(schemas))

"""Tells the model about tools, and holds it to their schemas where the request demands that."""

import json
from typing import Any, Literal

import pydantic_core

from arriero.api.openai.schema import ChatBody, Function, Message, Tool
from arriero.api.openai.tool_parser import CLOSE_TAG, OPEN_TAG
from arriero.engine.grammar import Grammar, json_rule
from arriero.errors import RequestError
from arriero.model.tokenizer.chat_template import ChatTemplate

Style = Literal["llama", "tagged", "taught"]
"""Llama 3.1's bare JSON; JSON in <tool_call> tags; or the latter, where only we explain it."""

_LESSON = (
    "You can call these functions:\n{functions}\n\nTo call one, reply with:\n"
    + OPEN_TAG
    + '\n{{"name": "the function\'s name", "arguments": {{...}}}}\n'
    + CLOSE_TAG
)
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def style_of(template: ChatTemplate) -> Style:
    source = template.tool_source
    if "tools" in source and OPEN_TAG in source and "<function=" not in source:
        return "tagged"
    if "tools" in source and ("ipython" in source or '"parameters": ' in source):
        return "llama"
    return "taught"


def render_prompt(template: ChatTemplate, body: ChatBody, style: Style) -> str:
    messages = [_for_template(message) for message in body.messages]
    offered = [
        {"type": "function", "function": _described(tool.function)}
        for tool in (body.tools if body.tool_choice != "none" else ())
    ]
    if style == "taught":
        messages, offered = _teach(messages, offered), []
    return template.render(
        messages,
        tools=offered,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        variables=body.chat_template_kwargs,
    )


def _described(function: Function) -> dict[str, Any]:
    return function.model_dump(exclude_none=True, exclude={"strict"})


def _for_template(message: Message) -> dict[str, Any]:
    """Templates test for the key `tool_calls`, and encode the arguments themselves."""
    result = message.model_dump(exclude={"tool_calls"})
    if message.role == "developer":
        result["role"] = "system"
    if message.tool_calls:
        result["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": call.function.name,
                    "arguments": _decoded(call.function.arguments),
                },
            }
            for call in message.tool_calls
        ]
    return result


def _decoded(arguments: object) -> object:
    if not isinstance(arguments, str):
        return arguments
    try:
        # Unlike json.loads, it refuses half a surrogate pair, which no tokenizer takes.
        return pydantic_core.from_json(arguments or "{}")
    except ValueError:
        return arguments  # The model itself may have written it so.


def _teach(messages: list[dict[str, Any]], offered: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Puts tools, calls and results into plain text, for a template that would drop them."""
    plain = []
    for message in messages:
        texts = [message["content"]] if message["content"] else []
        for call in message.pop("tool_calls", ()):
            written = json.dumps(call["function"], ensure_ascii=False)
            texts.append(f"{OPEN_TAG}\n{written}\n{CLOSE_TAG}")
        content = "\n".join(texts)
        if message["role"] in ("tool", "ipython"):
            plain.append(
                {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
            )
        else:
            plain.append(message | {"content": content})
    if offered:
        functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in offered)
        lesson = _LESSON.format(functions=functions)
        # Not a new system message: some templates refuse one.
        plain[0]["content"] = f"{lesson}\n\n{plain[0]['content']}"
    return plain


def grammar_for(body: ChatBody, style: Style) -> Grammar | None:
    answer = body.response_format.grammar("response_format")
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    if isinstance(choice, Tool):
        functions = [f for f in functions if f.name == choice.function.name]
    forced = choice not in ("none", "auto")
    if forced and not functions:
        raise RequestError("tool_choice asks for a tool that is not in tools.", "tool_choice")
    strict = any(function.strict for function in functions)
    if choice == "none" or not functions or not (forced or strict or answer):
        return answer

    key = "parameters" if style == "llama" else "arguments"
    rules = [f"call: {' | '.join(f'call_{index}' for index in range(len(functions)))}"]
    schemas = [{"type": "object"} | (f.parameters or _NO_PARAMETERS) for f in functions]
    for index, (function, schema) in enumerate(zip(functions, schemas, strict=True)):
        # Cut as JSON's own lexemes are, or the lexer could not leave a call for a JSON answer.
        lexemes = ("{", '"name"', ": ", f'"{function.name}"', ", ", f'"{key}"', ": ")
        head = " ".join(map(json.dumps, lexemes))
        rules.append(f'call_{index}: {head} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {json_rule(schema, 'tools')}")

    several = body.parallel_tool_calls and not isinstance(choice, Tool)
    if style == "llama":
        calls, free = "call", r"call | /[^{\s](?s:.*)/"
    else:
        rules.append(rf'rest: "\n" call "\n{CLOSE_TAG}"')
        calls = f'"{OPEN_TAG}" rest' + (rf' ("\n{OPEN_TAG}" rest)*' if several else "")
        # Any text, but once it opens a tag, a valid call must follow.
        rules += ["TEXT: /(?s:.*)/", f'lead[lazy]: TEXT "{OPEN_TAG}"']
        free = "(lead rest)* TEXT"
    if forced:
        start = calls
    elif answer is None:
        start = free
    else:
        start = f"{calls} | answer"
        rules.append(f"answer: {answer.start}")
        schemas += answer.schemas
    return Grammar(start, "tools", tuple(rules), tuple(schemas))

"""Checks chat templates: `python -m scripts.check_templates FOLDER_OR_FILE...`.

For each .jinja file, our prompt must equal transformers' wherever that loses nothing. A turn that
the template renders must parse back to its thoughts, content and calls, however it is cut.
"""

import argparse
import json
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from arriero.api.openai.convert import to_chat_request
from arriero.api.openai.schema import ChatInput
from arriero.chat.format import ChatFormat
from arriero.chat.learning.probe import ANSWERS, ASK, Probe
from arriero.chat.markup import TAG
from arriero.chat.messages import Conversation, Message, ToolCall
from arriero.chat.parts import Content, Part, Thought, ToolCallDelta, joined
from arriero.chat.request import ChatRequest
from arriero.chat.tools import Tool, ToolConfig
from arriero.errors import ChatTemplateError
from arriero.model.tokenizer.base import Tokenizer, offsets_of_pieces
from arriero.model.tokenizer.chat_template import ChatTemplate

Json = dict[str, Any]

_BOS, _EOS = "<s>", "</s>"
_PROPERTIES = {
    "port": {"type": "string", "description": "Where."},
    "code": {"type": "string", "description": "A postcode."},
    "days": {"type": "integer", "description": "How long."},
    "metric": {"type": "boolean", "description": "Which units."},
    "kinds": {"type": "array", "items": {"type": "string"}, "description": "Which tides."},
}
TOOLS = [
    Tool(name, "Looks it up.", {"type": "object", "properties": _PROPERTIES, "required": []})
    for name in ("tide", "tide_table")
]
# The postcode is a string that looks like a number.
_ARGUMENTS = {
    "port": 'A "Coruña" <b>',
    "code": "15001",
    "days": 2,
    "metric": True,
    "kinds": ["ebb"],
}
CALLS = [ToolCall("tide", _ARGUMENTS, "a1b2c3d4e"), ToolCall("tide_table", {}, "f5g6h7i8j")]
THOUGHT, ANSWER = "Is 1 < 2?\nIt [surely] is.", "High water is at six.\n\nBring {boots}."
# Tags by which a template shows that its model thinks, whether or not we have learned it.
_THINKING_TAG = re.compile(r"think|thought|inner|channel|FINAL", re.IGNORECASE)


class _Bytes:
    """A token for each byte, so that all markup reaches the parser as text."""

    special_ids = (256, 257)

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def piece(self, token: int) -> bytes:
        return bytes([token]) if token < 256 else (_BOS, _EOS)[token - 256].encode()

    def offsets(self, text: str) -> list[tuple[int, int]]:
        return offsets_of_pieces(text, map(self.piece, self.encode(text)))


TOKENIZER = Tokenizer(_Bytes(), size=258, bos_id=256, adds_bos=False, eos_id=257, end_ids=())


@dataclass(frozen=True)
class Report:
    """Each value is "ok", another word that is no failure, or "FAILED: " and the reason."""

    prompt: str
    thoughts: str
    calls: str

    @property
    def failed(self) -> bool:
        return any(value.startswith("FAILED") for value in vars(self).values())


def check(source: str) -> Report:
    try:
        ChatTemplate.check_syntax(source)
    except jinja2.TemplateSyntaxError as error:
        return Report(f"FAILED: line {error.lineno}: {error.message}", "none", "none")
    chat = ChatFormat(ChatTemplate({"default": source}, TOKENIZER), TOKENIZER)
    return Report(
        _check_prompts(source, chat), _check_thoughts(source, chat), _check_calls(source, chat)
    )


def _conversations() -> Iterator[tuple[str, list[Json], bool]]:
    """Each has a name, messages, and whether tools are offered."""
    system, ask = {"role": "system", "content": "zSystem"}, {"role": "user", "content": "zAsk"}
    answer, more = {"role": "assistant", "content": "zAnswer"}, {"role": "user", "content": "zMore"}
    calls = [
        {"id": c.id, "type": "function", "function": {"name": name, "arguments": c.arguments}}
        for c, name in zip(CALLS, ("zFirst", "zSecond"), strict=True)
    ]
    results = [{"role": "tool", "content": f"zResult{c.id}", "tool_call_id": c.id} for c in CALLS]
    caller: Json = {"role": "assistant", "content": ""}
    one: list[Json] = [ask, caller | {"tool_calls": calls[:1]}, results[0]]
    yield "a question", [ask], False
    yield "a chat", [system, ask, answer, more], False
    yield "tools", [system, ask], True
    yield "a call", one, True
    yield "a call with no tools offered", one, False
    yield "two calls", [ask, caller | {"tool_calls": calls}, *results, answer, more], True
    yield "thoughts", [ask, one[1] | {"reasoning_content": "zThought"}, results[0]], True


def _check_prompts(source: str, chat: ChatFormat) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template  # It takes seconds.

    functions = (
        {"name": t.name, "description": t.description, "parameters": t.parameters} for t in TOOLS
    )
    offered = [{"type": "function", "function": function} for function in functions]
    compared = 0
    for name, messages, with_tools in _conversations():
        tools = offered if with_tools else None
        try:
            rendered = render_jinja_template(
                conversations=[messages],
                tools=tools,  # type: ignore[arg-type]
                chat_template=source,
                add_generation_prompt=True,
                bos_token=_BOS,
                eos_token=_EOS,
            )
        except Exception:  # transformers cannot render it, so there is nothing to equal.
            continue
        expected = rendered[0][0]  # The prompts come first, and there is one.
        given = json.dumps([messages, tools], ensure_ascii=False)
        texts = re.findall(r"z[A-Z]\w+|Coruña|Looks it up", given)
        if not all(text in expected for text in texts):
            continue
        body = ChatInput.model_validate({"messages": messages, "tools": tools})
        try:
            if "".join(chat.render(to_chat_request(body))) != expected:
                return f"FAILED: it differs for {name}"
        except ChatTemplateError as error:
            return f"FAILED: {error}"
        compared += 1
    return "ok" if compared else "not compared"


def _check_thoughts(source: str, chat: ChatFormat) -> str:
    thoughts = chat.syntax.thoughts
    if thoughts is None:
        tags = [tag for tag in TAG.findall(source) if _THINKING_TAG.search(tag)]
        return f"FAILED: {tags[0]} was not learned" if tags else "none"
    for reply in (Message("assistant", ANSWER), Message("assistant", tool_calls=CALLS)):
        reply = Message("assistant", reply.content, reply.tool_calls, reasoning=THOUGHT)
        if THOUGHT in "".join(_rendered(chat, reply)):
            return _round_trip(chat, reply)
    # The template never renders thoughts, so they are written as its prompt leads the model to.
    prompt = Probe(chat.renderer, TOOLS).opening(thinking=True)
    opening = "" if prompt.rstrip().endswith(thoughts.opening) else thoughts.opening
    text = f"{opening}\n{THOUGHT}\n{thoughts.closing}\n\n{ANSWER}"
    return _compare(chat, prompt, text, (THOUGHT, ANSWER, [])).replace("ok", "ok, not rendered")


def _check_calls(source: str, chat: ChatFormat) -> str:
    if not chat.renderer.shape.writes_calls:
        return "FAILED: it renders no call" if "tool_calls" in source else "none"
    calls = CALLS if chat.renderer.shape.parallel_calls else CALLS[:1]
    replies = [
        Message("assistant", ANSWER),
        Message("assistant", tool_calls=calls, reasoning=THOUGHT),
        Message("assistant", tool_calls=CALLS[1:]),
    ]
    if chat.renderer.shape.thoughts_beside_content:
        replies.append(Message("assistant", ANSWER, calls, reasoning=THOUGHT))
    results = (_round_trip(chat, reply) for reply in replies)
    return next((result for result in results if result != "ok"), "ok")


def _rendered(chat: ChatFormat, reply: Message) -> tuple[str, str]:
    """The end of the prompt, and what the model would write for this turn before its end token."""
    probe = Probe(chat.renderer, TOOLS)
    thinking, thoughts = bool(reply.reasoning), chat.syntax.thoughts
    turn, opening = probe.turn(reply, thinking), probe.opening(thinking)
    prompt = probe.header(turn, thinking)
    text = turn.removeprefix(prompt)
    if thoughts and THOUGHT in text and opening.rstrip().endswith(thoughts.opening):
        prompt, text = opening, text[text.index(THOUGHT) :]
    last_call = text.rfind(reply.tool_calls[-1].name) if reply.tool_calls else 0
    for end in TAG.findall(probe.turn(ANSWERS).partition(ANSWERS.content)[2])[-1:]:
        text = text[:last_call] + text[last_call:].partition(end)[0]
    return prompt, text.rstrip()


def _round_trip(chat: ChatFormat, reply: Message) -> str:
    prompt, text = _rendered(chat, reply)
    thought, content = (part if part in text else "" for part in (reply.reasoning, reply.content))
    calls = [(call.name, call.arguments) for call in reply.tool_calls]
    return _compare(chat, prompt, text, (thought, content, calls))


def _compare(chat: ChatFormat, prompt: str, text: str, expected: object) -> str:
    request = ChatRequest(Conversation([ASK]), ToolConfig(TOOLS))
    plan = chat.plan(request, TOKENIZER.vocabulary.encode(prompt))
    for chunks in (list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))):
        parser = plan.new_parser()
        parts = [part for chunk in chunks for part in parser.push(chunk)] + parser.finish()
        if (found := _summary(parts)) != expected:
            return f"FAILED: {text!r} gives {found!r}"
    return "ok"


def _summary(parts: Sequence[Part]) -> object:
    thought, content = (
        "".join(p.text for p in parts if isinstance(p, k)) for k in (Thought, Content)
    )
    calls = [part for part in joined(parts) if isinstance(part, ToolCallDelta)]
    try:
        # Space around content is the template's, and not the message's.
        return thought, content.strip(), [(c.name, json.loads(c.arguments)) for c in calls]
    except ValueError:
        return calls


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="Templates, or folders of them.")
    files = []
    for path in parser.parse_args(arguments).paths:
        inside = sorted(p for p in path.rglob("*") if p.suffix.lower() == ".jinja")
        if not (inside or path.is_file()):
            parser.error(f"{path} is neither a file nor a folder with .jinja files")
        files += inside or [path]
    totals: dict[str, Counter[str]] = {name: Counter() for name in ("prompt", "thoughts", "calls")}
    failed = False
    for file in files:
        report = check(file.read_text(encoding="utf-8-sig"))
        print(f"{file.name}: " + "; ".join(f"{key} {value}" for key, value in vars(report).items()))
        failed |= report.failed
        for key, value in vars(report).items():
            totals[key][value.partition(":")[0]] += 1
    print()
    for key, counts in totals.items():
        print(f"{key}: " + "; ".join(f"{count} {value}" for value, count in counts.most_common()))
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""A model's way of chatting: how a request becomes a prompt, and how the reply is read."""

from dataclasses import dataclass
from typing import Any

from arriero.chat.grammar import build_grammar
from arriero.chat.parts import Content, Part, ToolCallDelta
from arriero.chat.render import render_prompt
from arriero.chat.request import ChatRequest
from arriero.chat.tool_parser import create_parser
from arriero.chat.tools import tool_style
from arriero.engine.grammar import Grammar
from arriero.model.tokenizer.base import Tokenizer
from arriero.model.tokenizer.chat_template import ChatTemplate


class _Parser:
    thinking = False

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def push(self, text: str, final: bool = False) -> list[Part]:
        text, calls = self._inner.push(text, final) if self._inner else (text, [])
        deltas = [ToolCallDelta(c.index, c.name, c.arguments) for c in calls]
        return [*([Content(text)] if text else []), *deltas]

    def finish(self, text: str = "", cut: bool = False) -> list[Part]:
        return self.push(text, True)


@dataclass(frozen=True)
class ReplyPlan:
    grammar: Grammar | None
    visible_tokens: frozenset[int]
    new_parser: Any


class ChatFormat:
    def __init__(
        self, template: ChatTemplate, tokenizer: Tokenizer, parse_special_tokens: bool = False
    ) -> None:
        self._template = template

    def render(self, request: ChatRequest) -> list[str]:
        return [render_prompt(self._template, request.conversation, request.tools)]

    def plan(self, request: ChatRequest, prompt: list[int]) -> ReplyPlan:
        style = tool_style(self._template)
        grammar = build_grammar(request.tools, style, request.answer)
        return ReplyPlan(
            grammar,
            frozenset(),
            lambda: _Parser(
                create_parser(request.tools, style, constrained=bool(grammar), stream=True)
            ),
        )

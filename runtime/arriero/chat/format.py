"""A model's way of chatting: how a request becomes a prompt, and how the reply is read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from arriero.chat import conventions
from arriero.chat.grammar import build_grammar
from arriero.chat.learning.learn import learn
from arriero.chat.messages import Conversation
from arriero.chat.parsing.parser import ReplyParser
from arriero.chat.request import ChatRequest
from arriero.chat.special_text import SpecialText, single_token
from arriero.chat.syntax import ReplySyntax, Start
from arriero.engine.grammar import Grammar
from arriero.engine.thinking_budget import ThinkingBudget
from arriero.model.tokenizer.base import Tokenizer
from arriero.model.tokenizer.chat_template import ChatTemplate

_TAIL = 64  # Tokens or characters: more than a template puts between a marker and a reply's text.


@dataclass(frozen=True)
class ReplyPlan:
    """What the engine and the API need in order to generate a reply and read it."""

    grammar: Grammar | None
    visible_tokens: frozenset[int]
    """The special tokens that the parser must see."""
    new_parser: Callable[[], ReplyParser]
    thinking_budget: ThinkingBudget | None


class ChatFormat:
    """Its methods may be slow on a large request, so call them off the event loop."""

    def __init__(
        self, template: ChatTemplate, tokenizer: Tokenizer, parse_special_tokens: bool = False
    ) -> None:
        self.renderer, syntax = learn(template, tokenizer)
        self._tokenizer = tokenizer
        self._parse_special_tokens = parse_special_tokens
        self._special_text = SpecialText(tokenizer, template.sources)
        self._markers = self._special_tokens_in(syntax)
        self._markers_without_calls = self._special_tokens_in(replace(syntax, calls=()))
        # An ending that is a hidden token never reaches the parser, unless it is spelt as text.
        hidden = tokenizer.special_ids - self._markers
        endings = (tag for tag in syntax.endings if single_token(tokenizer, tag) not in hidden)
        self.syntax = replace(syntax, endings=tuple(endings))

    def describe(self) -> str:
        """One line for the log."""
        thoughts, calls, shape = self.syntax.thoughts, self.syntax.calls[0], self.renderer.shape
        taught = calls == conventions.HERMES and not (shape.lists_tools or shape.writes_calls)
        example = calls.write([("NAME", ...)])
        return (
            f"thoughts {f'end at {thoughts.closing!r}' if thoughts else 'are not expected'}; "
            f"calls {'are taught as' if taught else 'look like'} {example!r}"
        )

    def render(self, request: ChatRequest) -> list[str]:
        """The prompt, in pieces that must be tokenized apart."""
        conversation, tools = request.conversation, request.tools.offered
        if self._parse_special_tokens:
            return [self.renderer.render(conversation, tools)]
        # Clients replay thoughts inside content too, where templates look for them.
        # gpt-oss closes them with the tags that end a turn, so those stay text.
        thoughts = None if self.syntax.section_break else self.syntax.thoughts
        own = (thoughts.opening, thoughts.closing) if thoughts else ()
        return self._special_text.render(self.renderer.render, conversation, tools, own)

    def as_text(self, text: str) -> list[str]:
        """Pieces that spell `text`, none of which holds a special token."""
        return self._special_text.as_text(text)

    def plan(self, request: ChatRequest, prompt: list[int]) -> ReplyPlan:
        """It reads the prompt's tokens, as they are all that a resumed request has of it."""
        start = self._start(request.conversation, prompt)
        answer = request.answer() if request.answer else None
        grammar = build_grammar(request.tools, self.syntax, answer, start, self._markers)
        new_parser = partial(
            ReplyParser,
            self.syntax,
            request.tools,
            start,
            constrained=grammar is not None,
            has_answer_grammar=answer is not None,
        )
        all_markers = grammar or request.tools.offered
        visible = self._markers if all_markers else self._markers_without_calls
        return ReplyPlan(grammar, visible, new_parser, self._budget(request.thinking_budget, start))

    def _budget(self, tokens: int | None, start: Start) -> ThinkingBudget | None:
        thoughts = self.syntax.thoughts
        # Where calls are made in thoughts, the closing tag could fall inside one.
        if tokens is None or thoughts is None or thoughts.hold_calls or start == "continuing":
            return None
        opening = "" if start == "thinking" else thoughts.opening
        return ThinkingBudget(tokens, opening, thoughts.closing)

    def _start(self, conversation: Conversation, prompt: list[int]) -> Start:
        thoughts, last = self.syntax.thoughts, conversation.messages[-1]
        continues = conversation.continue_final_message and bool(last.content)
        if thoughts is None:
            return "continuing" if continues else "undecided"
        if continues or (thoughts.hold_calls and last.role == "tool"):
            reach = len(last.content) + len(last.reasoning) + _TAIL if continues else 0
            turn = self._tokenizer.decode(prompt)[-reach:]
            if turn.rfind(thoughts.opening) > turn.rfind(thoughts.closing):
                return "thinking"
        tail = self._tokenizer.decode(prompt[-_TAIL:]).rstrip()
        if tail.endswith(thoughts.opening):
            return "thinking"
        if tail.endswith(thoughts.closing) and not self.syntax.section_break:
            return "answering"
        return "continuing" if continues else "undecided"

    def _special_tokens_in(self, syntax: ReplySyntax) -> frozenset[int]:
        encode, tokenizer = self._tokenizer.vocabulary.encode, self._tokenizer
        tokens = {token for text in replace(syntax, endings=()).markup() for token in encode(text)}
        return frozenset(tokens & (tokenizer.special_ids - tokenizer.end_ids))

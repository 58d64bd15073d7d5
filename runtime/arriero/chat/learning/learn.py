"""Puts together what the probes, the response template and the vocabulary say."""

import json
from collections.abc import Iterator
from dataclasses import replace

from arriero.chat import conventions
from arriero.chat.learning import probe as p
from arriero.chat.learning.calls import learn_calls
from arriero.chat.learning.probe import Probe
from arriero.chat.learning.response_template import shipped_syntax
from arriero.chat.learning.shape import learn_shape
from arriero.chat.learning.thoughts import learn_thoughts, with_content_markup
from arriero.chat.markup import SLOT, TAG
from arriero.chat.parsing.parser import ReplyParser
from arriero.chat.parts import ToolCallDelta, joined
from arriero.chat.render import Renderer
from arriero.chat.special_text import single_token
from arriero.chat.syntax import CallSyntax, ReplySyntax, TaggedArguments
from arriero.chat.tools import ToolConfig
from arriero.model.tokenizer.base import Tokenizer
from arriero.model.tokenizer.chat_template import ChatTemplate


def learn(template: ChatTemplate, tokenizer: Tokenizer) -> tuple[Renderer, ReplySyntax]:
    probe = Probe(Renderer(template, learn_shape(template)))
    shipped, syntax = shipped_syntax(template.response_template), learn_thoughts(probe)
    syntax = with_content_markup(
        probe, replace(syntax, thoughts=syntax.thoughts or shipped.thoughts)
    )
    calls = syntax.calls
    if not calls and probe.renderer.shape.writes_calls:
        calls = learn_calls(probe, syntax)
    # The template's comes first, as it has the very spacing that the model was trained on.
    calls = tuple(filter(_reads_itself, (*calls, *shipped.calls)))
    calls = calls or (_by_convention(probe, tokenizer),)
    calls += tuple(slip for call in calls for slip in _slips(call))
    end_texts = [tokenizer.decode([token]) for token in tokenizer.end_ids]
    calls = tuple(dict.fromkeys(_before_end_token(call, end_texts) for call in calls))
    return replace(probe.renderer, calls=calls[0]), replace(syntax, calls=calls)


def _reads_itself(syntax: CallSyntax) -> bool:
    """Guards against a template whose calls only resemble a syntax that we know."""
    call = p.FIRST_CALL
    parser = ReplyParser(ReplySyntax(calls=(syntax,)), ToolConfig(p.TOOLS))
    parts = joined(parser.finish(syntax.write([(call.name, call.arguments)])))
    return parts == [ToolCallDelta(0, call.name, json.dumps(call.arguments))]


def _slips(syntax: CallSyntax) -> Iterator[CallSyntax]:
    """The forms that models write when they leave out a part that says nothing."""
    outer = TAG.match(syntax.opening)
    inner = syntax.opening[outer.end() :].lstrip() if outer else ""
    if isinstance(syntax.body, TaggedArguments) and inner.startswith("<"):
        yield replace(syntax, opening=inner)  # Qwen3-Coder's <function=, with no <tool_call>.
    tag, has_id, rest = syntax.after_name.partition(SLOT)
    # A slot after a space is no id, but gpt-oss's name for the arguments' type.
    if has_id and tag[-1:].strip() and rest:
        yield replace(syntax, after_name=rest)  # Mistral's [ARGS], with no [CALL_ID].


def _by_convention(probe: Probe, tokenizer: Tokenizer) -> CallSyntax:
    if not probe.renderer.shape.lists_tools:
        return conventions.HERMES
    prompt, known = probe.prompt(p.ASK), conventions.CALLS_BY_CLUE
    clues = [clue for clue in known if clue in prompt]
    clues += [clue for clue in known if single_token(tokenizer, clue) is not None]
    return known[clues[0]] if clues else conventions.HERMES


def _before_end_token(syntax: CallSyntax, end_texts: list[str]) -> CallSyntax:
    """Some models end a turn of calls with an end token of its own, which no grammar can hold."""
    closing, separator = syntax.closing, syntax.separator
    for text in filter(str.strip, end_texts):
        closing = closing.partition(text)[0]
        if separator and text in separator:
            separator = None
    return replace(syntax, closing=closing, separator=separator)

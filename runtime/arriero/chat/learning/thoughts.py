"""Finds the markup around a model's thoughts and around its content."""

from dataclasses import replace

from arriero.chat import conventions
from arriero.chat.learning import probe as p
from arriero.chat.learning.probe import Probe
from arriero.chat.learning.shape import turn_with_thoughts
from arriero.chat.markup import TAG, common_prefix, words
from arriero.chat.messages import Message
from arriero.chat.syntax import ReplySyntax, Thoughts


def learn_thoughts(probe: Probe) -> ReplySyntax:
    """The syntax of a reply with no calls, as far as thoughts decide it."""
    before, _, after = turn_with_thoughts(probe).partition(p.THOUGHT)
    if before.endswith(conventions.HARMONY_THOUGHTS.opening):
        return conventions.HARMONY
    if after and (opening := _opening(probe, before, closing := words(after)[0])):
        with_call = probe.turn(replace(p.CALLS, reasoning=p.THOUGHT), thinking=True)
        hold_calls = p.THOUGHT in with_call and closing not in with_call
        return ReplySyntax(Thoughts(opening, closing, hold_calls))

    asked = "".join(probe.prompt(p.ASK, thinking=switch) for switch in (True, False))
    asked += Probe(probe.renderer, tools=()).prompt(p.ASK, thinking=True)
    for clue, syntax in conventions.THOUGHTS_BY_CLUE.items():
        if clue in asked:
            return syntax
    # A template that strips thoughts from earlier turns expects them in new ones.
    think = conventions.THINK
    earlier = Message("assistant", f"{think.opening}{p.THOUGHT}{think.closing}{p.ANSWER}")
    history = probe.prompt(p.ASK, earlier, p.ASK, p.ANSWERS, p.ASK)
    strips = history.count(p.ANSWER) == 2 and p.THOUGHT not in history
    return ReplySyntax(think if strips else None)


def _opening(probe: Probe, before: str, closing: str) -> str:
    """The last tag before the thoughts with any label after it, unless it opens every turn."""
    tags = list(TAG.finditer(before))
    plain = probe.turn(p.ANSWERS, thinking=False).partition(p.ANSWER)[0]
    if tags and (tags[-1][0] not in plain or closing in plain):
        return before[tags[-1].start() :].strip()
    opened = probe.opening(thinking=True)
    return opened.removeprefix(common_prefix(opened, plain)).strip()


def with_content_markup(probe: Probe, syntax: ReplySyntax) -> ReplySyntax:
    if syntax.section_break:
        return syntax
    before, found, after = probe.past_thoughts(p.ANSWERS, syntax.thoughts).partition(p.ANSWER)
    if not found:
        return syntax
    # Gemma writes content after its calls, and ends such a turn with another tag.
    with_call = probe.turn(replace(p.CALLS, content=p.ANSWER))
    after += with_call.partition(p.FIRST_NAME)[2].partition(p.ANSWER)[2]
    return replace(
        syntax,
        content_openings=(*syntax.content_openings, *([before] if words(before) else [])),
        endings=tuple(dict.fromkeys([*syntax.endings, *TAG.findall(after)])),
    )

"""Probe messages, whose texts are easy to find again in a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

from arriero.chat.markup import TAG, common_prefix, common_suffix, words
from arriero.chat.messages import Conversation, Message, ToolCall
from arriero.chat.render import Renderer
from arriero.chat.syntax import Thoughts
from arriero.chat.tools import Tool
from arriero.errors import ChatTemplateError

_TURN_END_WORDS = 8

QUESTION, ANSWER, THOUGHT, RESULT = "zqQuestion", "zqAnswer", "zqThought", "zqResult"
FIRST_NAME, SECOND_NAME = "zq_first", "zq_second"
# Some templates sort arguments, so the keys are in order.
TEXT_KEY, NUMBER_KEY, TEXT, NUMBER = "zq_key_a", "zq_key_b", "zqText", 60_417

TOOLS = tuple(
    Tool(
        name,
        "A probe.",
        {
            "type": "object",
            "properties": {
                TEXT_KEY: {"type": "string", "description": "A text."},
                NUMBER_KEY: {"type": "integer", "description": "A number."},
            },
            "required": [TEXT_KEY],
        },
    )
    for name in (FIRST_NAME, SECOND_NAME)
)
FIRST_CALL = ToolCall(FIRST_NAME, {TEXT_KEY: TEXT, NUMBER_KEY: NUMBER}, "call_zqFirstId")
SECOND_CALL = ToolCall(SECOND_NAME, {TEXT_KEY: TEXT, NUMBER_KEY: NUMBER}, "call_zqSecondId")
ASK = Message("user", QUESTION)
ANSWERS = Message("assistant", ANSWER)
CALLS = Message("assistant", tool_calls=[FIRST_CALL])
RETURNS = Message("tool", RESULT, extra={"tool_call_id": FIRST_CALL.id})


@dataclass(frozen=True)
class Probe:
    renderer: Renderer
    tools: Sequence[Tool] = TOOLS

    def prompt(
        self, *messages: Message, generate: bool = True, thinking: bool | None = None
    ) -> str:
        """Empty if the template refuses them."""
        conversation = Conversation(messages, generate, thinking=thinking)
        tools = self.tools if self.renderer.shape.lists_tools else ()
        try:
            return self.renderer.render_natively(conversation, tools)
        except ChatTemplateError:
            return ""

    def shows(self, *messages: Message) -> bool:
        """Whether the template takes these messages, and drops the content of none."""
        prompt = self.prompt(*messages)
        return all(message.content in prompt for message in messages)

    def opening(self, thinking: bool | None = None) -> str:
        """What follows the question when a reply is asked for."""
        return self.prompt(ASK, thinking=thinking).rpartition(QUESTION)[2]

    def turn(self, reply: Message, thinking: bool | None = None) -> str:
        """What follows the question when `reply` is the last message."""
        turn = self.prompt(ASK, reply, generate=False, thinking=thinking).rpartition(QUESTION)[2]
        alone = self.prompt(ASK, generate=False, thinking=thinking).rpartition(QUESTION)[2]
        shared = common_suffix(turn, alone)
        # Some templates always ask for another reply, or end with an instruction.
        is_appended = alone == self.opening(thinking) or len(words(shared)) > _TURN_END_WORDS
        return turn.removesuffix(shared) if is_appended else turn

    def header(self, turn: str, thinking: bool | None = None) -> str:
        """The start of a turn that the prompt has, and the model so does not write."""
        opening = self.opening(thinking)
        header = common_prefix(turn, opening)
        last = "".join(TAG.findall(opening)[-1:])  # An instruction may stand before it.
        return (
            header + last if opening.endswith(last) and turn.startswith(header + last) else header
        )

    def past_thoughts(self, reply: Message, thoughts: Thoughts | None) -> str:
        """The part of the turn that the model would write, after any thoughts."""
        turn = self.turn(reply)
        if thoughts and thoughts.closing in turn:
            return turn.partition(thoughts.closing)[2].lstrip()
        return turn.removeprefix(self.header(turn)).lstrip()

"""Renders chat templates as transformers does, without the seconds that importing it takes."""

import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from arriero.errors import ChatTemplateError
from arriero.model.tokenizer.base import Tokenizer

Message = dict[str, Any]

_END_OF_MESSAGE = "\ue000end of message\ue000"  # Private-use characters, which no filter trims.


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its content."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    if isinstance(
        value, Iterator
    ):  # Such as the result of `map`, which llama.cpp takes for a list.
        value = list(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _with_end_marked(content: Any) -> Any:
    """Marks the end of a text, or of the last one in parts or blocks."""
    if content and isinstance(content, list):
        return [*content[:-1], _with_end_marked(content[-1])]
    if isinstance(content, dict):
        key = "blocks" if "blocks" in content else "text"
        return content | {key: _with_end_marked(content.get(key))}
    # The space after the mark shows whether the template trims the message.
    return f"{content or ''}{_END_OF_MESSAGE} "


class _Given(list[Any]):
    """A list from the request."""


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Templates come with the model, so they run in a sandbox."""

    def __init__(self, sources: dict[str, str]) -> None:
        super().__init__(
            loader=jinja2.DictLoader(sources),
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, jinja2.ext.loopcontrols],
        )
        self.filters["tojson"] = _to_json
        self.globals["raise_exception"] = _raise
        self.globals["strftime_now"] = lambda form: datetime.now().strftime(form)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Templates that were written for llama.cpp, such as Kimi's, keep queues of their own.
        is_queue = type(obj) is list and attr in ("append", "pop")
        return is_queue or super().is_safe_attribute(obj, attr, value)


class ChatTemplate:
    def __init__(
        self,
        sources: dict[str, str],
        tokenizer: Tokenizer,
        response_template: dict[str, Any] | None = None,
    ) -> None:
        self.response_template = response_template
        """transformers' description of the model's replies, if the model ships one."""
        self._sources = sources
        self._environment = _Sandbox(sources)
        self._environment.globals.update(tokenizer.named_tokens)
        for name, token in (("bos_token", tokenizer.bos_id), ("eos_token", tokenizer.eos_id)):
            self._environment.globals[name] = "" if token is None else tokenizer.decode([token])

    @staticmethod
    def check_syntax(source: str) -> None:
        """Raises jinja2.TemplateSyntaxError, which has the line."""
        _Sandbox({}).compile(source)

    @property
    def is_missing(self) -> bool:
        return "default" not in self._sources

    @property
    def sources(self) -> Iterable[str]:
        return self._sources.values()

    def render(
        self,
        messages: list[Message],
        *,
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: dict[str, Any] | None = None,
    ) -> str:
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise ChatTemplateError(
                "This model has no chat template; use /v1/completions, or an instruct model."
            )
        if continue_final_message:
            last = messages[-1]
            messages = [*messages[:-1], last | {"content": _with_end_marked(last.get("content"))}]
        try:
            text = self._environment.get_template(name).render(
                {"documents": None} | (variables or {}),
                messages=_Given(messages),
                tools=_Given(tools) if tools else None,
                add_generation_prompt=add_generation_prompt and not continue_final_message,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ChatTemplateError(
                f"The model's chat template refused these messages: {error}", "messages"
            ) from error
        if continue_final_message:
            text, found, rest = text.rpartition(_END_OF_MESSAGE)
            if not found:
                raise ChatTemplateError(
                    "The model's chat template drops the last message, so it cannot be continued.",
                    "messages",
                )
            if not rest.startswith(" "):
                return text.rstrip()
        return text

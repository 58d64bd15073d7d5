"""Reads the file of --chat-template."""

import re
from pathlib import Path

import jinja2

from arriero.errors import OptionError, Setting
from arriero.model.tokenizer.chat_template import ChatTemplate

MAX_BYTES = 1 << 20  # As much as a ConfigMap holds.
_SHOWN_CHARACTERS = 600  # vLLM also takes a template's whole text in place of its path.


class MissingTemplateError(OptionError):
    """`arriero check` may run where the file is not."""


def read_template(path: Path) -> str:
    """The template's text, which has been compiled once."""
    subject = Setting("chat_template"), f" names {str(path)[:_SHOWN_CHARACTERS]}, "
    if "{{" in str(path) or "{%" in str(path):
        raise OptionError(subject[0], " takes no template text; save it, and give the file's path.")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise MissingTemplateError(
            *subject, "which does not exist; create it with a Jinja template, or correct the name."
        ) from None
    except OSError as error:
        raise OptionError(
            *subject, f"which cannot be read ({error.strerror}); name a readable file."
        ) from None
    if len(data) > MAX_BYTES:
        raise OptionError(*subject, "which is over 1 MiB; name a Jinja template.")
    try:
        text = data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:  # UTF-16 without a BOM is valid UTF-8.
        raise OptionError(*subject, "which is not UTF-8 text; save it as UTF-8.")
    if "{{" not in text and "{%" not in text:
        raise OptionError(*subject, "which holds no Jinja; name a chat template.")
    if re.match(r'\s*{\s*"', text) and '"chat_template"' in text:
        raise OptionError(*subject, "which is JSON; save its chat_template as a file of its own.")
    try:
        ChatTemplate.check_syntax(text)
    except jinja2.TemplateSyntaxError as error:
        cause = (error.message or "").rstrip(".")
        raise OptionError(
            *subject, f"which has a Jinja error on line {error.lineno} ({cause}); correct it."
        ) from None
    return text

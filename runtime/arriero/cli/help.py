"""Help that never cuts or splits a flag's name. Typer's tables do both in a narrow terminal."""

import inspect
import textwrap
from collections import defaultdict
from typing import Any

from typer.core import TyperCommand

Sections = dict[str, list[tuple[str, str]]]

_NAME_COLUMNS = 26  # A longer name gets a line of its own.


class Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        write_help(self, ctx, formatter, self.more_help())

    def more_help(self) -> Sections:
        return {}


def write_help(command: Any, ctx: Any, formatter: Any, more: Sections) -> None:
    sections: Sections = defaultdict(list)
    for param in command.get_params(ctx):
        if record := param.get_help_record(ctx):
            title = getattr(param, "rich_help_panel", None)
            sections[title or f"{param.param_type_name.title()}s"].append(record)
    command.format_usage(ctx, formatter)
    lines = []
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        lines += ["", *_wrap(paragraph, formatter.width, "  ", "  ")]
    for title, rows in (sections | more).items():
        lines += ["", f"{title}:"]
        for names, about in rows:
            lines += _row(names, about, formatter.width)
    formatter.write("\n".join(lines) + "\n")


def _row(names: str, about: str, width: int) -> list[str]:
    margin = " " * (_NAME_COLUMNS + 2)
    if about and len(names) <= _NAME_COLUMNS - 2:
        return _wrap(about, width, f"  {names:{_NAME_COLUMNS}}", margin)
    return [*_wrap(names, width, "  ", "  "), *_wrap(about, width, margin, margin)]


def _wrap(text: str, width: int, first: str, later: str) -> list[str]:
    return textwrap.wrap(
        " ".join(text.split()),
        width,
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )

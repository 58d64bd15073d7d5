import re

import pytest
import typer
from typer.testing import CliRunner

from arriero.cli import main, tgi_launcher
from arriero.planning.aliases import ALIASES, IGNORED_OPTIONS, IGNORED_SWITCHES

COMMANDS = {
    f"{(app is main.app and 'arriero') or 'launcher'} {name}": (app, name, command)
    for app in (main.app, tgi_launcher.app)
    for group in [typer.main.get_command(app)]
    for name, command in {"": group, **group.commands}.items()
}


@pytest.mark.parametrize(("app", "name", "command"), COMMANDS.values(), ids=COMMANDS)
def test_every_flag_is_whole_at_80_columns(app, name, command, monkeypatch):
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    short, long = (
        CliRunner().invoke(app, [*name.split(), flag], env={"COLUMNS": "80"})
        for flag in ("-h", "--help")
    )
    assert (short.exit_code, short.output) == (0, long.output)
    assert all(len(line) <= 80 and not re.search(r"\w-$", line) for line in long.output.split("\n"))
    options = [p for p in command.params if p.param_type_name == "option" and not p.hidden]
    flags = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    if (app, name) == (main.app, "serve"):
        flags |= {*IGNORED_OPTIONS, *IGNORED_SWITCHES, *(n for a in ALIASES for n in a.theirs)}
    assert flags | set(getattr(command, "commands", ())) <= set(re.findall(r"[-\w]+", long.output))

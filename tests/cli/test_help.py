import re

import pytest
import typer

from mlx_vischat.cli.app import app
from vischat_conformance.cli import app as conformance_app

GROUPS = {"vischat": app, "vischat-conformance": conformance_app}
COMMANDS = {
    (program, *name.split()): command
    for program, group in ((name, typer.main.get_command(one)) for name, one in GROUPS.items())
    for name, command in {"": group, **group.commands}.items()
}


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_help_reads_well_at_80_columns(words, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit):
        GROUPS[words[0]]([*words[1:], "--help"], prog_name=words[0])
    text, command = capsys.readouterr().out, COMMANDS[words]
    assert max(map(len, text.splitlines())) <= 80
    shown = set(re.split(r"[\s,.<|>]+", text))
    flags = {flag for option in command.params for flag in option.opts if flag.startswith("-")}
    assert {*flags, *getattr(command, "commands", ())} <= shown
    assert "--dtype" not in shown or {"half", "float16", "bfloat16", "float32"} <= shown

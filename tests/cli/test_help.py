import re

import pytest
import typer

from mlx_vischat.cli.app import app, main

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_help_reads_well_at_80_columns(name, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit):
        main([name, "--help"])
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) < 80
    assert not re.search(r"<(bool|str|int|float|list)", text)
    words = set(re.split(r"[\s,.]+", text))
    for option in COMMANDS[name].params:
        flags = [flag for flag in option.opts if flag.startswith("-")]
        assert set(flags) <= words
    assert "--dtype" not in words or {"half", "float16", "bfloat16", "float32"} <= words

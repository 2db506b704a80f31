import re

import typer

from oneletter import cli
from tests.support.commands import command


def test_help_lists_every_command_once_under_its_job(capsys):
    command("--help")
    sections = dict(re.findall(r"(?m)^(\S.*):\n((?:  .*\n)+)", capsys.readouterr().out))
    del sections["Options"]
    listed = {heading: re.findall(r"(?m)^  (\w+) +\S", text) for heading, text in sections.items()}

    assert listed["Label a table"] == ["batch", "merge", "count"]
    names = [name for group in listed.values() for name in group]
    assert sorted(names) == sorted(typer.main.get_command(cli.build()).commands)

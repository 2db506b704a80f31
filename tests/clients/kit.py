"""Running clients as their users do: in a process of their own, with the address in the environment."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.servers import ROOT

_CLIENT_SETTINGS = re.compile(r"(TYPESAFE|SYSTEM_ONE|OPENAI)_.*|.*_proxy", re.IGNORECASE)


def documented(page, script, urls):
    """The shell command on a docs page that runs `script`, with our own servers in place of the usual ports."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)
    (command,) = [block.strip() for block in blocks if script in block]
    assert "http://127.0.0.1:8009" in command
    return re.sub(r"http://127\.0\.0\.1:(\d+)", lambda found: urls[int(found[1])], command)


def run(command, *, cwd=ROOT, stdin="", **variables):
    environment = {name: value for name, value in os.environ.items() if not _CLIENT_SETTINGS.fullmatch(name)}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    return subprocess.run(
        command,
        shell=isinstance(command, str),
        cwd=cwd,
        env=environment | variables,
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )


def output(*arguments, **options):
    done = run(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()

import os
import subprocess
import sys

import pytest

from oneletter.errors import UsageError
from oneletter.files import check_outputs, locked


def test_a_lock_holds_whatever_the_temporary_folder_or_the_files_name(tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/link").symlink_to(tmp_path / "run")
    script = "from pathlib import Path; from oneletter.files import locked\nwith locked(Path('link'), 'wait'): pass"

    def rival():
        environment = os.environ | {"TMPDIR": str(tmp_path / "other")}
        command = [sys.executable, "-c", script]
        return subprocess.run(command, cwd=tmp_path / "other", env=environment, capture_output=True, text=True)

    with locked(tmp_path / "run", "wait"):
        assert "another run is using link; wait" in rival().stderr
    assert rival().returncode == 0


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_not_written_over_under_another_name(tmp_path, link):
    (tmp_path / "in").write_text("rows")
    link(tmp_path / "in", tmp_path / "out")
    with pytest.raises(UsageError, match="would overwrite") as raised:
        check_outputs([tmp_path / "out"], [tmp_path / "in"])
    assert raised.value.fix == "choose another name"

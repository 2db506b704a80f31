import json
from pathlib import Path

import pytest

from oneletter.calibrate.earlier import as_it_was_read
from oneletter.files import digest
from oneletter.progress import Progress
from oneletter.tables.read import open_table
from oneletter.tables.state import States

WORKBOOK = Path(__file__).parents[1] / "cases" / "percent-and-currency.xlsx"


@pytest.mark.parametrize(("recorded", "first"), [(["0.75"], "0.75"), (["75%"], "75%"), (["other"], "75%")])
def test_a_table_is_read_as_it_was_for_its_reads_file(tmp_path, capsys, recorded, first):
    lines = [{"format": "oneletter-reads", "version": 1}, *({"row": digest(state)} for state in recorded)]
    (reads := tmp_path / "reads.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    table = as_it_was_read(open_table(WORKBOOK), reads, ["discount"], [], Progress())
    assert States(table, ["discount"]).of(next(table.rows())) == first
    assert ("--reads" in capsys.readouterr().err) == (first == "0.75")

"""Line a run up against the systems in JevBench's per-task file, by tier and topic."""

import argparse
import json
import runpy
import sys
from dataclasses import asdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

try:
    from oneletter.errors import UsageError
    from oneletter.report.blocks import as_text
    from rescore.standings import line_up, sections
except ModuleNotFoundError:
    runpy.run_path(str(ROOT / "scripts/environment.py"))["enter"]()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("board", type=Path, metavar="BOARD.json", help="the board's per-task file")
    parser.add_argument("results", type=Path, metavar="RESULTS", help="rows from bench, the harness or swanOne")
    parser.add_argument("--exclude", action="append", default=[], metavar="SYSTEM", help="leave out this system")
    parser.add_argument("--json", action="store_true", help="print JSON")
    arguments = parser.parse_args()
    try:
        standings = line_up(arguments.board, arguments.results, arguments.exclude)
    except UsageError as error:
        sys.exit(error.message)
    print(json.dumps(asdict(standings), indent=2) if arguments.json else as_text(sections(standings)))


if __name__ == "__main__":
    main()

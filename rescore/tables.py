"""Derive the tables of rescore/README.md and baselines/README.md from the recorded rows."""

import argparse
import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "rescore/README.md", ROOT / "baselines/README.md"]

try:
    from oneletter.evaluate import recorded
    from oneletter.evaluate.blocks import Table, as_markdown
    from oneletter.evaluate.items import Run, load_run
    from oneletter.wire.errors import UsageError
except ModuleNotFoundError:
    runpy.run_path(str(ROOT / "scripts/environment.py"))["enter"]()


def runs(folder: str, *names: str) -> dict[str, Run]:
    return {name: load_run(ROOT / folder / f"runs/{name}.jsonl") for name in names}


def tables() -> dict[str, Table]:
    samples = runs("rescore", "banking77", "nlupp", "vader")
    retrieval = runs("rescore", "retrieval", "retrieval-none")
    intents = runs("rescore", "banking26", "banking26-reread", "banking26-reason")
    baselines = runs("baselines", "readout", "written", "reasoned")
    puzzles = {"bbh": baselines["readout"]} | runs("rescore", "bbh-reread", "bbh-reason")
    return {
        "runs": recorded.runs_table(samples | retrieval | intents | puzzles),
        "accuracy": recorded.accuracy_table(samples),
        **{name: recorded.sizes_table(run) for name, run in retrieval.items()},
        "absences": recorded.absences_table(retrieval),
        "banking26": recorded.pairs_table(intents),
        "bbh": recorded.pairs_table(puzzles),
        "tokens": recorded.tokens_table(baselines),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="put them into the pages instead of printing them")
    arguments = parser.parse_args()
    try:
        derived = tables()
    except UsageError as error:
        sys.exit(error.message)
    if arguments.write:
        for page in PAGES:
            page.write_text(recorded.fill(page.read_text(encoding="utf-8"), derived), encoding="utf-8")
    else:
        print("\n\n".join(f"<!-- table: {name} -->\n{as_markdown(table)}" for name, table in derived.items()))


if __name__ == "__main__":
    main()

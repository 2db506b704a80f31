"""`calibrate` for rows in memory."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from oneletter.calibrate.examples import read_samples
from oneletter.calibrate.job import Calibration, Result
from oneletter.calibrate.outputs import Outputs, update_profile
from oneletter.calibrate.procedure import Goal
from oneletter.calibrate.reading import DEFAULT_STEPS, Allowance
from oneletter.calibrate.report import Figures, figures, summary
from oneletter.calibrate.wishes import encoder_from, goal_from, steps_from
from oneletter.decide.decider import Decider
from oneletter.files import check_outputs, expanded
from oneletter.library.arguments import FileName, Rewording
from oneletter.progress import Progress
from oneletter.report.blocks import as_text
from oneletter.tables.table import Table
from oneletter.wire.request import Question


class CalibrationResult:
    """What was learned. Printed, it is the command's summary; `questions` has the figures of its `--json`."""

    def __init__(self, result: Result, progress: Progress) -> None:
        self._result = result
        self._progress = progress
        self.questions: dict[str, Figures] = {each.calibrated.id: figures(each.outcome) for each in result.findings}

    def save(self, path: FileName) -> None:
        """Write the profile, for `connect(profile=path)` or `oneletter serve --profile`."""
        file = expanded(os.fspath(path))
        with Rewording(settings_are_ours=False).errors():
            check_outputs([file])
            update_profile(self._result.profile, file, self._progress)

    def __repr__(self) -> str:
        text = as_text([summary(each, self._result.goal.max_error) for each in self._result.findings])
        return Rewording(settings_are_ours=False)(text)


async def calibrate_rows(
    decider: Decider,
    table: Table,
    questions: Mapping[str, Question],
    columns: Sequence[str],
    *,
    model: str | None,
    folder: Path,
    progress: Progress,
    max_error: float | str,
    out: FileName | None = None,
    holdout: float | str = Goal.holdout,
    person_cost: float = Goal.person_cost,
    budget: float | None = None,
    suspend: bool = True,
    steps: str | Sequence[str] = DEFAULT_STEPS,
    encoder: FileName | None = None,
    retry_for: float = Calibration.retry_for_s,
) -> CalibrationResult:
    goal = goal_from(max_error, holdout, person_cost, budget, suspend)
    allowance = Allowance(steps_from(steps), encoder=encoder_from(encoder))
    outputs = Outputs.checked(expanded(os.fspath(out)), None, None, []) if out else None
    samples = read_samples(table, [], questions, columns)
    reads = outputs.reads if outputs else folder / "reads.jsonl"
    job = Calibration(questions, samples, reads, allowance, model, retry_for_s=retry_for)
    result = await job.run(decider, goal, progress, outputs.earlier if outputs else None)
    if outputs:
        await asyncio.to_thread(outputs.write, result, progress)
    return CalibrationResult(result, progress)

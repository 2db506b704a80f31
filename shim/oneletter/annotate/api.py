"""What the labelling page can ask for. Each public coroutine of `AnnotationApi` is one POST route."""

import asyncio
import hmac
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from oneletter.annotate.calibration import CalibrationRun
from oneletter.annotate.describe import Json, describe_questions, describe_state, merge_lines
from oneletter.annotate.forecast import Forecaster, LabelSnapshot
from oneletter.annotate.leases import Labeller
from oneletter.annotate.queue import LabelQueue, Move, Outcome
from oneletter.annotate.sample import Sample
from oneletter.annotate.sampling import SampledRow
from oneletter.calibrate.collect import DEFAULT_STEPS
from oneletter.calibrate.encoder_choice import Unreadable, choose_encoder
from oneletter.calibrate.options import CalibrationOptions, parse_max_miss
from oneletter.calibrate.outputs import Outputs
from oneletter.calibrate.workflow import Calibration
from oneletter.decide.factory import Server
from oneletter.errors import SetupError, UsageError
from oneletter.files import digest
from oneletter.progress import Progress
from oneletter.tables.cells import fold, unguard
from oneletter.tables.layouts import DRAWN
from oneletter.tables.read import open_table

_EXCERPT_CHARACTERS = 120


def _as_stored(name: str) -> str:
    """A name as it will be read back from the file, so that its labels are still its own after a restart."""
    return unguard(" ".join(name.split()))


class LabelAction(BaseModel, extra="forbid"):
    """The body of every request from the page."""

    name: Annotated[str, Field(max_length=60), AfterValidator(_as_stored)] = ""
    tab: str = Field(default="", max_length=60)
    picking: bool = False
    """Whether to show the rows that the encoder is least sure of, in place of random ones."""
    turn: str | None = None
    """The id of the assignment that the page was showing."""
    outcome: Outcome = None
    wording: str | None = None
    """The digest of the questions that the page shows. The command may have been run again with others."""

    @property
    def labeller(self) -> Labeller:
        return Labeller(self.name, self.tab)


@dataclass(frozen=True)
class Config:
    """What the Calibrate button does. With no server, the encoder is the only step."""

    max_error: float
    profile: Path
    encoder: str | None
    server: Server | None = None
    inputs: Sequence[Path] = ()
    """The user's files, which no output may replace."""
    max_miss: Sequence[str] = ()


class AnnotationApi:
    def __init__(self, sample: Sample, config: Config, progress: Progress) -> None:
        self._sample = sample
        self._queue = LabelQueue(sample)
        self._questions = describe_questions(sample.questions)
        self._wording = digest(self._questions)
        self._config = config
        self._progress = progress
        self._options = CalibrationOptions(
            max_error=config.max_error,
            max_miss=config.max_miss,
            columns=sample.columns,
            group=sample.group,
            steps=DEFAULT_STEPS if config.server else ["encoder"],
            encoder=config.encoder,
            retry_for=0,
        )
        self._max_miss = parse_max_miss(config.max_miss, sample.questions)
        self._forecaster: Forecaster | None = None
        self._encoder_problem: str | None = None
        self._forecast_lines: dict[int, list[list[str]]] = {}  # by the sample's revision; only the latest is kept
        self._least_sure: list[SampledRow] = []
        self._suggestions: dict[str, dict[str, str]] = {}  # by the state's digest, and then the question's id
        self._calibration: CalibrationRun | None = None
        self._queue_lock = asyncio.Lock()
        self._forecast_lock = asyncio.Lock()
        self._outputs()  # refuse a bad path before anyone labels

    async def start(self, action: LabelAction) -> Json:
        """The questions, with the first assignment."""
        return {"questions": self._questions, "file": self._sample.path.name, **await self.turn(action)}

    async def turn(self, action: LabelAction) -> Json:
        """Give back the row that the page has, and choose one anew."""
        async with self._queue_lock:
            self._queue.release(action.labeller)
            return self._view(action)

    async def label(self, action: LabelAction) -> Json:
        """The first label for a row counts, even if its labeller's lease has lapsed."""
        async with self._queue_lock:
            if self._has_old_questions(action):
                return self._view(action) | {"notice": "The questions have changed, so nothing was saved."}
            assignment = self._queue.find(action.turn or "", action.labeller)
            if assignment is None:
                return self._view(action) | {"notice": "That row is no longer in the sample, so nothing was saved."}
            if self._queue.is_done(assignment):
                who = assignment.item.labellers.get(assignment.question, "Someone")
                return self._view(action) | {"notice": f"{who} had labelled that row already, so nothing was saved."}
            await asyncio.to_thread(self._queue.record, assignment, action.outcome, action.labeller)
            return self._view(action)

    async def undo(self, action: LabelAction) -> Json:
        async with self._queue_lock:
            undone = self._describe_move(self._queue.last_move(action.labeller))
            await asyncio.to_thread(self._queue.undo, action.labeller)
            return self._view(action) | {"undone": undone}

    async def poll(self, action: LabelAction) -> Json:
        """How the team is doing. A page whose person is at work names its assignment, and so keeps it."""
        async with self._queue_lock:
            if action.turn:
                self._queue.renew(action.turn, action.labeller)
            return self._status(action)

    async def leave(self, action: LabelAction) -> Json:
        """The page has closed, so its row goes to the next person."""
        async with self._queue_lock:
            self._queue.release(action.labeller)
            return {}

    async def forecast(self, action: LabelAction) -> Json:
        """A line for each question on what calibrating would automate. While picking, it also ranks the rows anew."""
        async with self._forecast_lock:
            await self._load_forecaster()
            if self._forecaster is None:
                return {"lines": [["", self._encoder_problem]], "can_pick": False}
            async with self._queue_lock:
                snapshots = {name: LabelSnapshot.of(self._sample, name) for name in self._sample.questions}
                candidates = self._sample.candidates()
                revision = self._queue.revision
            if revision not in self._forecast_lines:
                forecasts = await asyncio.to_thread(self._forecaster.forecast, snapshots)
                texts = {name: forecast.describe(self._config.max_error) for name, forecast in forecasts.items()}
                self._forecast_lines = {revision: merge_lines(texts)}
            if action.picking:
                ranked = await asyncio.to_thread(self._forecaster.suggest, snapshots, candidates)
                self._least_sure = [row for row, _ in ranked]
                self._suggestions |= {digest(row.state): labels for row, labels in ranked}

            can_pick = bool(candidates) and any(snapshot.can_suggest for snapshot in snapshots.values())
            return {"lines": self._forecast_lines[revision], "can_pick": can_pick}

    async def calibrate(self, action: LabelAction) -> Json:
        """Start to calibrate on the saved sample, as `oneletter calibrate` would, unless someone already has."""
        async with self._queue_lock:
            if not self._sample.has_labels:
                raise UsageError("there are no labels yet")
            if self._calibration is None or self._calibration.task.done():
                self._calibration = CalibrationRun(
                    self._read_labels,
                    self._config.server or Server(),
                    await asyncio.to_thread(self._outputs),
                    self._progress,
                    self._sample.done,
                    self._queue.revision,
                )
            return self._status(action)

    async def stop(self, action: LabelAction) -> Json:
        """Stop the calibration."""
        self.close()
        return await self.poll(action)

    def close(self) -> None:
        if self._calibration:
            self._calibration.stop()

    def report(self, secret: str) -> Path | None:
        """The latest calibration's report, for a caller who knows that run's id."""
        if self._calibration and hmac.compare_digest(secret.encode(), self._calibration.id.encode()):
            return self._calibration.report
        return None

    async def _read_labels(self, progress: Progress) -> Calibration:
        async with self._queue_lock:
            table = await asyncio.to_thread(open_table, self._sample.path, expect=[DRAWN])
            return await asyncio.to_thread(Calibration, table, self._sample.questions, self._options, (), progress)

    def _outputs(self) -> Outputs:
        return Outputs.checked(self._config.profile, inputs=[self._sample.path, *self._config.inputs])

    async def _load_forecaster(self) -> None:
        """Load the encoder, unless that has been tried."""
        if self._forecaster or self._encoder_problem:
            return
        async with self._queue_lock:
            states = [item.state for item in self._sample.items] + [row.state for row in self._sample.candidates()]
        try:
            encoder = await asyncio.to_thread(choose_encoder, self._config.encoder, states, self._progress)
        except SetupError as error:
            self._encoder_problem = f"No estimate: {error.message}. Your labels are saved all the same."
            return
        unreadable = await asyncio.to_thread(Unreadable.of, encoder, states)
        if unreadable.is_most:
            self._encoder_problem = f"No estimate: {unreadable.message}. Your labels are saved all the same."
        else:
            self._forecaster = Forecaster(encoder, self._config.max_error, self._max_miss)

    def _has_old_questions(self, action: LabelAction) -> bool:
        return action.wording not in (None, self._wording)

    def _status(self, action: LabelAction) -> Json:
        queue = self._queue
        others = {fold(lease.labeller.name): lease.labeller.name for lease in queue.leases.of_others(action.labeller)}
        return {
            "wording": self._wording,
            "done": self._sample.done,
            "revision": queue.revision,
            "has_labels": self._sample.has_labels,
            "last": self._describe_move(queue.last_move(action.labeller)),
            "others": sorted(filter(None, others.values())),
            "calibration": self._calibration.describe(queue.revision) if self._calibration else None,
        }

    def _view(self, action: LabelAction) -> Json:
        """What the page shows next."""
        queue = self._queue
        preferred = self._least_sure if action.picking else []
        assignment = queue.next_assignment(preferred, action.labeller)
        view = self._status(action) | {"turn": None}
        if self._has_old_questions(action):
            view["questions"] = self._questions
        if assignment is None:
            return view | {"open": len(self._sample.items) - self._sample.done}

        item = assignment.item
        suggested = None
        if item.mark.purpose == "picked":  # a suggestion would sway the label of a random row
            suggested = queue.outcome_of(assignment, self._suggestions.get(digest(item.state), {}))
        return view | {
            "turn": assignment.id,
            "question": assignment.question,
            "fields": describe_state(item.state),
            "suggested": suggested,
            "ticked": queue.outcome_of(assignment, item.labels),  # a spreadsheet may have given some of a row's tags
        }

    def _describe_move(self, move: Move | None) -> Json | None:
        if move is None:
            return None
        item, name = move.assignment
        longest = max((text for _, text in describe_state(item.state)), key=len)
        outcome = self._queue.outcome_of(move.assignment, item.labels)
        return {"question": name, "outcome": outcome, "text": longest[:_EXCERPT_CHARACTERS]}

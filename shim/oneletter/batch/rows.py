"""Deciding a batch run's rows, and making sure that one model and one profile answer them all."""

import json
from collections.abc import Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from oneletter.batch.blocks import Blocks, WaitingRow
from oneletter.batch.checkpoint import Checkpoint
from oneletter.batch.job import Item, Job
from oneletter.batch.results import RowResult
from oneletter.concurrency import for_each
from oneletter.decide.protocol import Decider, Wrapping
from oneletter.decide.remote import PROBE, RETRY_FOR_S, Retrying
from oneletter.engines.identity import ModelIdentity
from oneletter.errors import InvalidRequest, Message, TooLarge, Unanswerable, UsageError, printable
from oneletter.policy.gate import withdraw
from oneletter.progress import Progress
from oneletter.schemas.reply import ModelStatus, Reply
from oneletter.schemas.request import Request
from oneletter.tables.cells import fold
from oneletter.tables.table import listed


@dataclass(frozen=True)
class Concurrency:
    concurrency: int = 64
    retry_for_s: float = RETRY_FOR_S


class RowDecider:
    """Asks about rows, and records each result in the checkpoint. Call `identify` first."""

    def __init__(
        self, job: Job, checkpoint: Checkpoint, decider: Decider, limits: Concurrency, progress: Progress
    ) -> None:
        self.job = job
        self.checkpoint = checkpoint
        self.progress = progress
        self._concurrency = limits.concurrency
        self._notices: set[str] = set()
        self._wrong_column: dict[str, str] = {}
        self._questions_work = False

        retrying = Retrying(_SameModel(decider, checkpoint), limits.retry_for_s, progress, resumes=True)
        retrying.recheck = self.identify
        self.model: Decider = retrying
        """The run's model: it waits out an outage, and raises if anything else answers."""

    async def identify(self) -> ModelStatus:
        """Find out what answers. Raises if the run began with something else."""
        status = await self.model.describe(self.job.model)
        self._check_column(status)
        self._check_cell_formats(status)
        self._record_certificates(status)
        return status

    async def decide(self, items: Iterable[Item], student: Decider | None = None) -> None:
        """Decide those of the items that have no result yet.

        A `student` answers in the model's place. No label has shown its answers to be right, so they get no gate.
        """
        decider = student or self.model

        async def decide_row(row: WaitingRow | None) -> None:
            assert row is not None
            outcome = row.refusal or await self._reply_or_error(decider, await row.request())
            if isinstance(outcome, Reply):
                self.checkpoint.record_reply(row.key, outcome, with_gates=student is None)
            else:
                self.checkpoint.record_error(row.key, outcome)
            blocks.finish(row)
            advance()

        async with aclosing(Blocks(self.job, self.checkpoint, decider)) as blocks:
            with self.progress.counting("Deciding", self.checkpoint.distinct, self.checkpoint.decided) as advance:
                await for_each(blocks.rows(items), decide_row, self._concurrency, wanted=bool, gradually=True)

    async def _reply_or_error(self, decider: Decider, request: Request) -> Reply | RowResult:
        """Raises where the fault is not this row's, and waiting has not helped or cannot."""
        try:
            reply = await decider.decide(request)
        except Unanswerable as error:
            return RowResult(error=error.message, retry=True)
        except (InvalidRequest, TooLarge) as error:
            if not self._questions_work:
                await self._check_questions(decider)
            return RowResult(error=error.message)
        self._questions_work = True

        if self._wrong_column:
            withdrawn = {name: withdraw(reply.answers[name], why) for name, why in self._wrong_column.items()}
            reply = reply.model_copy(update={"answers": reply.answers | withdrawn})
        self._report_certificates(reply)
        return reply

    async def _check_questions(self, decider: Decider) -> None:
        try:
            await decider.decide(self.job.request(PROBE))
        except (InvalidRequest, TooLarge) as error:
            cause = Message("these questions are refused, whatever the row: {problem}", problem=error.message)
            raise UsageError(cause) from None
        self._questions_work = True

    def _check_column(self, status: ModelStatus) -> None:
        """The server sees only a text, so it cannot tell that this is not the column that it was calibrated on."""
        columns = self.job.states.columns
        if not status.columns or len(columns) != 1:
            return
        from oneletter.policy.profile import question_digest  # loads NumPy

        for name, question in self.job.questions.items():
            calibrated_on = status.columns.get(question_digest(question))
            if calibrated_on is None or fold(calibrated_on) == fold(columns[0]):
                continue
            why = f"it was calibrated on the column {listed([calibrated_on])}, and this run reads {listed(columns)}"
            if self.job.table.find_all(calibrated_on):
                self._wrong_column[name] = why
            else:  # another export may well have another name for it
                self._say_once(f"The certificate of {name} holds only for the same kind of text: {why}.")

    def _check_cell_formats(self, status: ModelStatus) -> None:
        if not status.raw_cells or not self.job.table.formats_shown:
            return
        from oneletter.policy.profile import question_digest  # loads NumPy

        for name, question in self.job.questions.items():
            if question_digest(question) in status.raw_cells:
                self._say_once(
                    f"The profile of {name} was made when a workbook's 75% was read as 0.75. "
                    "Cells are now read as they are shown, so calibrate again if the model reads numbers or dates."
                )

    def _record_certificates(self, status: ModelStatus) -> None:
        if not status.certificates:
            return
        from oneletter.policy.profile import question_digest  # loads NumPy

        for name, question in self.job.questions.items():
            certificate = status.certificates.get(question_digest(question))
            if certificate:
                self.checkpoint.record_certificate(name, certificate)

    def _report_certificates(self, reply: Reply) -> None:
        for name, answer in reply.answers.items():
            if answer.x_uncertified:
                self._say_once(
                    f"The certificate of {name} does not apply, so those rows never get act: {answer.x_uncertified}."
                )
            if answer.x_suspended:
                self._say_once(f"An alarm has suspended the certificate of {name}, so act is confirm.")

    def _say_once(self, notice: str) -> None:
        if notice not in self._notices:
            self._notices.add(notice)
            self.progress.say(printable(notice, 1000))


class _SameModel(Wrapping):
    """Asks in the wording that the run began with, and holds every status and reply to what it began with.

    Replies are checked too, since a proxy can move a run to another server with no failure.
    """

    def __init__(self, inner: Decider, checkpoint: Checkpoint) -> None:
        super().__init__(inner)
        self._checkpoint = checkpoint
        self._wording: str | None = None

    async def describe(self, model: str | None = None) -> ModelStatus:
        status = await self._inner.describe(model)
        source = self._checkpoint.store.source
        wording = status.wording_for(source.fingerprint) if source else None
        status = status.in_wording(wording)

        self._checkpoint.require_model(ModelIdentity.of(status))
        profile = str(status.settings.get("profile") or "")
        self._checkpoint.require({"profile": profile, "settings": json.dumps(status.settings, sort_keys=True)})
        self._wording = wording
        return status

    async def prepare(self, requests: Sequence[Request]) -> Sequence[Request]:
        return await super().prepare([self._in_wording(request) for request in requests])

    async def decide(self, request: Request) -> Reply:
        reply = await self._inner.decide(self._in_wording(request))

        self._checkpoint.require_model(ModelIdentity.of(reply))
        facts = {"profile": reply.x_profile or ""}
        for name, answer in reply.answers.items():
            # A policy's steps differ from row to row. A server's defaults do not.
            if answer.x_steps and not answer.x_gate and "encoder" not in answer.x_steps:
                facts[f"steps:{printable(name)}"] = json.dumps([answer.x_steps, answer.x_none is None])
        self._checkpoint.require(facts)
        return reply

    def _in_wording(self, request: Request) -> Request:
        if self._wording in (None, request.x_options.wording):
            return request
        return request.with_options(wording=self._wording)

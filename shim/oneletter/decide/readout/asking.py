"""Answering one question: a read, and the further steps that were asked for."""

import asyncio
from dataclasses import dataclass, replace
from functools import partial

from oneletter.concurrency import all_of
from oneletter.decide.admission import Ticket
from oneletter.decide.readout.effort import Effort, Thinking
from oneletter.decide.readout.planning import Planned, pose_orders
from oneletter.decide.readout.prompter import Posed, Prompter
from oneletter.decide.readout.reader import LabelRead, Reader
from oneletter.decide.readout.template import Prepared
from oneletter.errors import ContextOverflow
from oneletter.letters.answers import build_answer, softmax
from oneletter.letters.labels import Label
from oneletter.letters.orders import disagreement, is_clear, pool
from oneletter.letters.pages import Scores, combine, finalists
from oneletter.wire.reply import Answer, Extras, Step
from oneletter.wire.request import Question


@dataclass(frozen=True)
class Asking:
    """What the questions of one request have in common."""

    prepared: Prepared
    effort: Effort
    prompter: Prompter
    reader: Reader
    ticket: Ticket
    thinker: Ticket
    """Thoughts take turns apart from reads, so that they cannot hold every slot."""
    started: float
    """On the event loop's clock. A deadline runs from here, so it covers the wait for a turn."""

    async def answer(self, planned: Planned) -> Answer:
        pages = (
            await all_of([partial(self._page, planned.pager, page) for page in planned.pages]) if planned.pages else []
        )
        poses = await self._final(planned, pages) if pages else planned.poses
        reads: list[LabelRead] = []
        for posed in poses:
            reads.append(_unshuffled(await self._read(self.prompter, posed), posed))
            if len(reads) > 1 and is_clear([each.logprobs for each in reads]):
                break
        steps: list[Step] = ["options-first" if self.effort.layout == "options-first" else "read"]
        extras: dict[str, object] = {"x_pages": len(pages) or None}
        if len(reads) > 1:
            steps.append("reread")
            extras |= {"x_orders": len(reads), "x_disagreement": disagreement([each.logprobs for each in reads])}
        if self.effort.thinking:
            steps.append("reason")
            try:
                async with asyncio.timeout_at(self.started + self.effort.thinking.deadline_s):
                    read, finished = await self._reason(poses[0], self.effort.thinking)
                reads, extras["x_reason"] = [read], "finished" if finished else "budget"
            except TimeoutError:
                extras["x_reason"] = "deadline"
        return self._build(planned.question, pages, poses[0], reads, extras | {"x_steps": steps})

    async def _read(self, prompter: Prompter, posed: Posed) -> LabelRead:
        async with self.ticket.slot():
            prompt = prompter.prompt(await posed.again() if posed.again else posed)
            read = await self.reader.labels(prompt, self._labels(posed))
        self.reader.input_tokens += posed.length - prompter.common_length
        return read

    async def _page(self, pager: Prompter, page: Posed) -> Scores:
        return dict(zip(page.order, (await self._read(pager, page)).logprobs, strict=True))

    async def _final(self, planned: Planned, pages: list[Scores]) -> list[Posed]:
        among = finalists(planned.question.outcomes, pages)
        final = replace(planned, poses=await pose_orders(self.prompter, self.effort, planned.question, among))
        limit = self.prepared.model.info.context - 1
        if final.length > limit:  # the options with the most characters need not be those with the most tokens
            raise ContextOverflow(("questions", planned.name), final.length, limit)
        return final.poses

    async def _reason(self, posed: Posed, budget: Thinking) -> tuple[LabelRead, bool]:
        template = self.prepared.thinking[self.effort.wording.reasoning_effort]
        context = self.prepared.model.info.context
        prompt = self.prompter.framed(posed, template.head, template.tail)
        room = context - 1 - len(prompt) - len(template.close)
        async with self.thinker.slot():
            thought = await self.reader.think(prompt, min(budget.max_tokens, room), template.stop)
        # The thought may quote the state, so it too is tokenised as plain text.
        tokens = (await self.prepared.tokenizer.encode(thought.text.rstrip()))[:room]
        self.reader.input_tokens += len(prompt) + len(template.close)
        labels = [label.after_a_word() for label in self._labels(posed)]
        async with self.ticket.slot():
            read = await self.reader.labels(replace(prompt, own=prompt.own + tokens + template.close), labels)
        return _unshuffled(read, posed), thought.finished

    def _labels(self, posed: Posed) -> tuple[Label, ...]:
        return self.prepared.template.labels[: len(posed.order)]

    def _build(
        self, question: Question, pages: list[Scores], posed: Posed, reads: list[LabelRead], extras: dict[str, object]
    ) -> Answer:
        logits = reads[0].logprobs if len(reads) == 1 else pool([read.logprobs for read in reads])
        if self.effort.none_of_these:
            extras["x_none"], logits = softmax(logits)[-1], logits[:-1]
        if pages:
            logits = combine(pages, dict(zip(sorted(posed.order), logits, strict=False)))  # less "none of these"
        if masses := [read.mass for read in reads if read.mass is not None]:
            extras["x_label_mass"] = sum(masses) / len(masses)
        else:
            extras["x_read"] = "top-k"
        return build_answer(question, softmax(logits), Extras.model_validate(extras))


def _unshuffled(read: LabelRead, posed: Posed) -> LabelRead:
    """A read by letter, put back in the order of the question's outcomes."""
    return LabelRead([value for _, value in sorted(zip(posed.order, read.logprobs, strict=True))], read.mass)

"""`x_options.trace`: the prompts that a model reads, as text. They are made from the objects that are sent to it."""

from collections.abc import Callable, Sequence
from functools import partial

from oneletter.prompts.chat_template import Frame
from oneletter.prompts.format import NONE_OF_THESE
from oneletter.readout.prompt_builder import PromptBuilder, QuestionPlan, QuestionPrompt
from oneletter.schemas.reply import MAX_TRACED_CHARACTERS, Step, TracedRead


class Tracer:
    """Describes the reads of one request. Each prompt repeats the state, so past a limit their texts are left out."""

    def __init__(self, builder: PromptBuilder) -> None:
        self._builder = builder
        self._characters_left = MAX_TRACED_CHARACTERS // builder.options.parts

    def first_reads(self, plan: QuestionPlan) -> list[TracedRead]:
        """The reads that do not depend on what the model answers."""
        if plan.pages:
            return self._pages(plan)
        return [self._read(plan, plan.prompts[0], self._builder.text, self._step(plan))]

    async def reads(self, plan: QuestionPlan, orders: Sequence[QuestionPrompt]) -> list[TracedRead]:
        """A question's pages, if it has any, and then the option orders that were read."""
        reads = self._pages(plan)
        for number, prompt in enumerate(orders, 1):
            if prompt.rebuild and self._characters_left > 0:
                prompt = await prompt.rebuild()
            parts = []
            if plan.pages:
                parts.append("final")
            if len(orders) > 1:
                parts.append(f"order {number} of {len(orders)}")
            reads.append(self._read(plan, prompt, self._builder.text, self._step(plan), ", ".join(parts)))
        return reads

    def reasoning(self, plan: QuestionPlan, prompt: QuestionPrompt, thought: str) -> TracedRead:
        """The read that follows the model's reasoning. The text up to `thought` is what it reasoned on."""
        template = self._builder.loaded.reasoning_templates[self._builder.options.wording.reasoning_effort]
        frame = Frame(template.frame.head, template.frame.tail + thought + template.close_text)
        return self._read(plan, prompt, partial(self._builder.text, frame=frame), "reason", "with its reasoning")

    def _pages(self, plan: QuestionPlan) -> list[TracedRead]:
        reads = []
        for number, page in enumerate(plan.pages, 1):
            part = f"page {number} of {len(plan.pages)}"
            reads.append(self._read(plan, page, plan.page_builder.text, self._step(plan), part))
        return reads

    def _step(self, plan: QuestionPlan) -> Step:
        if len(plan.prompts) > 1:
            return "reread"
        if self._builder.options.layout == "options-first":
            return "options-first"
        return "read"

    def _read(
        self,
        plan: QuestionPlan,
        prompt: QuestionPrompt,
        as_text: Callable[[QuestionPrompt], str],
        step: Step,
        part: str = "",
    ) -> TracedRead:
        loaded = self._builder.loaded
        read = TracedRead(reader=loaded.model.info.name, step=step, part=part or None)
        if self._characters_left <= 0:  # even making the text would copy the state
            return read
        text = as_text(prompt)
        self._characters_left -= len(text)
        if self._characters_left < 0:
            return read
        names = (*plan.question.outcomes, NONE_OF_THESE)
        options = {loaded.template.labels[place].letters: names[index] for place, index in enumerate(prompt.order)}
        return read.model_copy(update={"text": text, "options": options})

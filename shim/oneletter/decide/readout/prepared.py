"""Everything that we have learned about the model now being served."""

from dataclasses import dataclass

from oneletter.decide.readout.template import Template, ThinkingTemplate, build_template, build_thinking_template
from oneletter.decide.readout.tokenizer import PlainTokenizer
from oneletter.decide.readout.warming import Warming
from oneletter.engines.engine import Model
from oneletter.settings import Settings


@dataclass(frozen=True)
class Prepared:
    model: Model
    template: Template
    thinking: ThinkingTemplate
    tokenizer: PlainTokenizer
    warming: Warming

    @property
    def max_labels(self) -> int:
        info = self.model.info
        return len(self.template.labels) if info.exact else min(len(self.template.labels), info.max_ids)

    @property
    def thinking_reserve(self) -> int:
        plain, thinking = self.template, self.thinking
        return max(0, len(thinking.head + thinking.tail + thinking.close) + 1 - len(plain.head + plain.tail))


async def prepare(model: Model, settings: Settings) -> Prepared:
    template = await build_template(model)
    warming = Warming(model, settings.warm_prefix, [label.token for label in template.labels])
    return Prepared(model, template, await build_thinking_template(model, template), PlainTokenizer(model), warming)

"""Which reads a calibration needs, collecting them into the prediction store, and recalling them for fitting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np

from oneletter.calibrate.dataset import Dataset, Example
from oneletter.calibrate.embeddings import QuestionEmbeddings
from oneletter.calibrate.predictions import SKIPPED, CalibrationData, Reads
from oneletter.calibrate.reader import Query, Reader, open_reads
from oneletter.decide.protocol import Decider
from oneletter.errors import EngineError, EngineUnreachable, Message, SetupError, UsageError
from oneletter.policy.estimators import Floats, softmax
from oneletter.policy.profile import question_digest
from oneletter.progress import SILENT, Progress
from oneletter.schemas.levels import level_words
from oneletter.schemas.reply import ReadStep, Step
from oneletter.schemas.request import Choice, Options, Question, Reason
from oneletter.store import Prediction, PredictionStore, Source, unpack_logprobs

DEFAULT_STEPS: tuple[Step, ...] = ("encoder", "options-first", "read", "reread")

_LEAST_SHARE = 0.2  # a step is read only if the budget could give it to this share of the rows
_LEAST_ORDERS = 2

Steps = Mapping[ReadStep, Query]


@dataclass(frozen=True)
class StepConfig:
    """The steps that a policy may use, and their settings."""

    steps: Sequence[Step] = DEFAULT_STEPS
    orders: int = 4
    reason_tokens: int = 512
    reason_deadline_s: float = 120
    encoder: str | None = None
    """None stands for the default for the rows' language."""
    wide: bool | None = None
    """None reads new rows wide. True also reads again the rows whose stored reads have only the letters."""

    @property
    def needs_model(self) -> bool:
        return any(step != "encoder" for step in self.steps)

    def options(self, question: Question, source: Source) -> dict[ReadStep, Options]:
        """The options of each step that applies to this question and model. Where none does, the plain read's."""
        if source.relayed or source.joint:
            return {"read": Options(raw=True)}
        reason = Reason(max_tokens=self.reason_tokens, deadline_s=self.reason_deadline_s)
        possible: dict[ReadStep, Options] = {
            "options-first": Options(raw=True, layout="options-first"),
            "read": Options(raw=True, layout="state-first"),
            "reread": Options(raw=True, layout="state-first", reread=self.orders),
            "reason": Options(raw=True, layout="state-first", reason=reason),
        }
        if not isinstance(question, Choice):
            del possible["reread"]
        chosen = {step: options for step, options in possible.items() if step in self.steps}
        return chosen or {"read": possible["read"]}

    def queries(self, name: str, questions: Mapping[str, Question], source: Source) -> dict[ReadStep, Query]:
        """What to send for the question `name`, at each step."""
        sent = questions if source.joint else {name: questions[name]}
        return {step: Query(name, sent, options) for step, options in self.options(questions[name], source).items()}


@dataclass(frozen=True)
class Recalled:
    """What the store holds for one question, ready for fitting."""

    data: CalibrationData
    examples: Sequence[Example]
    """One for each row of `data`."""
    too_long: Sequence[Example] = ()
    """The examples that the server refused. They are in `data` only if there is an encoder, which may answer them."""
    over_budget: Sequence[ReadStep] = ()
    """The steps that were not read."""


@dataclass(frozen=True)
class ReadCollector:
    """Reads each question's examples with each step, into the store at `path`, and gives them back for fitting."""

    questions: Mapping[str, Question]
    datasets: Mapping[str, Dataset]
    path: Path
    step_config: StepConfig
    model: str | None = None
    concurrency: int = 8

    async def collect(
        self,
        decider: Decider,
        progress: Progress = SILENT,
        budget: float | None = None,
        *,
        encoder: bool = False,
        fingerprint: str | None = None,
    ) -> None:
        """Make the reads that the store lacks. If it lacks none, the server need not be there.

        They are in the wording that has `fingerprint`, or else in that of the store's own reads.
        """
        with open_reads(self.path) as store:
            earlier = store.source
            if fingerprint is None and earlier:
                fingerprint = earlier.fingerprint
            try:
                reader = await Reader.connect(decider, store, self.model, fingerprint)
            except (EngineError, SetupError) as error:
                if self._is_complete(store, budget, encoder):
                    progress.say(f"The server is not answering; {self.path} holds every read that is needed.")
                    return
                if encoder and isinstance(error, EngineUnreachable):
                    error.fix = Message("{fix}, or do without a model: {steps} encoder", fix=error.fix or "start it")
                raise

            way_back = earlier.identity.way_back(reader.source.identity) if earlier else None
            if way_back:
                notice = "The last reads in {path} are in another number format. To reuse them, {way_back}."
                progress.say(Message(notice, path=self.path, way_back=way_back))
            if not reader.source.relayed:
                await self._measure_prices(reader)
            await self._read(reader, self._wanted(store, budget, encoder), progress)

    def recall(
        self, budget: float | None, embeddings: Mapping[str, QuestionEmbeddings] | None
    ) -> tuple[Source, dict[str, Recalled]]:
        """The model that made the latest reads, and each question's reads. No server is needed."""
        with open_reads(self.path) as store:
            assert store.source is not None
            recalled = {}
            for name in self.questions:
                embedded = embeddings[name] if embeddings else None
                recalled[name] = self._recall_question(name, store, budget, embedded)
            return store.source, recalled

    async def _read(self, reader: Reader, wanted: list[tuple[Example, Query]], progress: Progress) -> None:
        if self.step_config.wide is False:
            await reader.read(wanted, self.concurrency, progress)
            return
        queries = {query.key: query for _, query in wanted}
        widened = {key: reader.widen(query) for key, query in queries.items()}
        wanted = [(example, widened[query.key]) for example, query in wanted]
        if self.step_config.wide and not any(query.wide for query in widened.values()):
            progress.say("This server gives no wide read for these steps, so the letters alone are used.")
        await reader.read(wanted, self.concurrency, progress, all_wide=bool(self.step_config.wide))
        if any(query.wide and _has_only_letters(_stored(reader.store, example, query)) for example, query in wanted):
            notice = "Some reads in {path} hold only the letters. {wide} reads them again, which often gains accuracy."
            progress.say(Message(notice, path=self.path))

    def _recall_question(
        self, name: str, store: PredictionStore, budget: float | None, embedded: QuestionEmbeddings | None
    ) -> Recalled:
        assert store.source is not None
        question = self.questions[name]
        examples = self.datasets[name].examples
        steps = self._affordable_steps(name, store, budget, embedded is not None)
        over_budget = [step for step in self.step_config.options(question, store.source) if step not in steps]

        wide_tokens: tuple[int, ...] = ()
        if self.step_config.wide is not False:
            wide_tokens = store.wide_tokens(question_digest(question))

        reads = {}
        is_too_long = np.zeros(len(examples), dtype=np.bool_)
        for step, query in steps.items():
            predictions = [_stored(store, example, query) for example in examples]
            reads[step] = _as_arrays(predictions, query, store)
            if wide_tokens and not any(map(_has_only_letters, predictions)):
                reads[step] = replace(reads[step], wide=_wide_array(predictions, len(wide_tokens), store))
            is_too_long |= [prediction.logprobs is None for prediction in predictions]
        too_long = [examples[index] for index in np.flatnonzero(is_too_long)]

        data = replace(
            without_reads(question, self.datasets[name], embedded).data,
            steps=reads,
            options={step: query.options for step, query in steps.items()},
            wide_tokens=wide_tokens,
            plain_read=store.price(self._plain_read(name, store.source).key),
        )
        if embedded or not too_long:  # an encoder may answer a long row, so the certificate must count it
            return Recalled(data, examples, too_long, over_budget)
        if is_too_long.all():
            raise UsageError("every row is too long for the model's context", "shorten the rows or the question")
        return Recalled(data[~is_too_long], list(compress(examples, ~is_too_long)), too_long, over_budget)

    def _is_complete(self, store: PredictionStore, budget: float | None, encoder: bool) -> bool:
        if store.source is None or self.model not in (None, store.source.model):
            return False
        return all(store.get(example.key, query.key) for example, query in self._wanted(store, budget, encoder))

    def _wanted(self, store: PredictionStore, budget: float | None, encoder: bool) -> list[tuple[Example, Query]]:
        wanted = []
        for name in self.questions:
            queries = self._affordable_steps(name, store, budget, encoder).values()
            wanted += [(example, query) for example in self.datasets[name].examples for query in queries]
        return wanted

    async def _measure_prices(self, reader: Reader) -> None:
        for name, dataset in self.datasets.items():
            states = [example.state for example in dataset.examples]
            steps = {"read": self._plain_read(name, reader.source)}
            for query in (steps | self.step_config.queries(name, self.questions, reader.source)).values():
                await reader.measure_price(query, states, questions_per_state=len(self.questions))

    def _plain_read(self, name: str, source: Source) -> Query:
        """The read whose price is the unit of every cost."""
        return StepConfig(["read"]).queries(name, self.questions, source)["read"]

    def _affordable_steps(self, name: str, store: PredictionStore, budget: float | None, encoder: bool) -> Steps:
        """Calibrating a step reads every row with it, so those that the budget could hardly use are left out."""
        assert store.source is not None
        steps = self.step_config.queries(name, self.questions, store.source)
        unit = store.price(self._plain_read(name, store.source).key)
        if budget is None or not unit:
            return steps
        costs = {}
        for step, query in steps.items():
            price = store.price(query.key)
            if price is None:
                return steps
            costs[step] = price / unit
        if "reread" in costs:
            costs["reread"] = _LEAST_ORDERS * costs["reread"] + costs.get("read", 0)

        if encoder:
            return {step: query for step, query in steps.items() if _LEAST_SHARE * costs[step] <= budget}
        cheapest = min(costs, key=costs.__getitem__)  # every row gets this one
        spare = budget - costs[cheapest]
        return {step: query for step, query in steps.items() if step == cheapest or _LEAST_SHARE * costs[step] <= spare}


def without_reads(question: Question, dataset: Dataset, embedded: QuestionEmbeddings | None) -> Recalled:
    """The examples' labels and embeddings, which is all that the encoder alone needs."""
    examples = dataset.examples
    positions = {outcome: index for index, outcome in enumerate(question.outcomes)}
    labels = np.array([positions.get(example.label, SKIPPED) for example in examples])
    is_random = np.array([example.is_random and example.stands_for_group for example in examples])
    certifying = None
    if dataset.label_progress:  # a sample's rows were drawn either to fit or to certify
        certifying = np.array([example.certifying and example.stands_for_group for example in examples])
    groups = np.cumsum([example.stands_for_group for example in examples])  # that row is its group's first
    data = CalibrationData(question.outcomes, labels, is_random, {}, embedded, {}, certifying=certifying, groups=groups)
    return Recalled(replace(data, levels=level_words(question)), examples)


def _stored(store: PredictionStore, example: Example, query: Query) -> Prediction:
    prediction = store.get(example.key, query.key)
    if prediction is None:
        raise UsageError(f"{store.path} has no read of {example.where}", "calibrate again")
    if prediction.logprobs is not None and len(prediction.logprobs) != len(query.question.outcomes):
        raise UsageError(f"{store.path} is damaged", "delete it to read the rows again")
    return prediction


def _as_arrays(predictions: Sequence[Prediction], query: Query, store: PredictionStore) -> Reads:
    uniform = [0.0] * len(query.question.outcomes)
    price = store.price(query.key)
    return Reads(
        probabilities=softmax(np.array([prediction.logprobs or uniform for prediction in predictions])),
        tokens=np.array([_cost(prediction, query, price) for prediction in predictions], dtype=np.float64),
        reads=np.array([prediction.reads for prediction in predictions], dtype=np.float64),
        late=np.array([prediction.late or prediction.logprobs is None for prediction in predictions]),
    )


def _has_only_letters(prediction: Prediction) -> bool:
    return prediction.logprobs is not None and prediction.wide is None


def _wide_array(predictions: Sequence[Prediction], tokens: int, store: PredictionStore) -> Floats:
    """A row that was too long to read is all NaN."""
    wide = np.full((len(predictions), tokens), np.nan)
    for row, prediction in enumerate(predictions):
        if prediction.wide is not None:
            try:
                wide[row] = unpack_logprobs(prediction.wide, tokens)
            except ValueError:
                raise UsageError(f"{store.path} is damaged", "delete it to read the rows again") from None
    return wide


def _cost(prediction: Prediction, query: Query, price: float | None) -> float:
    """In tokens. The engine's own count is used only where the price cannot be."""
    if price is None or (query.options.reason and prediction.thought is None):
        return prediction.tokens
    reads = prediction.reads if query.options.reread else 1
    return price * reads + (prediction.thought or 0)

"""A table's embeddings, which all its questions share, and fitting the encoder's stage on one question's rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from oneletter.calibrate.linear_probe import ProbeFitter, ProbeTask, Targets
from oneletter.calibrate.outliers import OutlierFit, RowTexts, TextInspector, fit_outliers
from oneletter.calibrate.ridge import OnStep, ignore_step
from oneletter.calibrate.scaling import Ints
from oneletter.policy.cascade import EncoderPrediction, EncoderStage, Mask
from oneletter.policy.encoder import Encoder, Vectors, plain_text
from oneletter.policy.familiarity import Contents
from oneletter.prompts.format import option_texts
from oneletter.schemas.request import Noul, Question, Text


class TableEmbeddings:
    """The embeddings of a table's states. Work that needs no label is done once here, for all the questions."""

    def __init__(self, vectors: Vectors, texts: RowTexts | None = None, on_step: OnStep = ignore_step) -> None:
        self.vectors = vectors
        """A row that is past the encoder's limit has zeros."""
        self.texts = texts
        """None only where the vectors are simulated."""
        self.probes = ProbeFitter(vectors, on_step)

    @classmethod
    def of(
        cls, encoder: Encoder, states: Sequence[Text], vectors: Vectors, on_step: OnStep = ignore_step
    ) -> "TableEmbeddings":
        """`vectors` are the states' embeddings."""
        return cls(vectors, RowTexts([plain_text(state) for state in states], TextInspector(encoder)), on_step)

    def for_question(self, question: Question) -> "QuestionEmbeddings":
        """All the rows. The options' descriptions are embedded here."""
        descriptions = {}
        names = self.vectors[:0]
        if self.texts:
            descriptions = option_descriptions(question)
            names = self.texts.inspector.encoder.embed(list(descriptions.values()))
        named = np.array(list(descriptions), dtype=np.int64)
        return QuestionEmbeddings(self, np.arange(len(self.vectors)), names, named)


@dataclass(frozen=True)
class QuestionEmbeddings:
    """The embeddings of a question's rows and of its options."""

    table: TableEmbeddings
    rows: Ints
    """Indexes into the table."""
    names: Vectors
    """One for each option that has a description."""
    named: Ints
    """The outcome that each of `names` stands for."""

    @classmethod
    def of(cls, encoder: Encoder, question: Question, states: Sequence[Text], vectors: Vectors) -> "QuestionEmbeddings":
        """For a question that has its table to itself."""
        return TableEmbeddings.of(encoder, states, vectors).for_question(question)

    def __getitem__(self, rows: Mask | Ints) -> "QuestionEmbeddings":
        return replace(self, rows=self.rows[rows])

    @property
    def vectors(self) -> Vectors:
        return self.table.vectors[self.rows]

    @property
    def texts(self) -> RowTexts | None:
        if self.table.texts is None:
            return None
        return self.table.texts[self.rows]

    def predict(self, stage: EncoderStage) -> EncoderPrediction:
        """What the server's encoder stage would make of these rows."""
        vectors = self.vectors
        return stage.predict(vectors, self._contents(stage, vectors))

    def unfamiliar(self, stage: EncoderStage) -> Mask:
        """The same, without the cost of the probe."""
        vectors = self.vectors
        return stage.unfamiliar(vectors, self._contents(stage, vectors))

    def expect_fit(self, targets: Targets, groups: Ints | None = None) -> None:
        """Note that `fit_encoder` may be given these later, so that questions on the same rows can share its work."""
        self.table.probes.expect(self.probe_task(targets, groups))

    def probe_task(self, targets: Targets, groups: Ints | None) -> ProbeTask:
        return ProbeTask.of(self.rows, groups, targets, self.names, self.named)

    def _contents(self, stage: EncoderStage, vectors: Vectors) -> Contents | None:
        texts = self.texts
        if stage.text_check is None or texts is None:
            return None
        return texts.inspect(stage.text_check, vectors)


def option_descriptions(question: Question) -> dict[int, str]:
    """The words that describe each outcome, by its index. A bare yes or no describes nothing, and is left out."""
    texts = [text.replace("_", " ") for text in option_texts(question)]
    if isinstance(question, Noul):
        texts = [text.partition(": ")[2] for text in texts]
    return {index: text for index, text in enumerate(texts) if text.strip()}


def fit_encoder(
    embedded: QuestionEmbeddings, targets: Targets, groups: Ints | None = None, outliers: OutlierFit | None = None
) -> tuple[EncoderStage, EncoderPrediction]:
    """Fit the encoder's stage, and predict each row without its group. Given `outliers`, only the probe is fitted."""
    probe = embedded.table.probes.fit(embedded.probe_task(targets, groups))
    if outliers is None:
        labels = np.append(targets.argmax(axis=1), embedded.named)
        outliers = fit_outliers(embedded.vectors, embedded.names, labels, embedded.texts, groups)
    stage = EncoderStage(step="encoder", head=probe.estimator, familiar=outliers.detector, text_check=outliers.check)
    return stage, EncoderPrediction(probe.out_of_fold, outliers.unfamiliar)

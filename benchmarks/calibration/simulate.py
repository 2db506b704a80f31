"""Run the whole calibration on invented models whose true error is known, and count the broken bounds.

    python -m benchmarks.calibration.simulate [DRAWS [SHAPE ...]] > benchmarks/calibration/runs/simulation.json

A draw labels a few hundred rows from a population, calibrates on them, and then measures the certified policy on the
whole population. Rows are drawn with replacement, so that measurement is the exact truth. A draw counts as
broken if any of its bounds is: the one on error, or one on misses.
"""

import asyncio
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from oneletter.calibrate.cascade_search import CalibrationConfig
from oneletter.calibrate.certification import fit_and_certify
from oneletter.calibrate.collect import without_reads
from oneletter.calibrate.dataset import read_datasets
from oneletter.calibrate.embeddings import QuestionEmbeddings, TableEmbeddings
from oneletter.calibrate.predictions import CalibrationData, Predictions, Reads
from oneletter.calibrate.risk_control import RISK
from oneletter.calibrate.scaling import Ints
from oneletter.calibrate.student import Draws, Sizes, Student, fit_students
from oneletter.calibrate.thresholds import as_thresholds, reaches
from oneletter.calibrate.tries import risk_of_try
from oneletter.policy.cascade import Mask
from oneletter.policy.encoder import unit
from oneletter.policy.estimators import Floats, softmax
from oneletter.schemas.reply import MissBound, Step
from oneletter.schemas.request import Choice
from oneletter.tables.frames import InMemoryTable

POPULATION = 5000
WIDTH = 8
MAX_DRAWS_WITH_ROOM = 150  # most draws go to the worst cases, in which a fault would show
TOKENS = {"options-first": 25, "read": 180}
DIGITS_AS_LETTERS = str.maketrans("0123456789", "bcdfghjklm")

Random = np.random.Generator
World = tuple[Ints, dict[Step, Floats]]
"""Labels, and each step's logits; for the encoder, its embeddings before they are normalised."""


def honest(random: Random, labels: Ints, outcomes: int, skill: float) -> Floats:
    """Logits that are exactly calibrated where the labels are uniform."""
    return skill * (skill * np.eye(outcomes)[labels] + random.normal(size=(len(labels), outcomes)))


def easy(random: Random) -> World:
    """Two outcomes, 92% right, and three times too sure."""
    labels = random.integers(2, size=POPULATION)
    return labels, {"read": 3 * honest(random, labels, 2, 2.0)}


def ladder(random: Random) -> World:
    """Five outcomes. The cheap step is weaker and has favourite letters."""
    labels = random.integers(5, size=POPULATION)
    cheap = 2 * honest(random, labels, 5, 2.0) + np.array([3, 0, 0, -2, 1])
    return labels, {"options-first": cheap, "read": 1.5 * honest(random, labels, 5, 2.8)}


def confused(random: Random) -> World:
    """Six outcomes, of which the model swaps two: only a matrix puts that right."""
    labels = random.integers(6, size=POPULATION)
    return labels, {"read": honest(random, labels, 6, 2.5)[:, [1, 0, 2, 3, 4, 5]]}


def rare(random: Random) -> World:
    """One row in seven is a yes, and the model's logits are coarse, so that many are equal."""
    labels = (random.random(POPULATION) > 1 / 7).astype(np.int64)
    return labels, {"read": honest(random, labels, 2, 1.5).round()}


def surely_wrong(random: Random) -> World:
    """The model's surest answers are wrong more often than its middling ones."""
    labels = random.integers(3, size=POPULATION)
    logits = honest(random, labels, 3, 2.8)
    fooled = random.random(POPULATION) < 0.03
    logits[fooled] = 20 * np.eye(3)[(labels[fooled] + 1) % 3]
    return labels, {"read": logits}


def just_over(random: Random) -> World:
    """About 11.5% wrong at every level of confidence: the hardest case for a 10% bound."""
    said = random.integers(2, size=POPULATION)
    labels = np.where(np.arange(POPULATION) < 0.115 * POPULATION, 1 - said, said)
    return labels, {"read": np.eye(2)[said] * random.uniform(1, 6, size=(POPULATION, 1))}


def barely_over(random: Random) -> World:
    """10.2% wrong, and equally sure of every answer, so that any certificate for 10% is false."""
    said = random.integers(2, size=POPULATION)
    labels = np.where(np.arange(POPULATION) < 0.102 * POPULATION, 1 - said, said)
    return labels, {"read": 2 * np.eye(2)[said]}


def one_in(random: Random, rows: int) -> Ints:
    """Labels of which one in `rows` is a, and the rest b."""
    return (random.random(POPULATION) > 1 / rows).astype(np.int64)


def needle(random: Random) -> World:
    """One row in twenty is an a, and the model is weak, so that always saying b keeps a 10% bound."""
    labels = one_in(random, 20)
    return labels, {"read": honest(random, labels, 2, 1.2)}


def needle_asked(random: Random) -> World:
    """One row in eight is an a, which is too common for the default bound on misses."""
    labels = one_in(random, 8)
    return labels, {"read": honest(random, labels, 2, 1.8)}


def hidden(labels: Ints, share: float = 0.215) -> Ints:
    """What the rows look like, if this share of the a rows look like b. The default is the hardest case for 20%."""
    rare_rows = np.flatnonzero(labels == 0)
    seen = labels.copy()
    seen[rare_rows[: round(share * len(rare_rows))]] = 1
    return seen


def needle_just_over(random: Random) -> World:
    """The model is equally sure of every answer, so to automate any b is to miss too much."""
    labels = one_in(random, 10)
    return labels, {"read": 4 * np.eye(2)[hidden(labels)]}


def lost_option(random: Random) -> World:
    """Four outcomes. One has 8% of the rows, and the model takes it for another."""
    labels = random.choice(4, size=POPULATION, p=[0.32, 0.3, 0.3, 0.08])
    logits = honest(random, labels % 3, 4, 3)
    return labels, {"read": logits}


def clusters(random: Random, labels: Ints, apart: float) -> Floats:
    """Embeddings. One text in fifty is unlike the rest, and says nothing of its label."""
    vectors = apart * np.eye(WIDTH)[labels] + random.normal(size=(len(labels), WIDTH))
    strange = random.random(len(labels)) < 0.02
    vectors[strange] = 3 * random.normal(size=(strange.sum(), WIDTH))
    return vectors


def encoder_first(random: Random) -> World:
    """Four outcomes. The encoder and the letters are each about 85% right, on different rows."""
    labels = random.integers(4, size=POPULATION)
    return labels, {"encoder": clusters(random, labels, 2.2), "read": 2 * honest(random, labels, 4, 2.2)}


def encoder_just_over(random: Random) -> World:
    """The encoder sees clearly, and 11.5% of the labels say otherwise."""
    seen = random.integers(2, size=POPULATION)
    labels = np.where(np.arange(POPULATION) < 0.115 * POPULATION, 1 - seen, seen)
    return labels, {"encoder": clusters(random, seen, 5)}


def match_soft(random: Random) -> World:
    """The model is unsure where the texts are."""
    vectors = clusters(random, random.integers(3, size=POPULATION), 2.5)
    logits = 2 * vectors[:, :3] + random.normal(size=(POPULATION, 3))
    return logits.argmax(axis=1), {"encoder": vectors, "read": logits}


def match_just_over(random: Random) -> World:
    """On 11.5% of the rows, the model says what nothing in the text foretells."""
    labels, steps = encoder_just_over(random)
    return labels, steps | {"read": 5 * np.eye(2)[labels]}


def match_needle(random: Random) -> World:
    """The model says a on one row in twenty, which the encoder can only half tell."""
    labels = one_in(random, 20)
    return labels, {"encoder": clusters(random, labels, 2), "read": 5 * np.eye(2)[labels]}


def match_needle_just_over(random: Random) -> World:
    """There are only two texts, and 21.5% of the model's rare answers are on the common one."""
    labels = one_in(random, 10)
    return labels, {"encoder": np.eye(WIDTH)[hidden(labels)], "read": 5 * np.eye(2)[labels]}


def match_needle_left_just_over(random: Random) -> World:
    """A quarter of the rare answers are on the common text. The model answers some rows, which leaves about 22%."""
    labels = one_in(random, 10)
    return labels, {"encoder": np.eye(WIDTH)[hidden(labels, 0.25)], "read": 5 * np.eye(2)[labels]}


@dataclass(frozen=True)
class Shape:
    """A world, with the number of labelled rows to draw from it and the bound to ask for."""

    world: Callable[[Random], World]
    rows: int
    max_error: float
    match: str | None = None
    """For `--match`: whether its promise is on the rest of a "table", or on new rows at a "server"."""
    max_miss: Mapping[str, float] = field(default_factory=dict)
    copies: int = 1
    """How many rows have each text, under different ticket numbers."""
    tries: int = 1
    """How often the table is calibrated as it grows to its size."""

    @property
    def name(self) -> str:
        if self.match:
            return f"{self.world.__name__}, {self.match}"
        if self.copies > 1:
            return f"{self.world.__name__}, {self.copies} copies"
        if self.tries > 1:
            return f"{self.world.__name__}, {self.tries} tries"
        return self.world.__name__

    @property
    def is_worst_case(self) -> bool:
        return self.world.__name__.endswith("_over")

    @property
    def has_encoder(self) -> bool:
        return self.name.startswith(("encoder", "match"))


SHAPES = (
    Shape(easy, 300, 0.10),
    Shape(ladder, 300, 0.10),
    Shape(confused, 300, 0.15),
    Shape(rare, 600, 0.05),
    Shape(surely_wrong, 400, 0.10),
    Shape(just_over, 300, 0.10),
    Shape(easy, 1200, 0.10, copies=4),
    Shape(barely_over, 900, 0.10, copies=6),
    Shape(barely_over, 1600, 0.10, tries=8),
    Shape(needle, 2000, 0.10),
    Shape(needle_asked, 2000, 0.05, max_miss={"a": 0.05}),
    Shape(needle_just_over, 600, 0.10),
    Shape(lost_option, 1000, 0.15),
    Shape(encoder_first, 400, 0.10),
    Shape(encoder_just_over, 300, 0.10),
    Shape(match_soft, 1500, 0.10, "table"),
    Shape(match_soft, 1500, 0.10, "server"),
    Shape(match_needle, 3000, 0.10, "table"),
    Shape(match_needle, 3000, 0.10, "server"),
    Shape(match_needle_just_over, 1500, 0.10, "server"),
    Shape(match_needle_left_just_over, 10_000, 0.10, "table"),
    Shape(match_just_over, 600, 0.10, "table"),
    Shape(match_just_over, 600, 0.10, "server"),
)


@dataclass(frozen=True)
class Tally:
    draws: int
    broken: int
    shares: Floats
    """The true share automated in each draw: 0 where nothing was certified."""


@dataclass(frozen=True)
class Truth:
    """What a certified policy does with all the rows that its promise is about."""

    outcomes: Sequence[str]
    predictions: Predictions
    acted: Mask
    miss_bounds: Sequence[MissBound]

    def breaks(self, max_error: float) -> bool:
        missed = self.acted & self.predictions.wrong
        broken = [missed.sum() > max_error * self.acted.sum()]
        for bound in self.miss_bounds:
            rows = np.isin(self.predictions.labels, [self.outcomes.index(option) for option in bound.options])
            broken.append(missed[rows].sum() > bound.max_miss * rows.sum())
        return any(broken)


def population(world: World) -> CalibrationData:
    """All the rows of a world, as calibration takes them."""
    labels, logits = world
    ones = np.ones(len(labels))
    steps = {
        step: Reads(softmax(logits[step]), tokens=ones * TOKENS[step], reads=ones, late=ones == 0)
        for step in logits
        if step != "encoder"
    }
    embedded = None
    if "encoder" in logits:
        vectors = unit(logits["encoder"].astype(np.float32))
        embedded = QuestionEmbeddings(
            TableEmbeddings(vectors), np.arange(len(vectors)), names=vectors[:0], named=labels[:0]
        )
    return CalibrationData(tuple("abcdef"[: labels.max() + 1]), labels, ones == 1, steps, embedded)


def with_copies(everyone: CalibrationData, drawn: Ints, copies: int) -> CalibrationData:
    """A table in which each drawn row recurs under other ticket numbers, read and grouped as `calibrate` does."""
    sources = {}
    table = []
    for place, row in enumerate(drawn):
        word = f"{place:04}{row:04}".translate(DIGITS_AS_LETTERS)
        for copy in range(copies):
            text = f"Ticket {1000 + place * copies + copy}: my {word} has stopped working again today"
            sources[text] = row
            table.append({"text": text, "q": everyone.outcomes[everyone.labels[row]]})
    question = Choice(instructions="Which?", criteria=dict.fromkeys(everyone.outcomes))
    dataset = read_datasets(InMemoryTable(table).table, [], {"q": question}, ["text"])["q"]
    grouped = without_reads(question, dataset, None).data
    rows = np.array([sources[example.state] for example in dataset.examples])
    return replace(everyone[rows], is_random=grouped.is_random, groups=grouped.groups)


def each_try(shape: Shape, everyone: CalibrationData, sample: CalibrationData, random: Random) -> list[Truth | None]:
    """The table grows in even steps, and is calibrated after each. Its rows are split anew, in the order of a hash."""
    hashes = random.random(shape.rows)
    truths = []
    for number in range(1, shape.tries + 1):
        so_far = sample[np.argsort(hashes[: shape.rows * number // shape.tries])]
        truths.append(certified(shape, everyone, so_far, risk_of_try(number)))
    return truths


def certified(shape: Shape, everyone: CalibrationData, sample: CalibrationData, risk: float = RISK) -> Truth | None:
    """The truth on the population. None if nothing is certified."""
    fit = fit_and_certify(sample, CalibrationConfig(shape.max_error, risk=risk, max_miss=shape.max_miss))
    if fit.certificate is None:
        return None
    predictions = fit.cascade.predict(everyone)
    return Truth(fit.outcomes, predictions, fit.acts_on(predictions), fit.certificate.miss_bounds)


def matched(shape: Shape, everyone: CalibrationData, sample: CalibrationData, random: Random) -> Truth | None:
    """The truth on the table or on the population, where the model's answers count as right."""
    unasked = np.ones(shape.rows, dtype=np.bool_)

    async def teacher(rows: Ints) -> dict[str, Floats]:
        unasked[rows] = False
        return {"q": sample.steps["read"].probabilities[rows]}

    draws = Draws(random.permutation(shape.rows), random.permutation(shape.rows), shape.match == "table")
    students, agreement = {"q": Student(sample.outcomes, sample.embedded)}, 1 - shape.max_error
    sizes = Sizes.of(shape.rows, len(sample.outcomes), agreement)
    result = asyncio.run(fit_students(students, draws, sizes, agreement, teacher))["q"]
    stage, match = result.stage, result.match
    if stage is None:
        return None
    rows = sample if draws.for_table else everyone
    predictions = rows.encoder_predictions(stage.predict(rows.embedded.vectors))
    stops = [match.stop_by_answer.get(outcome, stage.stop) for outcome in rows.outcomes]
    answered = reaches(predictions, as_thresholds(stops))
    if draws.for_table:
        answered &= unasked
    return Truth(rows.outcomes, predictions, answered, match.agreement.miss_bounds or ())


def draw_once(shape: Shape, everyone: CalibrationData, random: Random) -> list[Truth | None]:
    """The truth about each calibration of one sample."""
    drawn = random.integers(POPULATION, size=shape.rows // shape.copies)
    if shape.match:
        return [matched(shape, everyone, everyone[drawn], random)]
    if shape.copies > 1:
        return [certified(shape, everyone, with_copies(everyone, drawn, shape.copies))]
    if shape.tries > 1:
        return each_try(shape, everyone, everyone[drawn], random)
    return [certified(shape, everyone, everyone[drawn])]


def simulate(shape: Shape, draws: int, seed: int = 0) -> Tally:
    random = np.random.default_rng(seed)
    everyone = population(shape.world(random))
    broken = 0
    shares = np.zeros(draws)
    for draw in range(draws):
        truths = draw_once(shape, everyone, random)
        broken += any(truth.breaks(shape.max_error) for truth in truths if truth)
        if truths[-1]:
            shares[draw] = truths[-1].acted.mean()
    return Tally(draws, broken, shares)


def main(draws_per_shape: int = 400, names: Sequence[str] = ()) -> None:
    results = []
    for shape in SHAPES:
        if names and shape.name not in names:
            continue
        draws = draws_per_shape
        if not shape.is_worst_case:
            draws = min(draws, MAX_DRAWS_WITH_ROOM)
        tally = simulate(shape, draws)
        result = {
            "shape": shape.name,
            "rows": shape.rows,
            "max_error": shape.max_error,
            "draws": draws,
            "broken": tally.broken,
            "certified": int((tally.shares > 0).sum()),
            "over_half": int((tally.shares > 0.5).sum()),
            "mean_share": round(float(tally.shares.mean()), 4),
        }
        print(result, file=sys.stderr)
        results.append(result)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]), names=sys.argv[2:])

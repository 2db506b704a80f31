"""Draw a seeded sample of a public data set, as a JevBench task file. README.md says where each set comes from."""

import argparse
import csv
import hashlib
import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

INTENTS_26 = """card_payment_not_recognised virtual_card_not_working beneficiary_not_allowed exchange_charge
card_not_working transaction_charged_twice top_up_by_card_charge top_up_limits pending_top_up declined_card_payment
card_arrival topping_up_by_card apple_pay_or_google_pay pending_transfer declined_cash_withdrawal
get_disposable_virtual_card unable_to_verify_identity verify_top_up Refund_not_showing_up order_physical_card
declined_transfer wrong_exchange_rate_for_cash_withdrawal pending_card_payment receiving_money card_linking
fiat_currency_support""".split()  # noqa: SIM905 - 26 lines otherwise
# Made up, to lengthen banking77's list to the limit. None is the right answer to any row.
VERBS = "book cancel change clean compare find locate order rate rent repair return share upgrade"
THINGS = "bicycle cabin concert flight hotel_room kitchen laptop meal parking printer rental_car table taxi"
FILLERS = [f"{verb}_{thing}" for verb in VERBS.split() for thing in THINGS.split()]
SENTIMENTS = ["very negative", "negative", "neutral", "positive", "very positive"]
LEVEL_OF_RATING = {-4: 0, -3: 0, -2: 1, -1: 1, 0: 2, 1: 3, 2: 3, 3: 4, 4: 4}
BBH_TASKS = ["causal_judgement", "date_understanding", "disambiguation_qa", "navigate"]
YES_NO = ["no", "yes"]


@dataclass(frozen=True)
class Item:
    id: str
    family: str
    state: str
    question: dict[str, object]
    labels: list[str]
    expected: str | int
    provenance: dict[str, object] = field(default_factory=dict)
    split: str = "public"


Source = Iterator[tuple[int, Item]]  # each item, with the index of its row in the source


def lot(*key: object) -> bytes:
    """A draw that depends on its key alone, so a larger sample contains a smaller one, on any Python."""
    return hashlib.sha256(json.dumps(key).encode()).digest()


def banking77(data: Path, intents: list[str] | None = None) -> Source:
    intents = intents or json.loads((data / "banking77/categories.json").read_bytes())
    question: dict[str, object] = {
        "type": "choice",
        "instructions": "What is this bank customer's message about?",
        "criteria": dict.fromkeys(intents),
    }
    with (data / "banking77/test.csv").open(encoding="utf-8", newline="") as file:
        for index, row in enumerate(csv.DictReader(file)):
            if row["category"] in intents:
                yield index, Item(f"banking77-{index}", "banking77", row["text"], question, intents, row["category"])


def banking255(data: Path) -> Source:
    intents = json.loads((data / "banking77/categories.json").read_bytes())
    return banking77(data, FILLERS[: 255 - len(intents)] + intents)


def nlupp(data: Path) -> Source:
    """One question a message, about half of them on an intent that it has: at random, nearly all would be "no"."""
    ontology = json.loads((data / "nlupp/ontology.json").read_bytes())["intents"]
    asks = {name: each["description"] for name, each in ontology.items() if each["domain"] != ["hotels"]}
    for fold in range(4):
        for index, row in enumerate(json.loads((data / f"nlupp/banking/fold{fold}.json").read_bytes())):
            name = f"nlupp-{fold}-{index}"
            present = [intent for intent in asks if intent in row.get("intents", [])]
            yes = bool(present) and lot(name)[0] < 128
            _, intent = min((lot(name, each), each) for each in asks if (each in present) == yes)
            question: dict[str, object] = {"type": "noul", "instructions": asks[intent][0].upper() + asks[intent][1:]}
            yield index, Item(name, "nlupp", row["text"], question, YES_NO, YES_NO[yes], {"intent": intent})


def vader(data: Path) -> Source:
    """Nine ratings folded into five levels. The gold level is the most frequent; the nearest to the mean in a tie."""
    texts, ratings = (
        [line.split("\t") for line in (data / "vader" / name).read_text(encoding="utf-8").splitlines()]
        for name in ("tweets_GroundTruth.txt", "tweets_anonDataRatings.txt")
    )
    question: dict[str, object] = {
        "type": "score",
        "instructions": "What is the sentiment of this text?",
        "criteria": SENTIMENTS,
    }
    for index, (text, rated) in enumerate(zip(texts, ratings, strict=True)):
        levels = [LEVEL_OF_RATING[rating] for rating in json.loads(rated[3])]
        votes, mean = Counter(levels), sum(levels) / len(levels)
        *_, gold = min((-count, abs(level - mean), level) for level, count in votes.items())
        shares = {str(level): votes[level] / len(levels) for level in range(len(SENTIMENTS))}
        yield index, Item(f"vader-{index}", "vader", text[2], question, list(shares), gold, {"gold_probs": shares})


def bbh(data: Path) -> Source:
    for family in BBH_TASKS:
        for index, row in enumerate(json.loads((data / f"bbh/{family}.json").read_bytes())["examples"]):
            state, _, listed = row["input"].rpartition("\nOptions:\n")
            options = dict(re.findall(r"^\((\w)\) (.*)$", listed, re.MULTILINE))
            question: dict[str, object] = {"type": "noul", "instructions": "Is the answer to the question yes?"}
            if options:
                question = {"type": "choice", "instructions": "Which option is the right answer?", "criteria": options}
            gold = row["target"].strip("()") if options else row["target"].lower()
            yield index, Item(f"bbh-{family}-{index}", family, state, question, list(options) or YES_NO, gold)


SETS: dict[str, Callable[[Path], Source]] = {
    "banking77": banking77,
    "banking26": lambda data: banking77(data, INTENTS_26),
    "banking255": banking255,
    "nlupp": nlupp,
    "vader": vader,
    "bbh": bbh,
}


def sample(source: Source, count: int, seed: int, max_chars: int | None = None) -> list[Item]:
    """Every tenth source row is set aside for trying prompt wordings, and is never drawn."""
    items = [item for index, item in source if index % 10 != 9 and len(item.state) <= (max_chars or sys.maxsize)]
    return sorted(items, key=lambda item: lot(seed, item.id))[:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=SETS, help="banking26 and banking255 are banking77 with that many intents")
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds the public data sets")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-chars", type=int, help="leave out longer texts")
    parser.add_argument("--sort", action="store_true", help="list the options by name, as JevBench's files do")
    arguments = parser.parse_args()
    try:
        items = sample(SETS[arguments.set](arguments.data), arguments.count, arguments.seed, arguments.max_chars)
    except OSError as error:
        sys.exit(f"cannot read {error.filename}: {error.strerror}; rescore/README.md shows the layout of --data")
    if len(items) != arguments.count:
        sys.exit(f"--count must be from 1 to the number of rows that {arguments.set} can give, {len(items)} here")
    for item in items:
        print(json.dumps(asdict(item), sort_keys=arguments.sort))


if __name__ == "__main__":
    main()

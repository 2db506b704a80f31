"""Which way of reading a long list suits the served model: pages, or one read with pairs of letters."""

from statistics import fmean

from oneletter.decide.decider import Decider
from oneletter.deploy.doctor.finding import Finding
from oneletter.deploy.doctor.probes import ask, asking
from oneletter.errors import InvalidRequest
from oneletter.letters.answers import top_outcome
from oneletter.wire.request import Choice

_THINGS = """kettle ladder pillow wrench candle mirror basket helmet carpet hammer bucket jacket laptop napkin pencil
saddle teapot violin wallet blanket camera drill funnel guitar hose kayak lantern mattress necklace oven printer quilt
razor scarf toaster umbrella vase whistle anchor broom compass desk easel fridge glove hammock ink jug kite lamp mop
notebook oar piano rake sofa tent trumpet vest wardrobe apron bicycle clock doormat envelope fork globe harp iron
keyboard lock magnet needle padlock radio shovel towel""".split()  # noqa: SIM905 - 77 lines otherwise
_PLACES = (33, 58, 74)  # all past Z
_GOOD_MASS = 0.8

QUESTION = Choice(instructions="What did the customer buy?", criteria=dict.fromkeys(_THINGS))
PROBES = {_THINGS[place]: f"The {_THINGS[place]} that I bought from you arrived broken." for place in _PLACES}


async def long_lists(decider: Decider, wording: str) -> Finding:
    """A model that takes to pairs finds an option past Z, and gives little to tokens that are no label."""
    try:
        answers = [await ask(decider, asking(each, QUESTION).with_options(wording="pairs")) for each in PROBES.values()]
    except InvalidRequest:
        return Finding("long-lists", "skip", f"one read cannot take {len(_THINGS)} options here")
    found = sum(top_outcome(answer.probabilities) == thing for thing, answer in zip(PROBES, answers, strict=True))
    mass = fmean(1 if answer.x_label_mass is None else answer.x_label_mass for answer in answers)
    seen = f"one read found {found} of {len(PROBES)} options past Z, with {mass:.0%} of the probability on the labels"
    if found == len(PROBES) and mass >= _GOOD_MASS:
        return Finding("long-lists", "ok", f"{seen}: --wording pairs suits this model")
    if wording == "pages":
        return Finding("long-lists", "ok", f"{seen}: pages, the default, suit this model")
    return Finding("long-lists", "warn", seen, "serve with --wording pages; for a recipe, --set shim.wording=pages")

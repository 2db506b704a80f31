"""Recording how a policy would answer its own labelled rows had it never seen them, for `oneletter count`."""

from itertools import compress

from oneletter.calibrate.collect import Recalled
from oneletter.calibrate.predictions import SKIPPED, Predictions
from oneletter.policy.row_hashes import OutOfFold, RowHashes


def out_of_fold_answers(recalled: Recalled, predictions: Predictions, rows: RowHashes) -> OutOfFold:
    """`predictions` has an entry for each row that was not skipped."""
    is_labelled = recalled.data.labels != SKIPPED
    positions = rows.positions(example.duplicate_key for example in compress(recalled.examples, is_labelled))

    answers = [OutOfFold.NOT_FITTED] * rows.size
    probabilities = [0.0] * rows.size
    for position, chosen, top in zip(positions, predictions.chosen.tolist(), predictions.top.tolist(), strict=True):
        assert position is not None
        answers[position] = chosen
        probabilities[position] = round(top, 6)
    return OutOfFold(answers=tuple(answers), probabilities=tuple(probabilities))

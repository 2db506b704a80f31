"""Fitting a linear probe to a wide read: the logprobs of many tokens beside the letters, at the same position.

Each logprob is a linear view of the model's last hidden state. The probe is a ridge regression on those, stacked with
the corrected letters. The stack starts from the letters, and moves as far as the leave-one-out answers justify.
"""

import math

import numpy as np

from oneletter.calibrate.ridge import ridge
from oneletter.calibrate.scaling import DIGITS, Fit, Ints, log_base_rates, log_losses, stack
from oneletter.policy.estimators import Floats, PackedMatrix, WideProbe, centred_logprobs, wide_features

_MIN_ROWS = 30  # on fewer, noise can win the cross-validation, and then cost much accuracy
_NOISE = 0.2  # nats by which an engine's logprobs may differ between two reads of one prompt
_RIDGE_PENALTIES = np.array([0.001, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30])
_LEAST_DEVIATION = 0.05

# The prior on the weights of the regression, the letters and the base rates.
_PRIOR = np.array([0.3, 0.8, 0.0])
_PRIOR_DEVIATION = 0.5


def fit_wide_probe(letters: Floats, wide: Floats, labels: Ints, groups: Ints | None = None) -> Fit[WideProbe] | None:
    """Fit the probe on top of the cross-validated, corrected `letters`. None unless it does better than they do."""
    rows, outcomes = letters.shape
    is_known = np.isfinite(wide)
    if rows < _MIN_ROWS or len(np.unique(labels)) < 2 or not is_known.any():
        return None

    totals = np.where(is_known, wide, 0).sum(axis=0, keepdims=True)
    mean = PackedMatrix.of(totals / np.maximum(is_known.sum(axis=0), 1))
    x = wide_features(wide, mean.array)
    deviations = np.maximum(x.std(axis=0), _LEAST_DEVIATION)
    scales = deviations * math.sqrt(x.shape[1])  # a row's features then have a length of about 1

    # Fitting to noisy features is, on average, the same as this much more penalty (Bishop, 1995).
    noise_penalty = rows * float(np.mean(np.square(_NOISE / scales)))
    inputs = np.column_stack([x / scales, np.ones(rows)]).astype(np.float32)
    one_hot = np.eye(outcomes, dtype=np.float32)[labels]
    penalties = (noise_penalty + _RIDGE_PENALTIES).tolist()
    ((weights, left_out),) = ridge(lambda block: inputs[block], [one_hot], rows, groups, penalties)

    to_logits = 3 * math.sqrt(outcomes)  # about how far the logits move for a change of 1 in a probability
    base_rates = log_base_rates(labels, outcomes)
    logits = [to_logits * left_out.astype(np.float64), centred_logprobs(letters), base_rates]
    stacked = stack(logits, labels, groups, _PRIOR, _PRIOR_DEVIATION)
    if log_losses(stacked.out_of_fold, labels).mean() >= log_losses(letters, labels).mean():
        return None

    of_regression, of_letters, of_base_rates = stacked.estimator
    weights = of_regression * to_logits * weights
    probe = WideProbe(
        mean=mean,
        weights=PackedMatrix.of(weights[:, :-1] / scales),
        letters=of_letters,
        bias=(weights[:, -1] + of_base_rates * base_rates).round(DIGITS).tolist(),
    )
    return Fit(probe, stacked.out_of_fold)

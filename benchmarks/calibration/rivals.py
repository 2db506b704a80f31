"""What ten lines of scikit-learn would do: a logistic regression on TF-IDF, or on the encoder's embeddings."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from oneletter.calibrate.embeddings import QuestionEmbeddings
from oneletter.calibrate.scaling import Ints
from oneletter.policy.estimators import Floats

C = 100


def logistic(x, labels: Ints, outcomes: int, unseen) -> Floats:
    """Fit a logistic regression on `x`, which may be sparse, and give its probabilities for `unseen`."""
    truth = np.eye(outcomes)[labels]

    def objective(flat: Floats) -> tuple[float, Floats]:
        weights, bias = flat[:-outcomes].reshape(-1, outcomes), flat[-outcomes:]
        logs = log_softmax(x @ weights + bias, axis=1)
        slope = np.exp(logs) - truth
        loss = (weights**2).sum() / (2 * C) - (truth * logs).sum()
        return loss, np.append(x.T @ slope + weights / C, slope.sum(axis=0))

    start = np.zeros((x.shape[1] + 1) * outcomes)
    flat = minimize(objective, start, jac=True, method="L-BFGS-B", options={"maxiter": 60, "maxcor": 5}).x
    return softmax(unseen @ flat[:-outcomes].reshape(-1, outcomes) + flat[-outcomes:], axis=1)


def plain_head(rows: QuestionEmbeddings, labels: Ints, outcomes: int, unseen: Floats) -> Floats:
    """It too has the options' names as one more row each."""
    x = np.concatenate([rows.vectors, rows.names]).astype(np.float64)
    return logistic(x, np.append(labels, rows.named), outcomes, unseen)


def tf_idf(texts: Sequence[str], labels: Ints, outcomes: int, unseen: Sequence[str]) -> Floats:
    """On words and their character trigrams."""
    frequency = Counter(term for text in texts for term in _terms(text))
    column = {term: index for index, term in enumerate(frequency)}
    rarity = np.log((1 + len(texts)) / (1 + np.array(list(frequency.values())))) + 1

    def matrix(rows: Sequence[str]) -> sparse.csr_array:
        cells = [(row, column[term]) for row, text in enumerate(rows) for term in _terms(text) if term in column]
        row, term = np.array(cells).T
        lengths = np.sqrt(np.bincount(row, rarity[term] ** 2))
        return sparse.csr_array((rarity[term] / lengths[row], (row, term)), shape=(len(rows), len(column)))

    return logistic(matrix(texts), labels, outcomes, matrix(unseen))


def _terms(text: str) -> set[str]:
    words = [f" {word} " for word in re.findall(r"\w+", text.lower())]
    return {*words, *(word[start : start + 3] for word in words for start in range(len(word) - 2))}

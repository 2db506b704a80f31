"""Fitting the checks for unfamiliar text: the outlier detector on embeddings, and the check on the texts themselves."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import compress

import numpy as np

from oneletter.calibrate.scaling import DIGITS, Ints, group_members
from oneletter.markup import strip_markup
from oneletter.policy.cascade import Mask
from oneletter.policy.content import passages, words_of
from oneletter.policy.encoder import MAX_CHARACTERS, CachingEncoder, Encoder, Vectors, unit
from oneletter.policy.estimators import OutlierDetector, PackedMatrix
from oneletter.policy.familiarity import Contents, TextCheck

UNFAMILIAR_SHARE = 0.02
"""The share of texts from the fitting rows' own source that an outlier detector gives up."""
UNSEEN_WORD_SHARE = 0.01
"""The share of them that may be given up for having a word that the others lack."""
_FEWEST_GIVEN_UP = 3
"""One or two such rows turn up by chance in a small table. They must not end the list of words before "not"."""

_CENTRES = 48
_ROWS_PER_CENTRE = 6
_K_MEANS_ITERATIONS = 10
_EMPTY_CENTRE = 1e-2  # a sum of unit vectors that is shorter than this is only rounding error
_SIMILARITY_MARGIN = 0.01  # keeps the outlier threshold away from 0 and from 1

# A passage is boilerplate if it is in this many different texts, and in this share of them.
_BOILERPLATE_TEXTS = 3
_BOILERPLATE_SHARE = 0.01
_MOST_BOILERPLATE = 2000

_CHECKS_KEPT = 8  # a table's questions hold out only a few different shares of its rows

_GroupedText = tuple[int, str]


class TextInspector:
    """Learns text checks and applies them. Neither needs a label, so its latest results serve other questions."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = CachingEncoder(encoder)
        self._learned = lru_cache(_CHECKS_KEPT)(self._learn)
        self._inspectors = lru_cache(_CHECKS_KEPT)(self._caching_inspector)

    def learn(self, texts: Sequence[str], groups: Ints | None) -> tuple[TextCheck, Mask]:
        """The check, and the rows that it would reject for a word of theirs had each been left out with its group."""
        if groups is None:
            groups = np.arange(len(texts))
        rows = list(zip(groups.tolist(), texts, strict=True))
        check, rejected = self._learned(tuple(sorted(rows)))  # the order within a group differs between questions
        return check, np.array([row in rejected for row in rows], dtype=np.bool_)

    def inspect(self, check: TextCheck, texts: Sequence[str]) -> list[tuple[str, bool]]:
        """What `TextCheck.inspect` gives for each text."""
        inspect = self._inspectors(check.scripts, check.boilerplate, check.unseen_words)
        return [inspect(text) for text in texts]

    def _learn(self, rows: tuple[_GroupedText, ...]) -> tuple[TextCheck, set[_GroupedText]]:
        groups = np.array([group for group, _ in rows])
        texts = [text for _, text in rows]
        vocabulary = self.encoder.vocabulary
        check = TextCheck(scripts=vocabulary.scripts, boilerplate=_boilerplate(texts))
        contents = [content for content, _ in self.inspect(check, texts)]
        unseen_words, has_rare_word = _unseen_words(contents, vocabulary.common_words, groups)
        return check.model_copy(update={"unseen_words": unseen_words}), set(compress(rows, has_rare_word))

    def _caching_inspector(
        self, scripts: tuple[str, ...], boilerplate: tuple[str, ...], unseen_words: tuple[str, ...]
    ) -> Callable[[str], tuple[str, bool]]:
        check = TextCheck(scripts=scripts, boilerplate=boilerplate, unseen_words=unseen_words)
        return cache(partial(check.inspect, vocabulary=self.encoder.vocabulary))


@dataclass(frozen=True)
class RowTexts:
    """The rows' texts. Boilerplate is learned from the fitting rows, so their contents come later."""

    texts: Sequence[str]
    inspector: TextInspector

    def __getitem__(self, rows: Ints) -> "RowTexts":
        return replace(self, texts=[self.texts[row] for row in rows.tolist()])

    def inspect(self, check: TextCheck, whole: Vectors) -> Contents:
        """What `check` finds. `whole` has the embeddings of the whole texts."""
        found = self.inspector.inspect(check, self.texts)
        changed = {row: content for row, (content, _) in enumerate(found) if content != self.texts[row]}
        vectors = whole.copy()
        vectors[list(changed)] = self.inspector.encoder.embed(list(changed.values()))
        return Contents(vectors, np.array([rejected for _, rejected in found], dtype=np.bool_))


@dataclass(frozen=True)
class OutlierFit:
    detector: OutlierDetector
    check: TextCheck | None
    unfamiliar: Mask
    """Which rows would be unfamiliar, had each been left out with its group."""


def fit_outliers(
    rows: Vectors, names: Vectors, labels: Ints, texts: RowTexts | None, groups: Ints | None
) -> OutlierFit:
    """`names` has the embeddings of the options' descriptions. `labels` has the rows' outcomes, and then theirs."""
    if texts is None:
        detector, unfamiliar = _fit_detector(rows, names, labels, groups)
        return OutlierFit(detector, None, unfamiliar)

    check, has_rare_word = texts.inspector.learn(texts.texts, groups)
    # These rows have no unseen word, and without that list they have been inspected already.
    found = texts.inspect(check.model_copy(update={"unseen_words": ()}), rows)
    readable = ~found.rejected[:, None]
    detector, unfamiliar = _fit_detector(rows * readable, names, labels, groups)

    content_detector = None
    if not np.array_equal(found.vectors, rows):
        content_detector, unfamiliar_content = _fit_detector(found.vectors * readable, names, labels, groups)
        unfamiliar |= unfamiliar_content

    check = check.model_copy(update={"contents": content_detector})
    return OutlierFit(detector, check, unfamiliar | has_rare_word)


def _boilerplate(texts: Sequence[str]) -> tuple[str, ...]:
    """The hashes of the passages that recur. Texts that differ only in their numbers count as one."""
    shown = (strip_markup(text) for text in texts if len(text) <= MAX_CHARACTERS)
    distinct = {frozenset(key for key, _ in passages(text)) for text in shown}
    counts = Counter(key for keys in distinct for key in keys)
    enough = max(_BOILERPLATE_TEXTS, _BOILERPLATE_SHARE * len(distinct))
    recurring = [key for key, count in counts.items() if count >= enough]
    return tuple(sorted(recurring, key=lambda key: (-counts[key], key))[:_MOST_BOILERPLATE])


def _unseen_words(
    contents: Sequence[str], common_words: Sequence[str], groups: Ints | None
) -> tuple[tuple[str, ...], Mask]:
    """The commonest words that no row has, and the rows that have such a word if their group is left out.

    A row that alone has some word stands for the future texts that will have an unseen one. So the list of common words
    is cut where too many rows have a word of their own.
    """
    ranks = {word: rank for rank, word in enumerate(common_words)}
    row_words = [frozenset(words_of(content)) for content in contents]
    group_words = list(row_words)
    for group in group_members(groups):
        together = frozenset(word for row in group for word in row_words[row])
        for row in group:
            group_words[row] = together
    counts = Counter(word for words in set(group_words) for word in words)

    def commonest_own_rank(words: frozenset[str]) -> int:
        return min((ranks[word] for word in words if word in ranks and counts[word] == 1), default=len(ranks))

    own_ranks = np.array([commonest_own_rank(words) for words in row_words])
    given_up = max(math.ceil(UNSEEN_WORD_SHARE * len(contents)), _FEWEST_GIVEN_UP)
    cut = np.sort(own_ranks)[min(given_up, len(contents) - 1)]
    return tuple(word for word in common_words[:cut] if word not in counts), own_ranks < cut


def _fit_detector(rows: Vectors, names: Vectors, labels: Ints, groups: Ints | None) -> tuple[OutlierDetector, Mask]:
    """Find the rows' centres. Also give the rows that are far from all of them, with their own group left out.

    A row of zeros has no part in the threshold, and is always far.
    """
    vectors = np.concatenate([rows, names])
    clusters = _cluster(vectors, labels)
    sums = _sums(vectors, clusters)

    own_cluster = clusters[: len(rows)]
    to_centres = rows @ unit(sums).T
    for cluster, total in enumerate(sums):
        members = np.flatnonzero(own_cluster == cluster)
        to_centres[members, cluster] = (rows[members] * unit(total - rows[members])).sum(axis=1)
    for group in group_members(groups):
        touched = np.unique(own_cluster[group])
        others = sums[touched] - (own_cluster[group] == touched[:, None]) @ rows[group]
        others[np.linalg.norm(others, axis=1) < _EMPTY_CENTRE] = 0
        to_centres[group[:, None], touched] = rows[group] @ unit(others).T
    similarities = to_centres.max(axis=1)

    usable = rows.any(axis=1)
    threshold = 1.0
    if usable.any():
        threshold = float(np.quantile(similarities[usable], UNFAMILIAR_SHARE))
    threshold = min(max(threshold, _SIMILARITY_MARGIN), 1 - _SIMILARITY_MARGIN)
    detector = OutlierDetector(centres=PackedMatrix.of(unit(sums)), least=round(threshold, DIGITS))
    return detector, similarities < detector.least


def _sums(vectors: Vectors, clusters: Ints) -> Vectors:
    """The sum of each cluster's vectors."""
    return np.asarray(np.eye(clusters.max() + 1, dtype=np.float32)[clusters].T @ vectors)


def _cluster(vectors: Vectors, labels: Ints) -> Ints:
    """Each row's cluster. A common label gets several, since the texts whose answer is "no" have no one centre."""
    clusters = np.zeros_like(labels)
    total = 0
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        count = min(round(_CENTRES * len(rows) / len(labels)), len(rows) // _ROWS_PER_CENTRE)
        within_label = _k_means(vectors[rows], count)
        clusters[rows] = total + within_label
        total += int(within_label.max()) + 1
    return clusters


def _k_means(vectors: Vectors, count: int) -> Ints:
    """Spherical k-means from a fixed start. The clusters that are not empty are numbered from 0."""
    if count <= 1:
        return np.zeros(len(vectors), dtype=np.int64)
    nearest = np.arange(len(vectors)) % count
    for _ in range(_K_MEANS_ITERATIONS):
        centres = unit(np.eye(count, dtype=np.float32)[nearest].T @ vectors)
        nearest = (vectors @ centres.T).argmax(axis=1)
    return np.unique(nearest, return_inverse=True)[1]

"""Finding the rows that are not independent: those of one ticket or thread, and near-copies.

A row that is tested after its copy was learned from measures memory. So such rows form a group, which stays on one
side of every split. Rows are linked by any of these, and a group is all the rows that links connect:

- They have the same value in an id column.
- They have the same words, apart from numbers, ids, addresses and markup.
- They have the same text in their main field, which is the one with the most prose.
- Every sentence that one row quotes is in the other. If it quotes nothing, every sentence that it wrote.

Short sentences and boilerplate, such as a footer, are left out of the last comparison.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from scipy.cluster.hierarchy import DisjointSet

from oneletter.documents import normalize
from oneletter.files import digest
from oneletter.markup import strip_markup
from oneletter.policy.row_hashes import duplicate_key
from oneletter.schemas.request import Text
from oneletter.tables.cells import as_text, fold, unguard
from oneletter.tables.state import Field, fields, find_fields
from oneletter.tables.table import Row, Table

Ids = tuple[tuple[str, str], ...]
"""A row's ids, as pairs of a column's name and its value."""

_MIN_SENTENCE_WORDS = 4
_MIN_LINK_WORDS = 6
_MAX_REPEATS = 12  # what more texts than this have is boilerplate, or a common phrase
_MAX_QUOTES = 200


# Id columns

_THREAD = r"(?:ticket|thread|conversation|case|chat|session|issue|incident)"
_ID_COLUMN = re.compile(rf"(?:.*[\W_])?{_THREAD}[\W_]*(?:id|no|nr|num|number|key|ref|uuid|ts|#)\.?")
_BARE_ID_COLUMN = re.compile(_THREAD)
_ID_VALUE = re.compile(r"(?=.*\d)\S{1,64}")
_NO_ID = {"", "0", "-", "-1", "?", "n/a", "#n/a", "na", "nan", "none", "null", "unknown"}


class IdColumns:
    """The column that the user named for groups, and those that plainly hold a ticket's or a thread's id."""

    def __init__(self, table: Table, group: str | None = None, *, required: bool = True) -> None:
        """Unless it is `required`, the table may lack the column `group`."""
        self._fields: dict[str, Field] = {}
        self._bare: set[str] = set()
        for index, column in enumerate(table.columns):
            name = fold(column)
            if _BARE_ID_COLUMN.fullmatch(name):  # "ticket" may as well hold the text, and "issue" a category
                self._bare.add(name)
            if name in self._bare or _ID_COLUMN.fullmatch(name):
                self._fields[name] = Field(index)

        self._named = fold(group or "")
        if group and (required or find_fields(table, group)):
            self._fields[self._named] = fields(table, group)[0]
            self._bare.discard(self._named)

    def of(self, row: Row) -> Ids:
        ids = []
        for name, field in self._fields.items():
            value = fold(unguard(as_text(field.of(row)))).removesuffix(".0")  # pandas saves 2 as 2.0
            is_placeholder = value in _NO_ID and name != self._named
            if not value or is_placeholder or (name in self._bare and not _ID_VALUE.fullmatch(value)):
                continue
            ids.append((name, value))
        return tuple(ids)


# Groups


def find_groups(rows: Iterable[tuple[Text, Ids]]) -> list[str]:
    """Each row's group, as a hash that does not depend on the order of the rows.

    A row that is alone, or with exact copies, has its `duplicate_key`. No text is kept while this runs.
    """
    return _groups_of((state, ids, _parse(state)) for state, ids in rows)


class GroupFinder:
    """`find_groups` for each of a table's questions. They have the same rows or nearly, so a state is parsed once."""

    def __init__(self) -> None:
        self._parsed: dict[str, _Parsed] = {}
        self._found: dict[tuple[tuple[str, ...], tuple[Ids, ...]], list[str]] = {}

    def find(self, digests: Sequence[str], states: Sequence[Text], ids: Sequence[Ids]) -> list[str]:
        """Each has an entry for each row. `digests` are those of the states."""
        rows = (tuple(digests), tuple(ids))
        if rows not in self._found:
            for key, state in zip(digests, states, strict=True):
                if key not in self._parsed:
                    self._parsed[key] = _parse(state)
            parsed = [self._parsed[key] for key in digests]
            self._found[rows] = _groups_of(zip(states, ids, parsed, strict=True))
        return self._found[rows]


def _groups_of(rows: Iterable[tuple[Text, Ids, "_Parsed"]]) -> list[str]:
    keys = []
    by_id = defaultdict(list)
    by_words = defaultdict(list)
    by_field = _FieldIndex()
    by_key = defaultdict(list)
    sentences: dict[int, _Sentences] = {}
    for index, (state, ids, parsed) in enumerate(rows):
        keys.append(parsed.duplicate_key)
        for pair in ids:
            by_id[pair].append(index)
        if parsed.longest_field >= _MIN_LINK_WORDS:
            by_words[parsed.words].append(index)
            sentences[parsed.words] = _merged(parsed.sentences, sentences.get(parsed.words))
        by_key[keys[-1]].append(index)
        if isinstance(state, dict):
            by_field.add(index, state)

    links = _Links(len(keys), by_id.values())
    for same_words in by_words.values():
        links.join_copies(same_words)
    for containing in _quotations(sentences):
        links.join_copies([row for text in containing for row in by_words[text]])
    for same_state in by_key.values():
        links.join_outside_threads(same_state)
    for word_count, same_text in by_field.main_field():
        if word_count >= _MIN_LINK_WORDS:
            links.join_copies(same_text)
        elif word_count and len({keys[row] for row in same_text}) <= _MAX_REPEATS:
            links.join_outside_threads(same_text)
    return links.group_keys(keys, by_id)


class _FieldIndex:
    """For states that are objects: the rows that have each value of each field."""

    def __init__(self) -> None:
        self._fields: defaultdict[str, dict[int, tuple[int, list[int]]]] = defaultdict(dict)

    def add(self, row: int, state: Mapping[str, object]) -> None:
        for name, value in state.items():
            text = " ".join(" ".join(map(_folded, _values(value))).split())
            values = self._fields[name]
            if hash(text) not in values:
                values[hash(text)] = (len(_WORD.findall(_without_ids(text))), [])
            _, rows = values[hash(text)]
            rows.append(row)

    def main_field(self) -> Iterable[tuple[int, list[int]]]:
        """Each value's number of words, and its rows, in the field whose distinct values have the most words."""
        words = {name: sum(count for count, _ in values.values()) for name, values in self._fields.items()}
        if not words:
            return []
        return self._fields[max(sorted(words), key=words.__getitem__)].values()


class _Links:
    """The groups so far. A thread is two or more rows that share an id."""

    def __init__(self, rows: int, sharing_an_id: Iterable[Sequence[int]]) -> None:
        self._sets = DisjointSet(range(rows))
        for same_id in sharing_an_id:
            self._join(same_id)
        self._threads = {row: self._sets[row] for row in range(rows) if self._sets.subset_size(row) > 1}

    def join_copies(self, rows: Sequence[int]) -> None:
        """A text that many threads have is a canned reply, and does not make them one."""
        threads = {self._threads[row] for row in rows if row in self._threads}
        if len(threads) > _MAX_REPEATS:
            self.join_outside_threads(rows)
        else:
            self._join(rows)

    def join_outside_threads(self, rows: Sequence[int]) -> None:
        """For a text as short as "Thanks!", which says nothing of whether two threads are related."""
        self._join([row for row in rows if row not in self._threads])

    def group_keys(self, row_keys: Sequence[str], by_id: dict[tuple[str, str], list[int]]) -> list[str]:
        first_ids: dict[int, tuple[str, str]] = {}
        for pair in sorted(by_id):
            for row in by_id[pair]:
                if row in self._threads:
                    first_ids.setdefault(self._sets[row], pair)

        group_keys = list(row_keys)
        for members in self._sets.subsets():
            distinct = {row_keys[row] for row in members}
            first_id = first_ids.get(self._sets[min(members)])
            if len(distinct) == 1 and first_id is None:
                continue
            # The least of many hashes is small. Hashing it again keeps large groups from sorting first.
            group_key = digest([min(distinct), first_id])
            for row in members:
                group_keys[row] = group_key
        return group_keys

    def _join(self, rows: Sequence[int]) -> None:
        for row in rows[1:]:
            self._sets.merge(rows[0], row)


# Quotation


@dataclass(frozen=True, slots=True)
class _Sentences:
    """A text's sentences, each as a hash of its words and their number."""

    written: frozenset[tuple[int, int]]
    quoted: frozenset[tuple[int, int]]


def _merged(sentences: _Sentences, others: _Sentences | None) -> _Sentences:
    """Texts with the same words may be punctuated differently, and the result must not depend on which came first."""
    if others is None or others == sentences:
        return sentences
    return _Sentences(sentences.written | others.written, sentences.quoted | others.quoted)


def _quotations(texts: dict[int, _Sentences]) -> Iterator[set[int]]:
    """Sets of texts: one text, and those that have all that it quotes, or all that it wrote if it quotes nothing."""
    holders = defaultdict(list)
    authors: Counter[tuple[int, int]] = Counter()
    for text, sentences in texts.items():
        authors.update(sentences.written)
        for sentence in sentences.written | sentences.quoted:
            holders[sentence].append(text)

    def is_boilerplate(sentence: tuple[int, int]) -> bool:
        # A long thread quotes its first message many times. A footer has many authors, or none among these rows.
        if 1 <= authors[sentence] <= _MAX_REPEATS:
            return len(holders[sentence]) > _MAX_QUOTES
        return len(holders[sentence]) > _MAX_REPEATS

    def content_of(part: Iterable[tuple[int, int]]) -> frozenset[tuple[int, int]]:
        content = frozenset(sentence for sentence in part if not is_boilerplate(sentence))
        if sum(words for _, words in content) < _MIN_LINK_WORDS:
            return frozenset()
        return content

    # A reply belongs with what it quotes. Its own words are often a stock phrase, which would chain the threads.
    quotes = {text: content_of(sentences.quoted) for text, sentences in texts.items()}
    for text, sentences in texts.items():
        content = quotes[text] or content_of(sentences.written)
        if not content:
            continue
        containing = set.intersection(*(set(holders[sentence]) for sentence in content))
        if not quotes[text]:
            containing = {other for other in containing if not quotes[other] or content & quotes[other]}
        if len(containing) > 1:
            yield containing


# Reading a state

_SPACED_LETTER = r"[^\W\d_\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]"
_WORD = re.compile(
    r"[\u3040-\u30ff\u3400-\u9fff]{1,2}"  # Chinese and Japanese have no spaces, and about two signs to a word
    r"|[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]{1,4}"  # nor have Thai, Lao, Burmese and Khmer
    rf"|(?:{_SPACED_LETTER}|['\u2019\u0300-\u036f\u0900-\u0dff])+"
)
_ASCII_TOKEN = re.compile(r"[a-z0-9@#][a-z0-9@#_%=&+/-]*(?:[.:?,]/*[a-z0-9][a-z0-9@#_%=&+/-]*)*")
_SIGN_OF_ID = re.compile(r"[0-9@]|://")
_SENTENCE_END = re.compile(r"[.!?:\u061f\u0964](?:\s|$)|\u3002|(?<=[^\x00-\x7f])[!?]|\n\s*\n")
_QUOTE_MARKS = re.compile(r"[ \t]*(?:>[ \t]*)+")
_REST_IS_QUOTED = re.compile(r"<blockquote\b|^-{2,} ?(?:original|forwarded) message|^from: .*\n(?:sent|date): ", re.M)


@dataclass(frozen=True, slots=True)
class _Parsed:
    duplicate_key: str
    words: int
    """A hash of all the words."""
    longest_field: int
    """Its number of words. Short fields, such as a name, do not add up to a text."""
    sentences: _Sentences


def _parse(state: Text) -> _Parsed:
    all_words: list[str] = []
    written: set[tuple[int, int]] = set()
    quoted: set[tuple[int, int]] = set()
    longest_field = 0
    for value in _values(state):
        words_before = len(all_words)
        for passage, is_quoted in _passages(_folded(value)):
            for sentence in _SENTENCE_END.split(_without_ids(passage)):
                words = _WORD.findall(sentence)
                all_words += words
                if len(words) >= _MIN_SENTENCE_WORDS:
                    (quoted if is_quoted else written).add((hash(tuple(words)), len(words)))
        longest_field = max(longest_field, len(all_words) - words_before)
    sentences = _Sentences(frozenset(written), frozenset(quoted))
    return _Parsed(duplicate_key(state), hash(tuple(all_words)), longest_field, sentences)


def _folded(text: str) -> str:
    return normalize("NFKC", text).casefold()


def _without_ids(text: str) -> str:
    """Remove numbers, dates, ids, addresses and links."""
    return _ASCII_TOKEN.sub(lambda token: "" if _SIGN_OF_ID.search(token[0]) else token[0], text)


def _values(value: object) -> Iterator[str]:
    """The texts in a state. Its keys are the same in every row, so they are left out."""
    if isinstance(value, dict):
        for name in sorted(value):
            yield from _values(value[name])
    elif isinstance(value, list):
        for item in value:
            yield from _values(item)
    elif value is not None:
        yield str(value)


def _passages(text: str) -> Iterator[tuple[str, bool]]:
    """The parts of a message without their markup, and whether each is quoted from another message."""
    found = _REST_IS_QUOTED.search(text)
    end = found.start() if found else len(text)
    written, quoted = [], []
    for line in _plain(text[:end]).splitlines():
        marks = _QUOTE_MARKS.match(line)
        # Each list gets a blank line for the other's, which ends its sentence.
        written.append("" if marks else line)
        quoted.append(line[marks.end() :] if marks else "")
    yield "\n".join(written), False
    yield "\n".join(quoted), True
    if found:
        yield _plain(text[end:]), True


def _plain(text: str) -> str:
    """A line of plain text may have been wrapped in the middle of a sentence. A block of HTML ends one."""
    stripped = strip_markup(text)
    if stripped == text:
        return text
    return stripped.replace("\n", "\n\n")

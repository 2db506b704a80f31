"""Which rows form a group, and that a group is never on both sides of a split."""

import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from oneletter.calibrate.dataset import read_datasets
from oneletter.calibrate.groups import IdColumns, find_groups
from oneletter.calibrate.scaling import stratified_folds
from oneletter.errors import UsageError
from oneletter.policy.row_hashes import duplicate_key
from oneletter.schemas.request import Noul
from oneletter.tables.read import open_table

TICKET = "My kettle smells of burning near the base. It was a present from my aunt."
FOOTER = "This message is private and is meant only for the person addressed. Please think before you print it."


def sentence(seed, words=8):
    draw = random.Random(seed)
    return " ".join("".join(draw.choices("abcdefghijklmnop", k=5)) for _ in range(words)) + "."


def sizes(states, ids=None):
    """The groups' sizes, largest first."""
    ids = ids or [None] * len(states)
    rows = [(state, (("ticket", value),) if value else ()) for state, value in zip(states, ids, strict=True)]
    return sorted(Counter(find_groups(rows)).values(), reverse=True)


@pytest.mark.parametrize(
    "copy",
    [
        TICKET.upper(),
        f"[SUP-4471] {TICKET} 2026-03-01 10:02 ann@example.com https://example.com/t?id=a",
        f"Is there any news on this matter?\n\nOn Monday, Ann wrote:\n> {TICKET}",
        "Hello?\n> > My kettle smells of burning near\n> > the base. It was a present\n> > from my aunt.",
        f"I have still not heard from you. {TICKET}",
        f"<div>I have still not heard from you</div><blockquote><p>{TICKET}</p></blockquote>",
        "That is the part that worries me.\n> My kettle smells of burning near the base.",
    ],
)
def test_a_near_copy_joins_its_original_and_nothing_else(copy):
    assert sizes([TICKET, sentence(1), copy, sentence(2)]) == [2, 1, 1]


@pytest.mark.parametrize("original", ["我的水壶底部有一股烧焦的味道。", "กาต้มน้ำของฉันมีกลิ่นไหม้ที่ฐานด้านล่าง"])
def test_scripts_without_spaces_are_linked_too(original):
    assert sizes([original, f"{sentence(1)}\n> {original}", f"#12 {original}"]) == [3]


@pytest.mark.parametrize("divider", ["\n> ", "\n-----Original Message-----\n", "<blockquote>"])
def test_replies_are_linked_by_a_ticket_that_is_not_in_the_table(divider):
    assert sizes([sentence(number) + divider + TICKET for number in range(3)]) == [3]


def test_a_stock_reply_does_not_chain_the_threads_that_it_quotes():
    stock = "I have still not heard anything from you."
    states = [text for number in range(5) for text in (sentence(number), f"{stock}\n> {sentence(number)}")]
    assert sizes([*states, stock]) == [2] * 5 + [1]


def test_a_long_thread_is_no_boilerplate():
    assert sizes([TICKET, *(f"{sentence(number)}\n> {TICKET}" for number in range(50))]) == [51]


@pytest.mark.parametrize(
    "form",
    [
        "{}\n\n" + FOOTER,
        "<html><style>p {{ font family is the same in every one }}</style><p class='a b c d e f g'>{}</p></html>",
        "Thank you very much. {}",
    ],
)
@pytest.mark.parametrize("words", [2, 8])
def test_footers_markup_and_common_phrases_link_nothing(form, words):
    states = [form.format(sentence(number, words)) for number in range(40)]
    assert sizes([*states, FOOTER, "Thank you very much."]) == [1] * 42


def test_a_footer_that_is_only_ever_quoted_links_nothing():
    assert sizes([f"{sentence(number)}\n\n> {FOOTER}" for number in range(40)]) == [1] * 40


def test_a_quotation_is_seen_beside_a_footer():
    others = [f"{sentence(number)}\n\n{FOOTER}" for number in range(20)]
    assert sizes([f"{TICKET}\n\n{FOOTER}", f"Any news? {TICKET}", *others]) == [2] + [1] * 20


@pytest.mark.parametrize("reply", ["Thanks!", "Thank you for writing to us, and an agent will answer soon."])
def test_a_reply_that_every_thread_has_does_not_chain_them(reply):
    states = [text for number in range(30) for text in (sentence(number), reply)]
    assert sizes(states, [f"T-{row // 2}" for row in range(60)]) == [2] * 30


def test_one_short_text_under_several_ticket_numbers_is_one_group():
    assert sizes(["card lost"] * 3, ["T-1", "T-2", "T-3"]) == [3]


def test_the_order_of_the_rows_decides_nothing():
    draw = random.Random(0)
    parts = [sentence(number) for number in range(60)] + ["Thanks!"] * 10
    rows = [
        ("\n> ".join(draw.sample(parts, draw.choice([1, 2]))), (("ticket", str(draw.randrange(400))),))
        for _ in range(80)
    ]
    expected = sorted(zip(rows, find_groups(rows), strict=True))
    assert 10 < len({group for _, group in expected}) < 70
    for _ in range(5):
        draw.shuffle(rows)
        assert sorted(zip(rows, find_groups(rows), strict=True)) == expected


def test_large_groups_do_not_sort_first():
    """The first groups are held out, so their order must not depend on their size."""
    rows = [(f"#{copy} {sentence(number)}", ()) for number in range(200) for copy in range(10)]
    assert 80 < sum(group < "8" for group in set(find_groups(rows))) < 120
    assert find_groups([(TICKET, ())]) == [duplicate_key(TICKET)]


@pytest.mark.parametrize(
    ("column", "value", "links"),
    [
        ("ticket_id", "T-1", True),
        ("Conversation ID", "abc", True),
        ("threadId", "7", True),
        ("Case Number", "7", True),
        ("Ticket", "SUP-7", True),
        ("ticket", "my 2 cards are lost", False),
        ("issue", "billing", False),
        ("ticket_id", "N/A", False),
        ("ticket_id", "", False),
        ("ticket_type", "2", False),
        ("annotator_id", "2", False),
    ],
)
def test_only_a_plain_id_column_is_used_unasked(tmp_path, column, value, links):
    path = tmp_path / "t.csv"
    path.write_text(f"{column},text\n{value},hello\n")
    table = open_table(path, expect=["text"])
    (row,) = table.rows()
    assert bool(IdColumns(table).of(row)) == links
    assert bool(IdColumns(table, column).of(row)) == bool(value)
    with pytest.raises(UsageError, match="customer"):
        IdColumns(table, "customer")


def test_a_group_is_in_one_fold():
    draw = np.random.default_rng(0)
    groups = draw.integers(50, size=300)
    folds = stratified_folds(draw.integers(3, size=300), groups)
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
    assert set(folds) == set(range(5))


@pytest.mark.parametrize(
    ("name", "label", "columns", "rows", "groups"),
    [("one-row-a-message.csv", "escalated", ["text"], 240, 40), ("tool-calls.csv", "harmful", [], 529, 170)],
)
def test_tables_that_gave_false_certificates_keep_every_row_in_its_group(name, label, columns, rows, groups):
    table = open_table(Path(__file__).parents[1] / "cases" / name)
    dataset = read_datasets(table, [], {label: Noul(instructions="Is it?")}, columns)[label]
    assert (len(dataset.examples), len(dataset.representatives)) == (rows, groups)
    assert len(sizes([example.state for example in dataset.examples])) == groups  # without the ticket's id, too

from itertools import combinations
from xml.etree import ElementTree

import pictures
import pytest
import token_text
import trees
from results import Answer, Comparison, Outcome, Round, limit_note, status

from .stand_ins import byte_tokenizer


@pytest.mark.parametrize(
    ("plain", "fast", "words"),
    [
        (10, 25, "ECHO won: it was 2.50 times as fast."),
        (10, 7.8, "Plain won: it was 1.28 times as fast."),
        (10, 10.3, "A tie: both were about equally fast."),
        (10.3, 10, "A tie: both were about equally fast."),
        (0, 0, "No winner: an answer of one token is too short to time."),
        (10, 0, "No winner: an answer of one token is too short to time."),
    ],
)
def test_the_winner_is_named(plain, fast, words):
    assert status(Comparison(Answer("Plain", rate=plain), Answer("ECHO", rate=fast), Outcome([], True))) == words


def test_more_tokens_are_offered_only_if_there_can_be_more():
    assert [limit_note(Answer("", [("a", False)] * count, hit_limit=True)) for count in (8, 128)] == [
        "Cut off at the limit of 8 tokens. Raise “New tokens” for more.",
        "Cut off at the limit of 128 tokens.",
    ]


@pytest.mark.parametrize(
    ("before", "tokens", "parents", "labels"),
    [
        (b"", [b"\xe6\x97", b"\xa5", b"\xa9", b"a"], [-1, 0, 0, 1], ["<E697>", "日", "早", "a"]),
        (b"a\xf0\x9f", [b"\x8c", b"\xbf\xe6"], [-1, 0], ["<8C>", "🌿<E6>"]),
        (b"", [b" \xe6", b"a", b"\xff"], [-1, 0, 1], ["·<E6>", "<E6>a", "<FF>"]),
        (b"", [b" a\t\n", "\r\u200d\ufe0f\ufffd".encode()], [-1, 0], ["·a→↵", "U+000DU+200DU+FE0FU+FFFD"]),
    ],
)
def test_a_label_shows_the_characters_that_its_token_completes(before, tokens, parents, labels):
    assert token_text.labels(before, tokens, parents) == labels


def test_an_answer_leaves_out_special_tokens_and_an_unfinished_character():
    tokenizer = byte_tokenizer()
    tokens = tokenizer.encode("a<end>日🌿")[:-1]
    assert list(token_text.pieces(tokenizer, tokens)) == ["a", "", "", "", "日", "", "", ""]


def test_text_is_neither_markup_nor_a_template():
    text = '"></span><script>`${1}`{{a}}&amp;\\n'
    answer, outcome = Answer("", [(text, True)]), Outcome([Round([text, text], [-1, 0], [0])], True)
    page = pictures.page(Comparison(answer, answer, outcome), text)
    for html in (page["status"], page["plain"], page["fast"], page["rounds"], pictures.about(text, False)):
        assert text in ElementTree.fromstring(f"<div>{html}</div>").itertext()
        assert not set("${}`\\") & set(html)


def test_a_tree_shows_its_path_in_boxes_that_fit_and_do_not_overlap():
    wide = "日本語の長いラベル"
    svg = ElementTree.fromstring(trees.tree(Round(["r", "a", wide, "c", "d", "e"], [-1, 0, 0, 2, 1, 2], [0, 2])))
    groups = {group.findtext("text"): group for group in svg.iter("g")}
    kinds = {label: group.get("class") for label, group in groups.items()}
    assert kinds == {"r": "root", wide: "accepted", "e": "own"} | dict.fromkeys("acd", "rejected")
    assert int(groups[wide].find("rect").get("width")) > 12 * len(wide)
    boxes = sorted([int(box.get(name)) for name in ("y", "x", "width")] for box in svg.iter("rect"))
    assert all(y != other_y or x + width < other_x for (y, x, width), (other_y, other_x, _) in combinations(boxes, 2))

import csv

import numpy as np
import pandas as pd
import pytest

ROWS = [(("user", "Why?"), ("assistant", "So.")), (("user", "What?"), ("assistant", "That."))]
MESSAGES = [{"role": "user", "content": 'It\'s "why"?'}, {"role": "assistant", "content": "So.\n'[a]' 'b'"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Question,,\nid,prompt,answer\n1,Why?,So.\n2,What?,That.\n"),
        ("a.csv", "Text\n\nprompt;answer\nWhy?;So.\nWhat?;That.\n"),
        ("a.csv", "Question,May 2024\nprompt,answer\nWhy?,So.\nWhat?,That.\n"),
        ("a.csv", "Prompt:,Mine\nAuthor:,Me\nprompt,answer\nWhy?,So.\nWhat?,That.\n"),
        ("a.csv", "sep=;\r;;\r Prompt ; ANSWER ;\rWhy?;So.;\r;;\rWhat?;That.;\r"),
        ("a.csv", ",Unnamed: 0,prompt,answer\n0,0,Why?,So.\n1,1,What?,That.\n"),
        ("a.csv", '"prompt","answer"\nWhy?,So.\n\ufeff"prompt","answer"\nWhat?,That.\n'),
        ("a.csv", "Here it is:\n```csv\nprompt,answer\nWhy?,So.\nWhat?,That.\n```\n"),
        ("a.csv", "| prompt | answer |\n|---|:--|\n| Why? | So. |\n| What? | That. |\n"),
        ("a.txt", "prompt\tanswer\r\nWhy?\tSo.\r\nWhat?\tThat.\r\n".encode("utf-16")),
    ],
)
def test_tables_as_people_save_them(read, caplog, name, content):
    assert read(name, content) == ROWS
    assert not caplog.messages


@pytest.mark.parametrize("container", [list, tuple, np.array, lambda items: np.array(items, dtype=object)])
def test_turns_as_pandas_writes_them(read, container):
    turns = ["Why is the sea salty, and " + "why " * 20 + "not?", 'It\'s "odd"', "Say\nmore"]
    table = pd.DataFrame({"question_id": [1], "turns": [container(turns)]})
    assert read("a.csv", table.to_csv()) == [tuple(("user", turn) for turn in turns)]


@pytest.mark.parametrize("container", [list, np.array])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_messages_as_pandas_writes_them(read, container, delimiter):
    chat = tuple((message["role"], message["content"]) for message in MESSAGES)
    for row in (
        {"messages": MESSAGES},
        {"prompt": MESSAGES},
        {"prompt": MESSAGES[:1], "completion": MESSAGES[1:]},
        {"prompt": MESSAGES[:1], "chosen": MESSAGES},
    ):
        table = pd.DataFrame({name: [container(value)] for name, value in row.items()})
        assert read("a.csv", table.to_csv(sep=delimiter)) == [chat]


def test_text_that_only_resembles_markup_is_kept(read):
    assert read("a.csv", "turns\n[INST] Hi\n") == [(("user", "[INST] Hi"),)]
    assert read("a.csv", "prompt,answer\n\"[1, 2]\",\"['a', 'b']\"\ntext,answer\n") == [
        (("user", "[1, 2]"), ("assistant", "['a', 'b']")),
        (("user", "text"), ("assistant", "answer")),
    ]
    texts = ["One\ttab", "Input, output, and storage", "question"]
    assert read("a.csv", "\n".join(["text", *texts])) == texts
    assert read("a.txt", "\n".join(texts[1:])) == texts[1:]
    code = "```\ndef f():\n\treturn 1"
    assert read("a.tsv", f'prompt\tanswer\nWhy?\t"{code}"\n') == [(("user", "Why?"), ("assistant", code))]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.tsv", 'prompt\tanswer\n"To be\tso\nRiver\tNile\nConvert 12"\t30 cm\n', "line 2, .* closes on line 4"),
        ("a.tsv", 'prompt\tanswer\n"Hi" he said\tso\nWhy?\t"one\ntwo"\n', "line 2, has text after a closing quote"),
        ("a.csv", 'prompt\n"To be or not" - who said it?\n', "line 2, has text after a closing quote"),
        ("a.csv", 'prompt\n"To be\nor not\n', "line 2, has a quote that is never closed"),
        ("a.csv", "Question\nprompt\nWhy?\n", "line 1, or line 2 could be the header"),
        ("a.csv", "Question\nMine\nno,prompt\n1,Why?\n", "line 1, or line 3 could be the header"),
        ("a.csv", "Question,,\nid,ask,reply\n1,Why?,So.\n", "more cells than the header on line 1"),
        ("a.csv", "prompt,answer,Answer\na,b,c\n", "two columns named 'answer'"),
        ("a.csv", "prompt,answer\n# a note\na,b\n", "line 2, could be a comment"),
        ("a.csv", "prompt,answer\n#NAME?,b\n", "spreadsheet error #NAME"),
        ("a.csv", "```\nprompt\nWhy?\n```\nAnything else?\n", "line 5, has 'Anything else\\?' after the code block"),
        ("a.csv", "prompt\n\"['Why?', 'What?']\"\n", "list of texts in 'prompt'"),
        ("a.csv", "turns\n\"['Why?', 'Wha\"\n", "list in 'turns' that cannot be read"),
        ("a.csv", "prompt\n\"[{'role': 'user', 'cont\"\n", "list in 'prompt' that cannot be read"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(read, name, content, words):
    limit = csv.field_size_limit()
    with pytest.raises(ValueError, match=words):
        read(name, content)
    assert csv.field_size_limit() == limit


def test_short_rows_and_unnamed_columns_are_reported(read, caplog):
    assert read("a.csv", "prompt,answer,\nWhy?,So.,a note\nWhat?\n") == [ROWS[0], ROWS[1][:1]]
    assert "line 3, has fewer cells" in caplog.text
    assert "not used: 'column_3'" in caplog.text

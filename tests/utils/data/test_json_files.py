import json

import pandas as pd
import pytest

RECORDS = [{"prompt": "Why // or # not,]?", "answer": "```\n/* So. */"}, {"prompt": "What?", "answer": "That."}]
ROWS = [(("user", record["prompt"]), ("assistant", record["answer"])) for record in RECORDS]
FIRST, SECOND = map(json.dumps, RECORDS)


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
def test_every_orient_of_pandas(read, orient):
    assert read("a.json", pd.DataFrame(RECORDS).to_json(orient=orient)) == ROWS
    turns = pd.DataFrame({"question_id": [1, 2], "turns": [["a", "b"], ["c"]]})
    assert read("a.json", turns.to_json(orient=orient)) == [(("user", "a"), ("user", "b")), (("user", "c"),)]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize(
    "content",
    [
        json.dumps(pd.DataFrame(RECORDS).to_dict("list")),
        json.dumps({"version": 1, "tags": ["a"], "rows": RECORDS}),
        f"```json\n[{FIRST}, {SECOND}]\n```\n",
        f"```jsonl\n{FIRST}\n{SECOND}\n```",
        f"# it's \"mine\n{FIRST} // the first\n/* the\nsecond */\n{SECOND}",
        f"[\n{FIRST[:-1]},}},\n{SECOND}, // the last\n]",
    ],
)
def test_json_as_people_write_it(read, name, content):
    assert read(name, content) == ROWS


def test_a_single_record_is_not_a_table_of_columns(read):
    assert read("a.json", '{"turns": ["a", "b"], "reference": ["c", "d"]}') == [(("user", "a"), ("user", "b"))]
    assert read("a.json", '[{"role": "user", "content": "a"}]') == [(("user", "a"),)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (pd.DataFrame(RECORDS).to_json(orient="values"), "without field names.*orient='records'"),
        ('{"prompt": ["a", "b"], "answer": ["c"]}', "other rows in 'answer' than in 'prompt'"),
        ('{"prompt": ["a", "b"]}\n{"prompt": ["c"]}', "line 1, has a list of texts in 'prompt'"),
        ('{"prompt": {"en": "a"}, "id": 1}', "in 'prompt', which is not text"),
        (json.dumps({"train": RECORDS, "test": RECORDS}), "both 'train' and 'test'"),
        ('{"prompt": "a", "prompt": "b"}', "two fields named 'prompt'"),
        ('{"prompt": "a", "Prompt": "b"}', "two fields named 'prompt'"),
        (f"/* a\nb */\nHere you are:\n{FIRST}", "line 3, is not JSON .* at 'Here you are:'"),
        (f"{FIRST}\n/* never closed\n{SECOND}", "line 2, is not JSON"),
    ],
)
def test_a_refusal_names_the_cause(read, content, words):
    with pytest.raises(ValueError, match=words):
        read("a.json", content)

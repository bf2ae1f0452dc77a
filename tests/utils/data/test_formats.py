import json

import datasets
import pytest

from hf_specgen.utils.data import read_examples

ASKED = "Grüß dich,\u2028wie; geht's?"
CHAT = (("user", ASKED), ("assistant", "Gut.\nUnd dir?"))
MESSAGES = [{"role": role, "content": text} for role, text in CHAT]
TABLE = f'prompt,answer\n"{ASKED}","Gut.\nUnd dir?"\n'
FILES = {
    "messages.jsonl": json.dumps({"messages": MESSAGES}) + "\n",
    "parts.jsonl": json.dumps({"messages": [{"role": role, "content": [{"text": text}]} for role, text in CHAT]}),
    "sharegpt.json": json.dumps(
        [{"conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": CHAT[1][1]}]}], indent=2
    ),
    "fields.JSONL": json.dumps({" Prompt": ASKED, "COMPLETION": CHAT[1][1], "note": None}, ensure_ascii=False),
    "commas.csv": TABLE,
    "semicolons.csv": f'Prompt;Answer;\n"{ASKED}";"Gut.\nUnd dir?";\n;;\n',
    "titled.csv": "sep=,\nMy prompts, exported\n\n" + TABLE,
    "tabs.tsv": f'answer\tQUESTION\n"Gut.\nUnd dir?"\t{ASKED}\n',
    "cell.csv": 'id,messages\n1,"' + json.dumps(MESSAGES).replace('"', '""') + '"\n',
}
SAVINGS = {
    "clean": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "wide": lambda text: text.encode("utf-16"),
    "crlf": lambda text: f"\n{text}\n  \n".replace("\n", "\r\n").encode(),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", FILES)
def test_every_layout_as_people_save_it(tmp_path, name, saving):
    (tmp_path / name).write_bytes(SAVINGS[saving](FILES[name]))
    assert [example.messages for example in read_examples(tmp_path / name)] == [CHAT]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "one, two\n\n three \n"),
        ("a.csv", "Text\none, two\nthree"),
        ("a.json", '["one, two", "three"]'),
        ("a.jsonl", '{"text": "one, two"}\n{"text": ""}\n\ufeff{"text": "three"}'),
    ],
)
def test_plain_texts(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert [example.text for example in read_examples(tmp_path / name)] == ["one, two", "three"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *[
            ("bad.jsonl", b'{"text": "a"}\n\n' + line + b'\n{"text": "b"}')
            for line in (
                b"{",
                b"[]",
                b"7",
                b'{"turns": [3]}',
                b'{"prompt": " "}',
                b'{"text": "\x00"}',
                b'{"text": "\\ud800"}',
                b'{"messages": [{"role": "narrator", "content": "a"}]}',
                b'{"messages": [{"role": "system", "content": "a"}]}',
            )
        ],
        ("bad.json", b'[\n{"text": "a"},\n{"txet": "b"}\n]'),
        ("bad.json", b'[\n{"text": "a"},\n{"text" "b"}\n]'),
        ("bad.csv", b"prompt,answer\na,b\nc, d,e\n"),
        ("bad.csv", b'prompt,answer\na,b\n"c,d\ne,f\n'),
        ("bad.csv", b"prompt,answer\na,b\n,d\n"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=rf"{name}, line 3,"):
        read_examples(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [("a.txt", "\n", "holds no"), ("a.csv", "x,y\n1,2", "no known column"), ("a.docx", "x", "format")],
)
def test_a_file_without_examples(tmp_path, name, content, words):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=words):
        read_examples(tmp_path / name)


def test_quotes_in_tab_separated_text_and_messages_without_text(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tcontext\n"Hi" he said\tso\n')
    assert read_examples(tmp_path / "a.tsv")[0].user_turns == ('"Hi" he said\n\nso',)
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": [{"role": "system", "content": ""}, *MESSAGES]}))
    assert read_examples(tmp_path / "a.jsonl")[0].messages == CHAT


def test_data_sets(tmp_path, monkeypatch):
    (tmp_path / "set").mkdir()
    datasets.Dataset.from_list([{"messages": MESSAGES}]).to_parquet(tmp_path / "set" / "train.parquet")
    datasets.Dataset.from_list([{"text": "held"}]).save_to_disk(tmp_path / "saved")
    assert read_examples(tmp_path / "saved")[0].text == "held"
    load, asked = datasets.load_dataset, []

    def from_the_folder(name, config, **options):
        asked.append((name, config))
        return load(str(tmp_path / "set"), cache_dir=tmp_path / "cache", **options)

    monkeypatch.setattr(datasets, "load_dataset", from_the_folder)
    assert read_examples("owner/chats:small")[0].messages == CHAT
    assert asked == [("owner/chats", "small")]
    with pytest.raises(OSError, match="its splits are train"):
        read_examples("owner/chats::test")

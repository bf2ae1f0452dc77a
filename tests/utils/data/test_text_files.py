import gzip
from importlib import import_module

import pytest

from hf_specgen.utils.data import read_examples, text_files
from hf_specgen.utils.data.limits import MOST_BYTES, MOST_CHARACTERS

WESTERN = ["What\u2019s a café?", "naïve", "£5", "€3", "Grüß dich", "5 °C"]
UNUSUAL = [
    "+ZeVnLIqe-",
    "\x1b[31mred\x1b[0m",
    "a ~{ b ~}",
    '<?xml encoding="koi8-r"?> é',
    "Ã©",
    "😀",
    "a" * 10**6 + "é",
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_never_misread(read, caplog, encoding):
    for text in WESTERN + UNUSUAL:
        assert read("a.txt", text.encode(encoding)) == [text]
    assert not caplog.messages


@pytest.mark.parametrize("text", WESTERN)
def test_windows_1252_is_read_and_a_warning_shows_how(read, caplog, text):
    assert read("a.csv", f"prompt\r\n{text}\r\n".encode("cp1252")) == [(("user", text),)]
    assert "Windows-1252" in caplog.text
    assert text in caplog.text


@pytest.mark.parametrize("end", ["\r", "\r\n", "\r\r\n", "\r" * 10**6], ids=len)
def test_line_ends(read, end):
    assert read("a.txt", f"one{end}two{end}\x1a") == ["one", "two"]


def test_markdown_fences_are_not_examples(read, caplog):
    assert read("a.txt", "```text\none\ntwo\n```\n") == ["one", "two"]
    assert not caplog.messages
    assert read("a.txt", "Fix this:\n```python\nx = 1\n```\n") == ["Fix this:", "x = 1"]
    assert "line 2, is a Markdown fence" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.xlsx", b"PK\x03\x04", "save the sheet as 'CSV UTF-8'"),
        ("a.jsonl.gz", gzip.compress(b"{}", mtime=0), "unpack it"),
        ("a.jsonl", gzip.compress(b"{}", mtime=0), "binary files"),
        ("a.csv", b"PK\x03\x04\x14\x00\x06\x00", "binary files"),
        ("a.parquet", b"prompt\nWhy?\n", "in the format that their names say"),
        ("a.txt", "なぜ、海は".encode("shift_jis"), "is not UTF-8, UTF-16 or Windows-1252"),
        ("a.txt", b'{"id": 1, "prompt": "Why?"}\n', "end the file's name with .jsonl"),
        ("a.txt", b"", "holds no prompts"),
    ],
)
def test_a_file_in_another_format(read, name, content, words):
    with pytest.raises((ValueError, OSError), match=words):
        read(name, content)


def test_a_huge_file_is_refused_unread(tmp_path, monkeypatch):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(MOST_BYTES + 1)
    monkeypatch.setattr("pathlib.Path.read_bytes", None)
    with pytest.raises(ValueError, match="limit of 1 GB: use a part"):
        read_examples(tmp_path / "a.txt")


def test_running_out_of_memory_names_the_file(read, monkeypatch):
    monkeypatch.setattr(text_files, "UnicodeDammit", lambda *_, **__: bytes(2**62))
    with pytest.raises(ValueError, match=r"a\.txt does not fit in memory"):
        read("a.txt", "one")


@pytest.mark.parametrize(("name", "form"), [("a.txt", "\n%s"), ("a.csv", "text\n%s"), ("a.jsonl", '\n{"text": "%s"}')])
def test_the_limit_on_an_example(read, name, form):
    assert read(name, form % ("a" * MOST_CHARACTERS)) == ["a" * MOST_CHARACTERS]
    with pytest.raises(ValueError, match="line 2, has more than the limit of 10,000,000 characters"):
        read(name, form % ("a" * (MOST_CHARACTERS + 1)))


@pytest.mark.parametrize("levels", [101, 950, 100_000])
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a.json", "[%s]"),
        ("a.jsonl", '{"prompt": "a", "notes": %s}'),
        ("a.jsonl", '{"messages": "%s"}'),
        ("a.csv", "messages\n%s"),
        ("a.tsv", "id\tprompt\n1\t%s"),
    ],
)
def test_the_limit_on_nesting(read, name, form, levels):
    with pytest.raises(ValueError, match="limit of 100 levels"):
        read(name, form % ("[" * levels + "]" * levels))


def test_the_module_name_of_the_first_release():
    assert import_module("hf_specgen.data").read_examples is read_examples

import pytest

from hf_specgen.bench.prompts import BUILT_IN, Question, read_questions, sample_questions

CLEAN = '{"question_id": 7, "category": "coding", "turns": ["Grüß\u2028dich", "b"]}\n{"turns": ["c"]}\n'
EXPECTED = [Question("7", "conversation", ("Grüß\u2028dich", "b")), Question("2", "other", ("c",))]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        (CLEAN + "\n  \n").replace("\n", "\r\n").encode(),
        CLEAN.replace("turns", "Turns").replace("coding", " Coding").encode(),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    (tmp_path / "prompts.jsonl").write_bytes(content)
    assert read_questions(tmp_path / "prompts.jsonl") == EXPECTED


@pytest.mark.parametrize(
    "line", [b"{", b"[]", b'{"turns": []}', b'{"turns": [3]}', b'{"turns": [" "]}', b'{"turns": ["\xfc"]}']
)
def test_a_bad_record_is_named_by_file_and_line(tmp_path, line):
    (tmp_path / "prompts.jsonl").write_bytes(CLEAN.encode() + line)
    with pytest.raises(ValueError, match=r"prompts\.jsonl, line 3"):
        read_questions(tmp_path / "prompts.jsonl")


def test_a_sample_takes_the_six_groups_in_turn():
    questions = read_questions(BUILT_IN)
    sample = sample_questions(questions, 2, seed=0)
    categories = [question.category for question in sample]
    assert categories[:6] == categories[6:] == list(dict.fromkeys(categories))
    assert sample == sample_questions(questions, 2, seed=0) != sample_questions(questions, 2, seed=1)

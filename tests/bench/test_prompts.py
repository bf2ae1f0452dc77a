from hf_specgen.bench.prompts import BUILT_IN, Question, read_questions, sample_questions


def test_questions_are_the_users_turns_in_spec_benchs_groups(tmp_path):
    (tmp_path / "prompts.jsonl").write_text(
        '{"question_id": 7, "category": " Coding", "turns": ["a", "b"]}\n{"prompt": "c", "answer": "d"}\n{"text": "e"}'
    )
    assert read_questions(tmp_path / "prompts.jsonl") == [
        Question("7", "conversation", ("a", "b")),
        Question("2", "other", ("c",)),
        Question("3", "other", ("e",)),
    ]


def test_a_sample_takes_the_eight_groups_in_turn():
    questions = read_questions(BUILT_IN)
    sample = sample_questions(questions, 2, seed=0)
    categories = [question.category for question in sample]
    assert categories[:8] == categories[8:] == list(dict.fromkeys(categories))
    assert sample == sample_questions(questions, 2, seed=0) != sample_questions(questions, 2, seed=1)


def test_a_warning_says_that_system_prompts_are_not_sent(tmp_path, caplog):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}\n{"system": "Be brief.", "prompt": "b"}')
    assert [question.turns for question in read_questions(tmp_path / "prompts.jsonl")] == [("a",), ("b",)]
    assert "line 2, has a system prompt" in caplog.text

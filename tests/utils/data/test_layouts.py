import json

import pytest

SYSTEM, USER, ANSWER = ("system", "Be brief."), ("user", "Why?"), ("assistant", "So.")
CALL = {"name": "look", "arguments": {"word": "sea"}}


def chat(*messages):
    return [{"role": role, "content": content} for role, content in messages]


def parts(text):
    return [{"type": "text", "text": text}]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": chat(USER), "completion": chat(ANSWER)}, (USER, ANSWER)),
        ({"prompt": chat(USER), "chosen": chat(ANSWER)}, (USER, ANSWER)),
        ({"prompt": "Why?", "chosen": "So."}, (USER, ANSWER)),
        ({"prompt": "Why?", "chosen": chat(SYSTEM, USER, ANSWER)}, (SYSTEM, USER, ANSWER)),
        ({"chosen": chat(USER, ANSWER)}, (USER, ANSWER)),
        ({"chosen": "Why? So."}, "Why? So."),
        ({"conversations": chat(USER), "chosen": {"from": "gpt", "value": "So."}}, (USER, ANSWER)),
        ({"messages": chat(USER), "answer": 42}, (USER, ("assistant", "42"))),
        ({"messages": chat(USER, ANSWER), "prompt": "Why?"}, (USER, ANSWER)),
        ({"system": "Be brief.", "conversations": [{"from": "human", "value": "Why?"}]}, (SYSTEM, USER)),
        ({"system": parts("Be brief."), "messages": chat(("user", parts("Why?")))}, (SYSTEM, USER)),
        ({"system": "Be brief.", "messages": chat(SYSTEM, USER)}, (SYSTEM, USER)),
        ({"system": "Be brief.", "turns": ["Why?"]}, (SYSTEM, USER)),
        ({"system_prompt": "Be brief.", "question": "Why?", "response": "So."}, (SYSTEM, USER, ANSWER)),
        ({"prompt": parts("Why?"), "completion": parts("So.")}, (USER, ANSWER)),
        ({"prompt": chat(USER), "input": "Salt", "answer": ["So."]}, (("user", "Why?\n\nSalt"), ANSWER)),
        ({"prompt": "Why?", "output": {"a": 1}}, (USER, ("assistant", '{"a": 1}'))),
        ({"prompt": "Why?", "answer": float("nan"), "input": float("nan")}, (USER,)),
        ({"input": "Why?", "output": "So."}, (USER, ANSWER)),
        ({"problem": "Why?", "solution": "So."}, (USER, ANSWER)),
        ({"instruction": "Add", "question": "1, 2", "context": ["a", "b"]}, (("user", "Add\n\n1, 2\n\na\nb"),)),
        ({"instruction": "Why?", "input": "", "output": "So.", "text": "### Why? ### So."}, (USER, ANSWER)),
        ({"instruction": "And?", "history": [["Why?", "So."]]}, (USER, ANSWER, ("user", "And?"))),
        ({"messages": [{"role": "user", "parts": [{"text": "Why?"}]}, {"role": "bot", "text": "So."}]}, (USER, ANSWER)),
        (
            {"messages": [*chat(USER), {"role": "assistant", "tool_calls": [CALL]}, *chat(("tool", {"a": 1}), ANSWER)]},
            (USER, ("assistant", json.dumps([CALL])), ("tool", '{"a": 1}'), ANSWER),
        ),
    ],
)
def test_no_text_of_a_layout_is_lost(read, caplog, record, expected):
    assert read("a.jsonl", json.dumps(record)) == [expected]
    assert not caplog.messages


@pytest.mark.parametrize(
    ("record", "unused"),
    [
        ({"prompt": "Why?", "chosen": "So.", "rejected": "No."}, "rejected"),
        ({"prompt": "Why?", "answer": "So.", "response": "Well, so."}, "response"),
        ({"question": "Why?", "answer": "So.", "choices": ["a", "b"]}, "choices"),
        ({"messages": chat(USER, ANSWER), "tools": [CALL]}, "tools"),
        ({"messages": chat(USER, ANSWER), "prompt": "And then?"}, "prompt"),
        ({"messages": chat(("user", [{"type": "image"}, *parts("Why?")]), ANSWER)}, "image content"),
        ({"messages": [*chat(USER), {"role": "assistant", "content": "So.", "thinking": "Hm."}]}, "thinking"),
    ],
)
def test_one_warning_names_what_is_not_used(read, caplog, record, unused):
    assert read("a.json", json.dumps([record] * 2)) == [(USER, ANSWER)] * 2
    assert [f"not used: {unused!r}." in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"text": "Why?", "answer": "So."}, "both 'text' and 'answer'"),
        ({"instruction": "Shorten", "text": "A long story"}, "both 'instruction' and 'text'"),
        ({"system": "Be long.", "messages": chat(SYSTEM, USER)}, "one system prompt in 'system' and another"),
        ({"prompt": "Why?", "answer": ["a", "b"]}, "several answers in 'answer'"),
        ({"messages": chat(("narrator", "a"))}, "without a known role, 'narrator'"),
        ({"promt": "Why?"}, "no text in its fields 'promt'"),
        ({"prompt": "", "answer": "So."}, "nothing in 'prompt'"),
        ({"instruction": "", "text": "", "output": "So."}, "nothing in 'instruction'"),
    ],
)
def test_an_ambiguous_record_is_refused_with_the_cause(read, record, words):
    with pytest.raises(ValueError, match=words):
        read("a.jsonl", json.dumps(record))

import json
from pathlib import Path

import pytest

from hf_specgen.api.batcher import Batcher
from hf_specgen.cli import main

PROMPTS = ["abc", "Hello", "x" * 30, "=1+1"]


@pytest.fixture
def run(saved_llama, tmp_path):
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in PROMPTS))
    files = ["--prompts", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / "out.jsonl")]
    options = ["--model", str(saved_llama), "--drafter", "retrieval", "--budget", "4", "--max-new-tokens", "9"]
    return lambda *more: main(["generate", *options, *files, *more])


def test_it_writes_each_prompts_own_answer_in_order(run, tmp_path, llama, tokenizer):
    assert run() == 0
    for text, line in zip(PROMPTS, (tmp_path / "out.jsonl").read_text().splitlines(), strict=True):
        ids, found = tokenizer(text, return_tensors="pt").input_ids, json.loads(line)
        answer = tokenizer.decode(llama.generate(ids, max_new_tokens=9)[0, ids.shape[1] :], skip_special_tokens=True)
        assert (found["prompt"], found["answer"], found["finish_reason"]) == (text, answer, "length")


def test_it_resumes_after_a_kill_with_the_same_sampled_answers(run, tmp_path, monkeypatch):
    sampled, path, started = ("--temperature", "1", "--seed", "3"), tmp_path / "out.jsonl", []
    run(*sampled)
    whole = path.read_text()
    lines = whole.splitlines(keepends=True)
    path.write_text(lines[2] + lines[0] + lines[3][:25])
    monkeypatch.setattr(
        Batcher, "_start", lambda self, one, start=Batcher._start: started.append(one) or start(self, one)
    )
    for _ in range(2):
        assert (run(*sampled), path.read_text(), len(started)) == (0, whole, 2)


def test_answers_of_format_version_1_are_resumed(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.jsonl").write_text('{"prompt": "abc"}')
    saved = (Path(__file__).parent / "answers_v1.jsonl").read_text()
    (tmp_path / "out.jsonl").write_text(saved)
    assert (run("--model", "model"), (tmp_path / "out.jsonl").read_text()) == (0, saved)  # no model is needed


@pytest.mark.parametrize(
    "content", [None, "my notes", "my notes\n", '{"a": 1}\n', '{"index": 1}', '{"index": 0, "id": "a"} ']
)
def test_it_overwrites_nothing_unasked(run, tmp_path, capsys, content):
    path = tmp_path / "out.jsonl"
    run("--max-new-tokens", "3") if content is None else path.write_text(content)
    before = path.read_text()
    assert (run(), path.read_text(), "`--overwrite`" in capsys.readouterr().err) == (2, before, True)
    assert (run("--overwrite"), len(path.read_text().splitlines())) == (0, 4)


def test_a_users_notes_link_and_permissions_survive(run, tmp_path):
    path, real = tmp_path / "out.jsonl", tmp_path / "real.jsonl"
    run()
    *_, last = path.read_text().splitlines()
    path.unlink()
    real.write_text(json.dumps(json.loads(last) | {"note": "mine"}))
    real.chmod(0o600)
    path.symlink_to(real)
    assert run() == 0
    notes = [json.loads(line).get("note") for line in real.read_text().splitlines()]
    assert (notes, path.is_symlink(), real.stat().st_mode & 0o777) == ([None, None, None, "mine"], True, 0o600)


def test_bad_arguments(run, tmp_path, capsys):
    cases = {
        ("a prompt",): "either a prompt, or both",
        ("--output", str(tmp_path)): "name a file",
        ("--output", str(tmp_path / "in.jsonl"), "--overwrite"): "the same file",
    }
    for arguments, words in cases.items():
        assert (run(*arguments), words in capsys.readouterr().err) == (2, True)
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "x" * 10**5}))
    assert (run(), "line 1, cannot be answered" in capsys.readouterr().err) == (2, True)

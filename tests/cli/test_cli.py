import errno
import json
import os
import re
from pathlib import Path

import pytest
import transformers

import hf_specgen
from hf_specgen.bench import advice, methods, run
from hf_specgen.cli import main

SAVED = Path(__file__).parents[1] / "bench" / "results_v1.json"


@pytest.fixture(scope="module")
def folder(saved_llama):
    (saved_llama / "prompts.jsonl").write_text('{"category": "qa", "turns": ["Why?", "How?"]}\n{"turns": ["Hello"]}\n')
    return saved_llama


@pytest.fixture
def bench(folder, tmp_path):
    options = [
        "--prompts",
        str(folder / "prompts.jsonl"),
        "--max-new-tokens",
        "12",
        "--json",
        str(tmp_path / "out.json"),
    ]
    return ["bench", "--model", str(folder), *options]


def test_generate_streams_the_plain_answer_and_then_its_speed(folder, llama, tokenizer, capsys):
    assert (
        main(
            [
                "generate",
                "--model",
                str(folder),
                "--drafter",
                str(folder),
                "--budget",
                "4",
                "--max-new-tokens",
                "13",
                "Hello",
            ]
        )
        == 0
    )
    printed = capsys.readouterr()
    expected = llama.generate(**tokenizer("Hello", return_tensors="pt"), max_new_tokens=13)[0, 5:]
    assert printed.out == tokenizer.decode(expected, skip_special_tokens=True) + "\n"
    assert float(re.search(r"13 tokens, [\d.]+ tokens/s .* ([\d.]+) tokens per pass", printed.err)[1]) > 1.5


def test_bench_runs_every_method_and_keeps_its_format(bench, folder, tmp_path, capsys):
    assert main([*bench, "--draft-model", str(folder), "--exit-layer", "2", "--budget", "4"]) == 0
    report, saved = json.loads((tmp_path / "out.json").read_text()), json.loads(SAVED.read_text())
    assert tuple(report["overall"]) == methods.NAMES
    assert list(report["categories"]) == ["qa", "other"]
    assert all(row["equal"] == row["outputs"] == 3 for row in report["overall"].values())
    rates = {name: row["tokens_per_pass"] for name, row in report["overall"].items()}
    assert rates["plain"] == rates["kernels"] == 1 < rates["draft-model"]
    assert "transformers" in capsys.readouterr().out
    for part in (
        lambda one: one,
        lambda one: one["overall"]["plain"],
        lambda one: one["records"][0],
        lambda one: one["machine"],
    ):
        assert part(saved).keys() <= part(report).keys()


@pytest.mark.slow
def test_bench_ends_with_python_that_runs_for_any_winner_and_draws(
    bench, folder, llama, tokenizer, tmp_path, capsys, monkeypatch
):
    lines = {}

    def for_each_winner(overall, codes, plain):
        lines.update(
            {name: advice.best_setting(overall, {name: code}, plain)["python"] for name, code in codes.items()}
        )
        return advice.best_setting(overall, codes, plain)

    monkeypatch.setattr("hf_specgen.cli.bench.best_setting", for_each_winner)
    more = [word for rule in ("block", "0.5") for word in ("--drafter", str(folder), f"verifier={rule}")]
    chart = tmp_path / "speed.svg"
    assert (
        main([*bench, "--draft-model", str(folder), "--exit-layer", "2", "--budget", "4", *more, "--chart", str(chart)])
        == 0
    )
    best = json.loads((tmp_path / "out.json").read_text())["best"]
    assert capsys.readouterr().out.splitlines()[-1] == best["python"] == lines[best["method"]]
    assert list(lines) == [*methods.NAMES, f"{folder} verifier=block"]
    assert lines["kernels"] == "setting = dict(assistant_model=hf_specgen.load_drafter(model, budget=1))"
    inputs = {**tokenizer("Hello", return_tensors="pt"), "max_new_tokens": 6}
    for line in lines.values():
        exec(line, names := {"model": llama, "hf_specgen": hf_specgen, "transformers": transformers})
        assert llama.generate(**inputs, **names["setting"]).equal(llama.generate(**inputs))
    assert "prompt-lookup" in chart.read_text()


@pytest.mark.slow
def test_bench_adds_drafters_with_options_and_counts_layers(bench, tmp_path):
    more = ["--drafter", "echo", "exit-layer=4", "rule=path", "--exit-layer", "1"]
    assert main([*bench, "--methods", "early-exit", "--budget", "4", *more]) == 0
    plain, upstream, echo = json.loads((tmp_path / "out.json").read_text())["overall"].values()
    assert (plain["layer_passes_per_token"], plain["early_agreement"]) == (4, None)
    assert upstream["tokens_per_pass"] >= 1
    assert upstream["layer_passes_per_token"] > 4 / upstream["tokens_per_pass"]
    assert (echo["early_agreement"], echo["equal"]) == (1, 3)


def test_bench_in_batches_of_long_prompts(bench, tmp_path):
    assert main([*bench, "--batch-size", "2", "--prompt-tokens", "200"]) == 0
    records = json.loads((tmp_path / "out.json").read_text())["records"]
    assert [(record["method"], record["equal"]) for record in records] == [
        (name, [True, True]) for name in ("plain", "kernels", "retrieval", "auto")
    ]
    assert 190 < records[0]["prompt_tokens"] < 210


def test_an_interrupted_bench_keeps_what_it_measured(bench, tmp_path, monkeypatch):
    measure, calls = run.measure, iter(range(3))

    def interrupted(*arguments, **options):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return measure(*arguments, **options)

    monkeypatch.setattr(run, "measure", interrupted)
    assert main([*bench, "--methods", "kernels"]) == 130
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["complete"], len(report["records"])) == (False, 2)


@pytest.mark.parametrize("is_every_disk_full", [False, True])
@pytest.mark.slow
def test_results_are_kept_if_their_file_cannot_be_written(bench, tmp_path, monkeypatch, capsys, is_every_disk_full):
    replace = os.replace

    def full(old, new):
        if is_every_disk_full or new == tmp_path / "out.json":
            raise OSError(errno.ENOSPC, "full", old)
        replace(old, new)

    monkeypatch.setattr(os, "replace", full)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert main([*bench, "--methods", "plain"]) == 2
    out, error = capsys.readouterr()
    assert f"hf-specgen: Cannot write '{tmp_path / 'out.json'}' (No space left on device)" in error
    kept = out if is_every_disk_full else Path(re.search("the results are in '(.*)'", error)[1]).read_text()
    assert len(json.JSONDecoder().raw_decode(kept)[0]["records"]) == 3


def test_results_are_written_although_they_cannot_be_printed(bench, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.EIO, "the terminal has gone")

    monkeypatch.setattr("rich.console.Console.print", fail)
    assert main([*bench, "--methods", "plain"]) == 2
    assert json.loads((tmp_path / "out.json").read_text())["complete"]


def test_a_file_that_appears_during_the_run_is_not_replaced(bench, tmp_path, monkeypatch):
    measure = run.measure
    monkeypatch.setattr(run, "measure", lambda *a, **k: (tmp_path / "out.json").write_text("mine") and measure(*a, **k))
    assert main([*bench, "--methods", "plain"]) == 2
    assert (tmp_path / "out.json").read_text() == "mine"


def test_bench_overwrites_only_when_asked(bench, tmp_path, capsys):
    (tmp_path / "out.json").write_text("mine")
    assert main(bench) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert (tmp_path / "out.json").read_text() == "mine"
    assert main([*bench, "--methods", "plain", "--overwrite"]) == 0
    assert json.loads((tmp_path / "out.json").read_text())["complete"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["generate", "--model", "./nowhere", "Hi"], "no folder"),
        (["generate", "--budget", "999", "Hi"], "from 1 to 256"),
        (["generate", "--drafter", "retreival", "Hi"], "Unknown source"),
        (["generate", "--device", "abacus", "Hi"], "not available"),
        (["generate", " "], "empty"),
        (["generate", "x" * 600], "does not fit"),
        (["bench", "--prompts", "nowhere.jsonl"], "Cannot read"),
        (["bench", "--methods", "assistant"], "--draft-model"),
        (["bench", "--prompts", "PROMPTS", "--drafter", "echo", "rool=path"], "Unknown option"),
        (["bench", "--drafter", "echo", "retrieval"], "repeat `--drafter`"),
        (["generate", "--exit-layer", "2", "Hi"], "Unknown option"),
        (["train", "echo", "--output", "unmade", "--full"], "`layerskip`"),
        (["generate", "--verifier", "blok", "Hi"], "Unknown verifier"),
        (["bench", "--weights", "0.5"], "add `--reward`"),
        (["bench", "--reward", "exact", "--prompts", "PROMPTS"], "one drafter"),
        (["bench", "--reward", "exact", "--prompts", "PROMPTS", "--drafter", "echo"], "has no answer"),
        (["bench", "--json", "no/where.json"], "Cannot write"),
        (["bench", "--json", "x" * 300], "File name too long"),
        (["bench", "--chart", "speed.gif"], "Cannot draw"),
    ],
)
def test_bad_input_ends_with_one_line(folder, capsys, arguments, words):
    arguments = [str(folder / "prompts.jsonl") if word == "PROMPTS" else word for word in arguments]
    assert main([arguments[0], "--model", str(folder), *arguments[1:]]) == 2
    last = capsys.readouterr().err.strip().splitlines()[-1]
    assert last.startswith("hf-specgen: ")
    assert words in last


@pytest.mark.slow
def test_bench_sets_each_rule_beside_its_bound_and_labels_lossy_ones(bench, folder, tmp_path):
    rules = [
        word for rule in ("block", "multi-draft", "0.5") for word in ("--drafter", str(folder), f"verifier={rule}")
    ]
    assert main([*bench, "--methods", "plain", "--budget", "4", "--temperature", "1", *rules]) == 0
    overall = json.loads((tmp_path / "out.json").read_text())["overall"]
    rates = [(row["acceptance"], row["optimal_acceptance"]) for row in overall.values()]
    assert rates == [(None, None), *[(1, pytest.approx(1, abs=1e-3))] * 2, (None, None)]
    assert [name.endswith("(lossy)") for name in overall] == [False, False, False, True]


def test_generate_says_when_it_was_lossy(folder, capsys):
    options = ["--model", str(folder), "--drafter", str(folder), "--budget", "4", "--max-new-tokens", "6"]
    assert main(["generate", *options, "--verifier", "0.5", "Hello"]) == 0
    assert "lossy" in capsys.readouterr().err

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

from hf_specgen import EnsembleVerifier, train
from hf_specgen.api.tasks.rewards import exact, rouge
from hf_specgen.cli import main
from hf_specgen.training import fit_ensemble_head
from hf_specgen.training.ensemble_losses import bounded_loss, mean_divergence, reward_loss, shift_within
from hf_specgen.training.rollouts import KNOTS
from hf_specgen.utils.data import read_examples

from ..support.tiny import tiny_model

REWARD = "def digits(text, answer):\n    return sum(map(str.isdigit, text)) / 8\n"


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(fit_ensemble_head, "STEPS", 60)


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    """A draft model that favours digits, prompts, and a reward that counts digits."""
    folder, draft = tmp_path_factory.mktemp("task"), tiny_model(seed=3)
    draft.model.embed_tokens.weight.data[:, 0] = 30
    draft.lm_head.weight.data[18:28, 0] = 1
    draft.save_pretrained(folder / "draft")
    (folder / "prompts.jsonl").write_text("".join(f'{{"prompt": "q{one}?", "answer": 7}}\n' for one in range(160)))
    (folder / "reward.py").write_text(REWARD)
    return folder


def trained(model_folder, task, output, **options):
    sizes = {"tokens": 700, "answer_tokens": 8, "drafter": task / "draft", "data": task / "prompts.jsonl"}
    return train("diversed", model_folder, output, **{**sizes, **options})


def slope(advantage, acceptance):
    """For a token that the target likes more than the drafter does."""
    values = {"target": 0.8, "draft": 0.2, "weight": 0.5, "distance": 0.6, "advantage": advantage, "lengths": 1}
    scores = torch.zeros(1, requires_grad=True)
    reward_loss(scores, {name: torch.tensor([value]) for name, value in values.items()}, acceptance).backward()
    return scores.grad.item()


def test_acceptance_lowers_the_weight_and_rewarding_the_targets_choices_raises_it():
    assert slope(0.0, 0.3) == pytest.approx(0.3 * 0.6 / 4)
    assert slope(1.0, 0.0) == pytest.approx(-(0.8 - 0.2) / 0.5 / 4)


def test_divergence_goes_to_the_tokens_that_gain_most_acceptance():
    seen = {"distance": torch.ones(2), "divergences": torch.outer(torch.tensor([1.0, 5.0]), (1 - KNOTS) ** 2)}
    seen["lengths"] = torch.tensor([4])
    scores = torch.full((2,), shift_within(0.1, torch.zeros(2), seen), requires_grad=True)
    assert mean_divergence(scores, seen).item() == pytest.approx(0.1, rel=1e-3)
    bounded_loss(scores, seen).backward()
    assert scores.grad[0] > 0 > scores.grad[1]


@pytest.mark.slow
def test_the_head_favours_whichever_model_earns_the_reward(model_folder, task, tmp_path, monkeypatch):
    monkeypatch.setattr(fit_ensemble_head, "STEPS", 400)  # as in a real run: fewer cannot move the weight far
    digits = runpy.run_path(str(task / "reward.py"))["digits"]
    options = {"acceptance": 0, "tokens": 4000}  # with few answers, the penalties hold the weight near a half
    liked = trained(model_folder, task, tmp_path / "liked", reward=digits, **options)
    disliked = trained(model_folder, task, tmp_path / "not", reward=lambda *texts: -digits(*texts), **options)
    assert liked["reward"]["after"] > liked["reward"]["before"] + 0.3
    assert liked["tokens per pass"]["after"] > 1.5 * disliked["tokens per pass"]["after"]
    assert "lossy" in (tmp_path / "liked" / "README.md").read_text()
    assert json.loads((tmp_path / "liked" / "config.json").read_text())["draft_model"] == "draft"


@pytest.mark.slow
def test_without_labels_it_keeps_to_the_divergence(model_folder, task, tmp_path):
    figures = trained(model_folder, task, tmp_path, data=None, tokens=1500, divergence=0.3)
    assert figures["divergence"] == {"before": 0, "after": pytest.approx(0.3, rel=0.25)}
    assert figures["tokens per pass"]["after"] > 1.15 * figures["tokens per pass"]["before"]


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_head(model_folder, task, tmp_path, monkeypatch):
    options = {"reward": f"{task / 'reward.py'}:digits", "tokens": 400}
    trained(model_folder, task, tmp_path / "whole", **options)
    loss, calls = fit_ensemble_head.reward_loss, iter(range(30))
    with monkeypatch.context() as patch:
        patch.setattr("hf_specgen.training.trainer.SECONDS_BETWEEN_CHECKPOINTS", 0)
        patch.setattr(fit_ensemble_head, "reward_loss", lambda *given: loss(*given) + 0 * next(calls))
        with pytest.raises(StopIteration):
            trained(model_folder, task, tmp_path / "killed", **options)
    trained(model_folder, task, tmp_path / "killed", **options)
    whole, killed = (EnsembleVerifier.from_pretrained(tmp_path / name)._head for name in ("whole", "killed"))
    torch.testing.assert_close(killed.state_dict(), whole.state_dict())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"drafter": None}, "pass `drafter`"),
        ({"drafter": "retrieval"}, "looked up"),
        ({"reward": "exact", "data": None}, "pass `data`"),
        ({"reward": "exact", "divergence": 0.1}, "leave one"),
        ({"reward": "bleu"}, "FILE.py:FUNCTION"),
        ({"reward": lambda text, answer: None}, "finite number"),
        ({"acceptance": 0.1}, "add `reward`"),
        ({"divergence": -1}, "at least 0"),
    ],
)
def test_refusals(model_folder, task, tmp_path, options, words):
    with pytest.raises(ValueError, match=words):
        trained(model_folder, task, tmp_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_commands_train_a_head_and_chart_it(model_folder, task, tmp_path, capsys):
    shared = ["--model", str(model_folder), "--reward", f"{task / 'reward.py'}:digits"]
    prompts, draft, head = str(task / "prompts.jsonl"), str(task / "draft"), str(tmp_path / "head")
    sizes = ["--tokens", "200", "--answer-tokens", "8"]
    assert main(["train", "diversed", *shared, "--drafter", draft, "--data", prompts, "--output", head, *sizes]) == 0
    bench = f"--per-category 24 --batch-size 16 --temperature 1 --max-new-tokens 8 --weights 0 --json {tmp_path}/a.json"
    places = ["--prompts", prompts, "--draft-model", draft, "--ensemble-head", head, "--chart", str(tmp_path / "a.svg")]
    assert main(["bench", *shared, *places, *bench.split()]) == 0
    report = json.loads((tmp_path / "a.json").read_text())
    lossless, none, learned, matched = report["verifiers"].values()
    assert (lossless["lossless"], none["lossless"], none["acceptance"]) == (True, False, pytest.approx(1))
    assert lossless["reward_interval"][1] < none["reward_interval"][0] <= none["reward"]
    assert (lossless["problems"], none["tokens_per_pass"]) == (24, 8 / 2)
    assert matched["acceptance"] == pytest.approx(learned["acceptance"], abs=0.05)
    assert "(lossy)" in capsys.readouterr().out
    assert "<svg" in (tmp_path / "a.svg").read_text()
    saved = json.loads((Path(__file__).parents[1] / "bench" / "quality_v1.json").read_text())
    assert saved.keys() <= report.keys()
    assert saved["verifiers"]["lossless"].keys() <= lossless.keys()


@pytest.mark.parametrize(
    ("text", "answer", "score"),
    [
        ("So 3 + 4 = 7.", "7", 1),
        ("7, not 8", "7", 0),
        ("It costs $1,250.00", "Ten times 125.\n#### 1250", 1),
        ("10-3", "3", 1),
        ("x = -3", "3", 0),
        ("about .5", "0.50", 1),
        ("none", "0", 0),
        (" paris.", "Paris", 1),
        ("Not Paris", "Paris", 0),
        ("?", "+", 0),
    ],
)
def test_exact(text, answer, score):
    assert exact(text, answer) == score


def test_rouge():
    assert (rouge("The cat sat down.", "the cat sat"), rouge("", "")) == (0.8, 0)


def test_the_example_task_keeps_its_problems_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["word_problems.py", str(tmp_path)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tasks" / "word_problems.py"), run_name="__main__")
    training, held_out = (
        {one.messages for one in read_examples(tmp_path / f"{name}.jsonl")} for name in ("training", "held_out")
    )
    assert (len(training), len(held_out), training & held_out) == (1000, 200, set())

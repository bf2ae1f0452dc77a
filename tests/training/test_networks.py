import json
import shutil

import pytest
import torch
import transformers

from hf_specgen import load_drafter, train
from hf_specgen.cli import main
from hf_specgen.networks.dflash import DFlash
from hf_specgen.training import distil_dflash, fit_local_head
from hf_specgen.training.sampled_softmax import SampledSoftmax

from ..support.tiny import random_prompts
from .test_runs import count_calls, weights


@pytest.fixture(scope="module")
def model_folder(model_folder, tmp_path_factory):
    """A more confident model, so that the sampled training text resembles the greedy text of the tests."""
    folder = shutil.copytree(model_folder, tmp_path_factory.mktemp("sure") / "chat")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight.data = 3 * model.lm_head.weight.data
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model(model_folder):
    return transformers.AutoModelForCausalLM.from_pretrained(model_folder)


@pytest.fixture
def dflash(model_folder, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp() / "dflash"
    if not folder.exists():
        monkeypatch.setattr(distil_dflash, "EPOCHS", 12)  # so little text makes only 50 steps otherwise
        sizes = ["--block-size", "4", "--draft-vocabulary", "90", "--tokens", "6000"]
        assert main(["train", "dflash", "--model", str(model_folder), "--output", str(folder), *sizes]) == 0
    return folder


def tokens_per_pass(model, *source, **options):
    drafter = load_drafter(model, *source, budget=16, **options)
    model.generate(**random_prompts([12] * 12, seed=3), max_new_tokens=24, assistant_model=drafter)
    return 1 / (1 - drafter.stats.accepted / drafter.stats.tokens)


def test_a_trained_drafter_is_accepted_at_every_depth_and_more_so_as_a_tree(model, dflash):
    config = json.loads((dflash / "config.json").read_text())
    assert "--block-size 4 --draft-vocabulary 90" in config["training"]["command"]
    figure = config["training"]["held_out"]["agreement of the first draft"]
    assert figure["before"] < 0.1 < 0.4 < figure["after"]
    chain = tokens_per_pass(model, dflash, shape="chain")
    in_training = config["training"]["held_out"]["tokens per pass of a chain"]["after"]
    assert 1.5 < 0.85 * in_training < chain < tokens_per_pass(model, dflash)
    options = {"max_new_tokens": 24, "return_dict_in_generate": True}
    drafter = load_drafter(model, dflash, budget=16)
    rounds = model.generate(**random_prompts([12] * 12, seed=3), **options, assistant_model=drafter).speculation.rounds
    lengths = [len(path) for one in rounds for path in one.paths.values()]
    assert lengths.count(4) >= 10  # fully accepted blocks; a last slot that guessed at random would give about 3


@pytest.mark.parametrize("head", ["gru", "markov"])
def test_a_head_learns_without_target_or_dflash_and_helps_it(model, dflash, tmp_path, monkeypatch, head):
    monkeypatch.setattr(fit_local_head, "EPOCHS", 20)
    step, passes = fit_local_head.FitLocalHead.forward, count_calls(monkeypatch, DFlash, "forward")
    hook = model.model.layers[0].register_forward_hook(lambda *_: passes.append(1))

    def alone(recipe):
        before, loss = len(passes), step(recipe)
        assert len(passes) == before
        return loss

    monkeypatch.setattr(fit_local_head.FitLocalHead, "forward", alone)
    figures = train("dels", model, tmp_path, tokens=6000, head=head, dflash=dflash)
    hook.remove()
    config = json.loads((tmp_path / "config.json").read_text())
    tuned = figures["tokens per pass of a chain, at alpha {alpha} and beta {beta}".format(**config["options"])]
    assert tuned["after"] > tuned["before"]
    assert config["draft_model"] == "dflash"
    assert "local_head=" in (tmp_path / "README.md").read_text()
    assert tokens_per_pass(model, dflash, local_head=tmp_path, shape="chain") > tokens_per_pass(
        model, dflash, shape="chain"
    )
    with pytest.raises(ValueError, match="only a local head"):
        load_drafter(model, tmp_path)


@pytest.mark.parametrize(
    ("method", "recipe"), [("dflash", distil_dflash.DistilDFlash), ("dels", fit_local_head.FitLocalHead)]
)
def test_a_killed_run_resumes_to_the_same_weights(model_folder, tmp_path, monkeypatch, method, recipe):
    monkeypatch.setattr("hf_specgen.training.trainer.SECONDS_BETWEEN_CHECKPOINTS", 0)
    train(method, model_folder, tmp_path / "unbroken", tokens=500)
    count_calls(monkeypatch, recipe, "forward", fail_at=9)
    with pytest.raises(KeyboardInterrupt):
        train(method, model_folder, tmp_path / "killed", tokens=500)
    train(method, model_folder, tmp_path / "killed", tokens=500)
    torch.testing.assert_close(weights(tmp_path / "killed"), weights(tmp_path / "unbroken"), atol=0, rtol=0)


@pytest.mark.parametrize("method", ["dflash", "dels"])
def test_texts_shorter_than_a_block(model, dflash, tmp_path, method):
    (tmp_path / "data.txt").write_text("ab\ncd\nefg\nhijk\nlm\n")
    train(
        method, model, tmp_path / "out", data=tmp_path / "data.txt", **({"dflash": dflash} if method == "dels" else {})
    )
    assert all(one.isfinite().all() for one in weights(tmp_path / "out").values())


def test_the_sampled_softmax_estimates_the_whole_sum():
    torch.manual_seed(0)
    logits, softmax = torch.randn(9000), SampledSoftmax(torch.arange(9000, 0, -1), 8000)
    draws = [softmax.draw(torch.tensor([7000, 8500])) for _ in range(40)]
    assert all(7000 in tokens and tokens.max() < 8000 and len(tokens) < 1100 for tokens, _ in draws)
    estimate = torch.stack([(logits[tokens] + offsets).exp().sum() for tokens, offsets in draws]).mean()
    assert estimate.item() == pytest.approx(logits[:8000].exp().sum().item(), rel=0.03)


@pytest.mark.parametrize(
    ("method", "options", "words"),
    [
        ("dflash", {"block_size": 1}, "from 2 to 64"),
        ("dflash", {"layers": 0}, "from 1 to 16"),
        ("dflash", {"head": "gru"}, "belongs to the method dels"),
        ("dels", {"layers": 2}, "belongs to the method dflash"),
        ("dels", {"head": "lstm"}, "'gru' or 'markov'"),
        ("dels", {"dflash": "retrieval"}, "must hold a DFlash drafter"),
        ("dels", {"dflash": ""}, "is empty"),
        ("eagle3", {}, "must be one of retrieval, echo, dflash, dels"),
    ],
)
def test_bad_requests_are_refused_before_any_work(model, tmp_path, method, options, words):
    with pytest.raises(ValueError, match=words):
        train(method, model, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_head_never_replaces_the_drafter_that_it_is_tuned_with(model, dflash):
    with pytest.raises(ValueError, match="the DFlash drafter's own folder"):
        train("dels", model, dflash, dflash=dflash, overwrite=True)

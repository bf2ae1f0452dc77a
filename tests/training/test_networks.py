import json
import shutil

import pytest
import torch
import transformers

from hf_specgen import load_drafter, train
from hf_specgen.cli import main
from hf_specgen.networks.dflash import DFlash
from hf_specgen.training import distil_dflash, distil_network, fit_local_head, precision
from hf_specgen.training.anchors import Anchors
from hf_specgen.training.sampled_softmax import SampledSoftmax
from hf_specgen.training.texts import Text

from ..checkpoints.published.reference import draft_logits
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
        sizes = ["--block-size", "4", "--draft-vocabulary", "90", "--tokens", "9000", "--epochs", "8"]
        assert main(["train", "dflash", "--model", str(model_folder), "--output", str(folder), *sizes]) == 0
    return folder


def tokens_per_pass(model, *source, **options):
    drafter = load_drafter(model, *source, budget=16, **options)
    model.generate(**random_prompts([12] * 12, seed=3), max_new_tokens=24, assistant_model=drafter)
    return 1 / (1 - drafter.stats.accepted / drafter.stats.tokens)


@pytest.mark.slow
def test_a_trained_drafter_is_accepted_at_every_depth_and_more_so_as_a_tree(model, dflash):
    config = json.loads((dflash / "config.json").read_text())
    assert "--block-size 4 --draft-vocabulary 90" in config["training"]["command"]
    figure = config["training"]["held_out"]["agreement of the first draft"]
    assert figure["before"] < 0.1 < 0.4 < figure["after"]
    chain = tokens_per_pass(model, dflash, shape="chain")
    in_training = config["training"]["held_out"]["tokens per pass of a chain"]["after"]
    assert in_training > 2  # on the model's own text, which is easier than these random prompts
    assert 1.8 < chain < tokens_per_pass(model, dflash)
    options = {"max_new_tokens": 24, "return_dict_in_generate": True}
    drafter = load_drafter(model, dflash, budget=16)
    rounds = model.generate(**random_prompts([12] * 12, seed=3), **options, assistant_model=drafter).speculation.rounds
    lengths = [len(path) for one in rounds for path in one.paths.values()]
    assert lengths.count(4) >= 10  # fully accepted blocks; a last slot that guessed at random would give about 3


@pytest.mark.slow
def test_training_goes_on_from_a_drafters_weights(model, dflash, tmp_path):
    reached = json.loads((dflash / "config.json").read_text())["training"]["held_out"]["loss"]["after"]
    figures = train("dflash", model, tmp_path, dflash=dflash, tokens=9000, epochs=0.1, lr=1e-4)
    assert figures["loss"]["before"] == pytest.approx(reached, rel=0.02)
    assert not torch.equal(weights(tmp_path)["dflash.fc.weight"], weights(dflash)["dflash.fc.weight"])
    assert tokens_per_pass(model, tmp_path) > 0.9 * tokens_per_pass(model, dflash)
    with pytest.raises(ValueError, match="keeps its own sizes: leave `layers` out"):
        train("dflash", model, tmp_path / "other", dflash=dflash, layers=2)


@pytest.mark.slow
def test_eagle3_learns_its_later_steps_as_it_will_draft_them(model, tmp_path):
    figures = train("eagle3", model, tmp_path, tokens=9000, epochs=6, draft_steps=3)
    in_training = figures["tokens per pass of a chain"]["after"]
    assert figures["loss"]["after"] < figures["loss"]["before"] / 2
    assert 2 < 0.85 * in_training < tokens_per_pass(model, tmp_path, shape="chain")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["specblock", "hspec", "flexdraft"])
def test_each_block_drafter_learns_what_it_will_draft(model, tmp_path, method):
    figures = train(method, model, tmp_path, tokens=9000, epochs=8)
    assert figures["tokens per pass of a chain"]["after"] > 2.5  # on the model's own text, which is easier
    assert 2 < tokens_per_pass(model, tmp_path, shape="chain") < tokens_per_pass(model, tmp_path)
    if method == "specblock":
        assert tokens_per_pass(model, tmp_path, blocks=1) < tokens_per_pass(model, tmp_path)


@pytest.mark.parametrize("method", ["dflash", "eagle3", "specblock", "hspec", "flexdraft"])
def test_training_sees_the_logits_that_drafting_does(model, tmp_path, monkeypatch, method):
    """Training takes all anchors of a text at once, and drafting takes one path at a time, through a KV cache."""
    monkeypatch.setattr(precision, "has_fast_bfloat16", lambda _: False)
    monkeypatch.setattr(distil_network, "in_16_bits", lambda weights: weights)
    save, recipes = distil_network.DistilNetwork.save, []
    monkeypatch.setattr(distil_network.DistilNetwork, "save", lambda *given: (recipes.append(given[0]), save(*given)))
    train(method, model, tmp_path, tokens=100)
    monkeypatch.setattr("hf_specgen.drafters.specblock.drafter.BRANCHING", [2] * 4)  # an untrained one gives up
    drafter = load_drafter(model, tmp_path, budget=5, shape="chain", **({"threshold": 0} if "flex" in method else {}))
    found = draft_logits(model, drafter, max_new_tokens=6)
    assert {len(path) for _, path, _ in found} == {0, 1, 2, 3}
    for ids, path, logits in found[:8]:
        tokens, anchor = [*ids[0].tolist(), *path, 0], ids.shape[1] - 1
        text = Anchors.at(torch.tensor([anchor]), *recipes[0].batch_of([Text(tokens, anchor)]), 4)
        with torch.no_grad():
            states = recipes[0]._draft([text])[0][0, len(path)]
        torch.testing.assert_close(model.lm_head(states), logits, atol=0.05, rtol=0.02)  # stored states have 16 bits


@pytest.mark.parametrize("head", ["gru", "markov"])
@pytest.mark.slow
def test_a_head_learns_without_target_or_dflash_and_helps_it(model, dflash, tmp_path, monkeypatch, head):
    step, passes = fit_local_head.FitLocalHead.loss, count_calls(monkeypatch, DFlash, "forward")
    hook = model.model.layers[0].register_forward_hook(lambda *_: passes.append(1))

    def alone(recipe, batch):
        before, loss = len(passes), step(recipe, batch)
        assert len(passes) == before
        return loss

    monkeypatch.setattr(fit_local_head.FitLocalHead, "loss", alone)
    figures = train("dels", model, tmp_path, tokens=9000, epochs=10, head=head, dflash=dflash)
    hook.remove()
    config = json.loads((tmp_path / "config.json").read_text())
    tuned = figures["tokens per pass of a chain, at alpha {alpha} and beta {beta}".format(**config["options"])]
    assert len(config["options"]["alpha"]) == len(config["options"]["beta"]) == 2  # one for each later draft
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
@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(model_folder, tmp_path, monkeypatch, method, recipe):
    monkeypatch.setattr("hf_specgen.training.trainer.SECONDS_BETWEEN_CHECKPOINTS", 0)
    train(method, model_folder, tmp_path / "unbroken", tokens=500)
    count_calls(monkeypatch, recipe, "loss", fail_at=9)
    with pytest.raises(KeyboardInterrupt):
        train(method, model_folder, tmp_path / "killed", tokens=500)
    train(method, model_folder, tmp_path / "killed", tokens=500)
    torch.testing.assert_close(weights(tmp_path / "killed"), weights(tmp_path / "unbroken"), atol=0, rtol=0)


@pytest.mark.parametrize("method", ["dflash", "dels", "eagle3"])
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
        ("medusa", {}, "must be one of retrieval, echo, dflash, dels"),
        ("eagle3", {"block_size": 4}, "belongs to the method dflash"),
        ("retrieval", {"lr": 0.1}, "belongs to the method echo or dflash"),
        ("dflash", {"epochs": 0}, "`epochs` must be a number above 0"),
        ("dflash", {"lr": float("nan")}, "`lr` must be a number above 0"),
        ("dflash", {"batch_size": 0}, "at least 1"),
        ("dflash", {"report_to": "board"}, "one of .*tensorboard"),
    ],
)
def test_bad_requests_are_refused_before_any_work(model, tmp_path, method, options, words):
    with pytest.raises(ValueError, match=words):
        train(method, model, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_head_never_replaces_the_drafter_that_it_is_tuned_with(model, dflash):
    with pytest.raises(ValueError, match="the DFlash drafter's own folder"):
        train("dels", model, dflash, dflash=dflash, overwrite=True)

import json
import math
from pathlib import Path

import pytest
import torch
import transformers

from hf_specgen import EnsembleLogitsProcessor, EnsembleVerifier, load_drafter
from hf_specgen.networks.ensemble_head import head_features

from ..support.networks import network_drafter
from ..support.tiny import random_prompts, shared_model
from .branches import outcomes
from .sampling import all_texts, chances, distance, next_probs, pair, written
from .test_through_generate import exact_drafter, speculate

VERSION_1 = Path(__file__).parents[1] / "checkpoints" / "version_1"


@pytest.fixture(scope="module")
def other():
    return shared_model("llama", seed=1, hidden_size=32)


def authors_head(folder, weight, bias, draft_width=32):
    tensors = {"summary.weight": weight.bfloat16(), "summary.bias": torch.tensor(bias).bfloat16()}
    torch.save(tensors, folder / "ensemble_head.bin")
    widths = {"target_hidden_size": 64, "draft_hidden_size": draft_width}
    (folder / "ensemble_config.json").write_text(json.dumps({"target_model_path": "a", **widths}))
    return EnsembleVerifier.from_pretrained(folder)


@pytest.mark.parametrize("budget", [2, 3])
def test_a_token_with_drafts_follows_the_mixture(budget):
    drafter = exact_drafter(budget)
    found = all_texts(2, assistant_model=drafter, verifier=EnsembleVerifier(0.3))
    target, draft = (next_probs(model, ()) for model in pair())
    mixture = 0.3 * target + 0.7 * draft
    assert distance(found, chances(2, lambda text: next_probs(pair()[0], text) if text else mixture)) < 1e-5
    stats = drafter.stats  # of its three tokens, one had drafts
    assert (stats.lossless, stats.total_variation) == (
        False,
        pytest.approx((mixture - target).abs().sum().item() / 6, 1e-4),
    )
    assert stats.divergence == pytest.approx((target * (target / mixture).log()).sum().item() / 3, 1e-4)


def test_a_draft_is_accepted_as_often_as_the_paper_says():
    def accepted():
        drafter.reset()
        written(2, assistant_model=drafter, verifier=EnsembleVerifier(0.3))
        return drafter.stats.accepted

    drafter, (target, draft) = exact_drafter(2), (next_probs(model, ()) for model in pair())
    assert outcomes(accepted)[1] == pytest.approx(1 - 0.3 * (target - draft).abs().sum().item() / 2, 1e-5)


@pytest.mark.parametrize("sample", [False, True])
def test_the_two_ends(llama, other, sample):
    for drafter in (
        load_drafter(llama, other, budget=5, shape="chain"),
        network_drafter("dels", llama, budget=5, shape="chain"),
    ):
        none, whole = (speculate(llama, drafter, EnsembleVerifier(one), (12, 4), do_sample=sample) for one in (0, 1))
        assert (none.speculation.accepted, none.speculation.drafted, none.speculation.lossless) == (32, 32, False)
        assert (whole.speculation.lossless, whole.speculation.total_variation) == (True, 0)
        assert sample or torch.equal(whole.sequences, llama.generate(**random_prompts((12, 4)), max_new_tokens=21))


def test_the_stock_argument_gives_what_transformers_own_rule_does(llama):
    draft, prompt = shared_model("llama", seed=2), random_prompts()
    drafter = load_drafter(llama, draft, budget=4, shape="chain")
    ours = speculate(llama, drafter, None, do_sample=False, max_new_tokens=30, assistant_ensemble_weight=0.5)
    assert 0 < ours.speculation.accepted < ours.speculation.drafted
    # Transformers drafts from the prompt on, and we from the first new token.
    draft.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    stock = llama.generate(
        ours.sequences[:, :13], max_new_tokens=29, assistant_model=draft, assistant_ensemble_weight=0.5
    )
    assert (
        stock[0, :-4].tolist()
        == ours.sequences[0, :-4].tolist()
        != llama.generate(**prompt, max_new_tokens=26)[0].tolist()
    )
    assert not ours.speculation.lossless


@pytest.mark.parametrize(
    "ban",
    [
        {"suppress_tokens": list(range(1, 96, 2))},
        {"suppress_tokens": list(range(1, 96, 2)), "remove_invalid_values": True, "renormalize_logits": True},
        {"sequence_bias": [[[token], -100.0] for token in range(1, 96, 2)]},
        {"prefix_allowed_tokens_fn": lambda row, ids: list(range(0, 96, 2))},
        {"prefix_allowed_tokens_fn": lambda row, ids: [2]},  # which the network cannot draft
    ],
)
@pytest.mark.parametrize("sample", [False, True])
def test_bans_hold_even_if_the_target_has_no_say(llama, other, ban, sample):
    for drafter in (
        load_drafter(llama, other, budget=6),
        network_drafter("dflash", llama, list(range(4, 90)), budget=6),
    ):
        output = speculate(llama, drafter, EnsembleVerifier(0), (12, 7), do_sample=sample, **ban)
        assert not (output.sequences[:, 12:] % 2).any()


def test_a_head_reads_the_states_that_predict_the_token(llama, other, tmp_path):
    weight = torch.randn(2, 96, generator=torch.Generator().manual_seed(0)).bfloat16().float() / 8
    verifier, seen = authors_head(tmp_path, weight, [0.5, 0.0]), []
    output = speculate(llama, load_drafter(llama, other, budget=8), verifier._watched_by(seen.append), (12, 7))
    assert output.hidden_states is None
    for row, start in enumerate((0, 5)):
        text = output.sequences[row, None, start:]
        states = torch.cat([one.model(text).last_hidden_state[0] for one in (other, llama)], dim=-1)
        weights = iter((states @ weight.T + torch.tensor([0.5, 0])).softmax(dim=-1)[11 - start :, 1].tolist())
        rounds = [(one.trees[row], one.paths[row]) for one in output.speculation.rounds if row in one.trees]
        has_drafts = [bool(tree.children(node)) for tree, path in rounds for node in path]
        expected = [one for one, mixed in zip(weights, has_drafts, strict=False) if mixed]
        assert [one.weight for one in seen if one.row == row] == pytest.approx(expected, abs=1e-3)
        assert len(expected) > 5


def test_the_signs_follow_the_states():
    draft, target = torch.tensor([[0.5, 0.25, 0.25], [0.125, 0.125, 0.75]])
    found = head_features(torch.zeros(1), torch.ones(1), draft, target)
    assert found.tolist() == pytest.approx([0, 1, 0.75, 0.7356, 0.75 * math.log(4) + 0.25 * math.log(2)], abs=1e-4)


def test_a_constant_head_is_a_fixed_weight(llama, tmp_path):
    head = authors_head(tmp_path, torch.ones(2, 128), [1.0, 1.0], draft_width=64)
    drafter = network_drafter("dels", llama, budget=8, remember=False)
    learned, fixed = (speculate(llama, drafter, one) for one in (head, EnsembleVerifier(0.5)))
    assert torch.equal(learned.sequences, fixed.sequences)
    assert learned.speculation.accepted > 5


def test_the_authors_head_loads_without_its_config(llama, other, tmp_path):
    described = authors_head(tmp_path, torch.randn(2, 96, generator=torch.Generator().manual_seed(0)) / 8, [0.5, 0.0])
    (tmp_path / "ensemble_config.json").unlink()
    bare, drafter = EnsembleVerifier.from_pretrained(tmp_path), load_drafter(llama, other, budget=4, remember=False)
    assert torch.equal(*(speculate(llama, drafter, one).sequences for one in (described, bare)))
    with pytest.raises(ValueError, match="add up to 96"):
        speculate(llama, network_drafter("dflash", llama, budget=4), bare)


def test_a_head_is_saved_as_it_was_read(tmp_path):
    EnsembleVerifier.from_pretrained(VERSION_1 / "diversed").save_pretrained(tmp_path)
    first, second = (EnsembleVerifier.from_pretrained(one)._head for one in (VERSION_1 / "diversed", tmp_path))
    torch.testing.assert_close(first.state_dict(), second.state_dict())


def test_every_warper_applies_to_each_model_alone(llama, other):
    drafter = load_drafter(llama, other, budget=5, shape="chain")
    stats = speculate(llama, drafter, EnsembleVerifier(0), temperature=0.3, top_h=0.9).speculation
    assert stats.accepted == stats.drafted > 0


def test_tiny_probabilities_leave_the_divergence_finite(llama, other):
    output = speculate(llama, load_drafter(llama, other, budget=5), EnsembleVerifier(0.3), temperature=0.02)
    assert 0 < output.speculation.divergence < 1.21  # -log(0.3)


def test_format_version_1_still_gives_the_same_weights():
    head = EnsembleVerifier.from_pretrained(VERSION_1 / "diversed")._head
    assert head(torch.cat([torch.ones(16), torch.arange(16.0), torch.ones(3)])).item() == pytest.approx(
        torch.tensor(16 / 4 - 120 / 32 + 1 + 3 / 8).sigmoid()
    )


def test_refusals(llama, other, tmp_path):
    head, drafter = authors_head(tmp_path, torch.ones(2, 96), [0.0, 0.0]), network_drafter("dflash", llama, budget=4)
    small = transformers.AutoModelForCausalLM.from_pretrained(VERSION_1 / "model")
    watermark = transformers.WatermarkingConfig()
    for words, call in {
        "looked up": lambda: speculate(llama, load_drafter(llama, budget=4), EnsembleVerifier(0.5), do_sample=False),
        "not drawn": lambda: speculate(llama, load_drafter(llama, budget=4), None, assistant_ensemble_weight=0.5),
        "a verifier too": lambda: speculate(llama, drafter, "block", assistant_ensemble_weight=0.5),
        "no watermark": lambda: speculate(llama, drafter, EnsembleVerifier(0.5), watermarking_config=watermark),
        "only those can be saved": lambda: head.save_pretrained(tmp_path / "copy"),
        "from 0 to 1": lambda: EnsembleVerifier(float("nan")),
        "width 32": lambda: speculate(llama, drafter, head),
        "was made for": lambda: speculate(llama, drafter, EnsembleVerifier.from_pretrained(VERSION_1 / "diversed")),
        "No ensemble head": lambda: EnsembleVerifier.from_pretrained(VERSION_1 / "echo"),
        "holds no drafter": lambda: load_drafter(small, VERSION_1 / "diversed"),
        "misshapen tensor summary.weight": lambda: authors_head(tmp_path, torch.ones(2, 90), [0.0, 0.0]),
    }.items():
        with pytest.raises((ValueError, FileNotFoundError), match=words):
            call()


def test_the_processor_mixes_in_a_plain_generate(llama, other):
    prompts = random_prompts((12, 7))
    processor = EnsembleLogitsProcessor(other, 0.3, prompts["attention_mask"])
    options = {"max_new_tokens": 5, "suppress_tokens": [9], "output_scores": True, "return_dict_in_generate": True}
    for _ in range(2):
        output = llama.generate(**prompts, **options, logits_processor=[processor])
        target, draft = (
            one(output.sequences[1:, 5:-1]).logits[0, -5:].index_fill(1, torch.tensor(9), -torch.inf).softmax(dim=-1)
            for one in (llama, other)
        )
        torch.testing.assert_close(torch.stack(output.scores)[:, 1].exp(), 0.3 * target + 0.7 * draft)

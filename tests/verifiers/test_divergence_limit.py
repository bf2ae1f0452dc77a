import pytest
import torch

from hf_specgen import EnsembleVerifier, load_drafter
from hf_specgen.verifiers.diversed.limit import DivergenceLimit

from ..support.tiny import random_prompts, tiny_model


def run(verifier, rows=3):
    """Also returns each row's divergence at every mixed token, worked out apart from the verifier."""
    model, found = tiny_model(), {}
    drafter = load_drafter(model, tiny_model(seed=1), budget=5, shape="chain")

    def watch(one):
        target = one.target_probs.double()
        mixture = one.weight * target + (1 - one.weight) * one.draft_probs
        found.setdefault(one.row, []).append((torch.xlogy(target, target) - torch.xlogy(target, mixture)).sum().item())

    torch.manual_seed(0)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": 48, "return_dict_in_generate": True}
    prompts = random_prompts([6] * rows)
    output = model.generate(**prompts, **options, assistant_model=drafter, verifier=verifier._watched_by(watch))
    return output.speculation, found


def test_every_row_keeps_to_the_limit_uses_most_of_it_and_gains_acceptance():
    accepted = []
    for limit in (0, 0.03, 0.3):
        stats, rows = run(EnsembleVerifier(max_divergence=limit))
        assert stats.lossless == (limit == 0)
        assert 0.6 * limit <= stats.divergence <= limit + 1e-6
        assert max(map(sum, rows.values())) <= 48 * limit + 1e-5
        accepted.append(stats.accepted)
    assert accepted[0] < accepted[1] < accepted[2]


def test_the_limit_holds_after_every_token_even_if_the_drafter_lacks_the_targets_tokens():
    limit, spent, generator = DivergenceLimit(0.02), 0.0, torch.Generator().manual_seed(0)
    for count in range(1, 200):
        target, draft = (3 * torch.randn(2, 300, generator=generator)).softmax(dim=-1)
        draft = torch.nn.functional.normalize(draft * (torch.arange(300) % 2), p=1, dim=0)
        limit.count_token()
        weight = limit.spend(0.0, target, draft)
        spent += (target * (target / (weight * target + (1 - weight) * draft)).log()).sum().item()
        assert spent <= 0.02 * count + 1e-4


def test_it_is_spent_where_the_models_nearly_agree_and_never_below_the_given_weight():
    def weight(least, target, draft):
        (limit := DivergenceLimit(0.05)).count_token()
        return limit.spend(least, torch.tensor(target), torch.tensor(draft))

    assert weight(0, [0.5, 0.5], [0.4, 0.6]) < 0.1
    assert weight(0, [1.0, 0.0], [0.0, 1.0]) == 1
    assert weight(0.7, [0.5, 0.5], [0.4, 0.6]) == pytest.approx(0.7)


@pytest.mark.parametrize("limit", [-1, float("nan"), "0.1", True])
def test_a_limit_that_is_no_number_from_0_is_refused(limit):
    with pytest.raises(ValueError, match="nats per token"):
        EnsembleVerifier(max_divergence=limit)

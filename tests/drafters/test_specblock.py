import pytest
import torch

from hf_specgen.networks.layers import attend
from hf_specgen.networks.shared_embeddings import share_embeddings
from hf_specgen.networks.specblock import rank_classes
from hf_specgen.training.distil_specblock import rank_losses, valid_prefixes

from ..support.networks import network_drafter, random_specblock
from ..support.tiny import random_prompts, tiny_model
from .test_network import speculation, trees


def block(network, model):
    def attention(_layer, queries, own):
        return attend(queries, own[:, :, 0, :0], own, None, torch.ones(3, 3, dtype=torch.bool).tril())

    return network(torch.ones(1, 64), torch.tensor([7]), torch.tensor([4]), share_embeddings(model), attention)[0][0]


def test_ranks_fall_into_four_classes():
    assert rank_classes(torch.tensor([1, 2, 4, 5, 10, 11])).tolist() == [0, 1, 1, 2, 2, 3]


def test_a_slot_is_trained_only_after_right_ones():
    assert valid_prefixes(torch.tensor([True, False, True, True])).tolist() == [True, True, False, False]


def test_a_slot_depends_on_earlier_slots_only(llama):
    network = random_specblock()
    before = block(network, llama)
    network.position_queries.weight[1] += 1
    assert (block(network, llama) == before).all(dim=1).tolist() == [True, False, False]


def test_the_rank_loss_trains_only_the_rank_head(llama):
    network = random_specblock().requires_grad_(True)
    normed = network.norm(block(network, llama))
    logits = network.rank_logits(normed, llama.lm_head(normed).topk(20).values)
    rank_losses(logits, torch.tensor([0, 2, 3]), torch.ones(3, dtype=torch.bool)).sum().backward()
    assert {name.split(".")[0] for name, one in network.named_parameters() if one.grad is not None} == {"rank_head"}


@pytest.mark.parametrize("blocks", [1, 2, 3])
def test_a_round_runs_the_network_once_for_each_block_along_a_path(llama, blocks):
    drafter, runs = network_drafter("specblock", llama, [4, 9, 17], budget=200, blocks=blocks, kernels=False), []
    drafter.modules.network.register_forward_hook(lambda *_: runs.append(1))
    stats = speculation(llama, drafter, random_prompts([12, 5]), max_new_tokens=30)
    assert (blocks - 1) * stats.passes < len(runs) < blocks * stats.passes
    assert 3 * (blocks - 1) < max(max(tree.depths) for one in stats.rounds for tree in one.trees.values()) <= 3 * blocks


def test_a_wrong_number_of_blocks_is_refused(llama):
    with pytest.raises(ValueError, match="`blocks` must be a whole number from 1 to 8"):
        network_drafter("specblock", llama, blocks=0)


def test_it_follows_a_model_that_is_cast_later():
    model, prompts = tiny_model(), random_prompts([12])
    drafter = network_drafter("specblock", model, budget=8, kernels=False)
    before = trees(speculation(model, drafter, prompts))[1]
    assert trees(speculation(model.double(), drafter, prompts))[1] == before
    assert (len(before), drafter.modules.network.like.dtype) == (8, torch.float64)

"""Each drafter under Transformers' own assisted loop."""

import pytest
import torch
from transformers.generation.candidate_generator import CandidateGenerator

from hf_specgen import load_drafter
from hf_specgen.drafters.hf_adapter import DrafterCandidateGenerator

from ..support.networks import network_drafter
from ..support.oracle import blurred
from ..support.tiny import random_prompts, tiny_model


@pytest.mark.parametrize("source", ["retrieval", "echo", "model"])
def test_the_stock_loop_accepts_its_drafts(source):
    model, prompt, passes = tiny_model(), random_prompts(), []
    expected = model.generate(**prompt, max_new_tokens=40)
    drafter = load_drafter(model, blurred(model) if source == "model" else source, budget=8)
    assert isinstance(DrafterCandidateGenerator(drafter, [1]), CandidateGenerator)
    model._get_candidate_generator = lambda input_ids, **_: DrafterCandidateGenerator(drafter, input_ids[0].tolist())
    model.register_forward_hook(lambda *_: passes.append(1))
    for _ in range(2):
        passes.clear()
        assert torch.equal(model.generate(**prompt, max_new_tokens=40, prompt_lookup_num_tokens=1), expected)
    assert len(passes) < 20


@pytest.mark.parametrize("method", ["dflash", "dels", "eagle3"])
def test_a_network_drafts_there_what_it_drafts_in_our_loop(method):
    model, prompt, chains = tiny_model(), random_prompts(), []
    expected = model.generate(**prompt, max_new_tokens=30)
    drafter = network_drafter(method, model, sorted(expected[0, 13:18].unique().tolist()), budget=9, shape="chain")
    ours = model.generate(**prompt, max_new_tokens=30, assistant_model=drafter, return_dict_in_generate=True)
    model._get_candidate_generator = lambda input_ids, **_: DrafterCandidateGenerator(drafter, input_ids[0].tolist())
    model.register_forward_pre_hook(lambda _, __, inputs: chains.append(inputs["input_ids"][0]), with_kwargs=True)
    assert torch.equal(model.generate(**prompt, max_new_tokens=30, prompt_lookup_num_tokens=1), expected)
    assert [one.tolist() for one in chains[1:12]] == [one.trees[0].tokens for one in ours.speculation.rounds[1:12]]
    assert ours.speculation.accepted > 0

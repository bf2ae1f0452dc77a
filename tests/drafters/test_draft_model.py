import copy

import pytest
import torch

from hf_specgen import load_drafter
from hf_specgen.core.draft_budget import DraftBudget
from hf_specgen.core.protocols import DraftRequest, VerifyResult

from ..support.oracle import blurred
from ..support.releases import speculating
from ..support.tiny import random_prompts, tiny_model

PROMPT = random_prompts()


def speculate(model, drafter, count=41):
    output = model.generate(**PROMPT, max_new_tokens=count, assistant_model=drafter, return_dict_in_generate=True)
    assert torch.equal(output.sequences, model.generate(**PROMPT, max_new_tokens=count))
    return output.speculation


@pytest.mark.parametrize("model_type", speculating("llama", "gemma3_text", "mamba2", "qwen3_next"))
def test_a_perfect_draft_model_has_every_chain_accepted(model_type):
    model = tiny_model(model_type)
    stats = speculate(model, load_drafter(model, copy.deepcopy(model), budget=5, shape="chain"))
    assert (stats.passes, stats.accepted, stats.drafted) == (9, 32, 32)


@pytest.mark.parametrize("model_type", speculating("llama", "mamba2"))
def test_after_rejections_and_rests_it_drafts_what_a_fresh_state_would(model_type):
    draft = tiny_model(model_type, seed=1)
    drafter = load_drafter(tiny_model(model_type), draft, budget=8, remember=False)
    proposer = drafter.proposer(None)
    proposer.add(0, DraftRequest(PROMPT["input_ids"][0].tolist()))
    state = proposer.states[0]
    for news in ([5], [6, 7], list(range(10, 40)), [8]):
        proposer.catch_up()
        tree = proposer.propose({0: DraftBudget.fixed(8)})[0]
        for node in range(1, len(tree)):
            path, at = [], tree.parents[node]
            while at:
                path, at = [tree.tokens[at], *path], tree.parents[at]
            logits = draft(torch.tensor([state.tokens + path])).logits[0, -1]
            assert tree.tokens[node] in logits.topk(8).indices
        assert tree.tokens[1] == draft(torch.tensor([state.tokens])).logits[0, -1].argmax()
        state.observe(VerifyResult(tree, [0, 1], [tree.tokens[1], *news], None))


def test_a_tree_beats_a_chain_for_an_unsure_draft_model(llama):
    draft = blurred(llama, noise=0.2)
    tree, chain = (
        speculate(llama, load_drafter(llama, draft, budget=12, shape=shape), 80) for shape in ("tree", "chain")
    )
    assert tree.passes < chain.passes < 80


@pytest.mark.parametrize("padded", ["draft", "target"])
def test_a_padded_vocabulary(llama, padded):
    larger = copy.deepcopy(llama)
    larger.resize_token_embeddings(128, mean_resizing=False)
    larger.lm_head.weight.data[96:] = llama.lm_head.weight.data[4:36] * torch.linspace(0.5, 1.05, 32)[:, None]
    model, draft = (llama, larger) if padded == "draft" else (larger, llama)
    assert speculate(model, load_drafter(model, draft, budget=6)).accepted > 10


def test_a_draft_model_with_a_shorter_context():
    model = tiny_model("gpt2")
    model.transformer.wpe.weight.data.zero_()
    draft = tiny_model("gpt2", n_positions=24)
    draft.load_state_dict({**model.state_dict(), "transformer.wpe.weight": torch.zeros(24, 64)})
    stats = speculate(model, load_drafter(model, draft, budget=16), count=90)
    assert sum(len(one.paths[0]) - 1 for one in stats.rounds[-8:]) > 0


def test_a_draft_model_of_another_dtype(llama):
    assert speculate(llama, load_drafter(llama, copy.deepcopy(llama).bfloat16(), budget=6)).accepted > 15


def test_a_chain_leaves_a_first_choice_that_is_always_banned():
    model, prompt = tiny_model(), random_prompts()
    draft = copy.deepcopy(model)
    draft.lm_head.bias = torch.nn.Parameter(torch.eye(96)[5] * 10)
    drafter = load_drafter(model, draft, budget=4, shape="chain")
    model.generate(**prompt, max_new_tokens=40, suppress_tokens=[5], assistant_model=drafter)
    assert drafter.stats.accepted > 10


def test_the_rows_of_a_batch_share_passes_and_draft_as_they_would_alone(llama):
    draft, prompts, passes = blurred(llama, noise=0.05), random_prompts((30, 4, 11)), []
    drafter = load_drafter(llama, draft, budget=7, remember=False)
    options = {"max_new_tokens": 25, "eos_token_id": 7, "assistant_model": drafter, "return_dict_in_generate": True}
    with draft.register_forward_hook(lambda *_: passes.append(None)):
        together, shared = llama.generate(**prompts, **options).speculation, len(passes)
        for row, length in enumerate((30, 4, 11)):
            alone = llama.generate(prompts["input_ids"][row, None, -length:], **options).speculation
            trees = [one.trees[row].tokens for one in together.rounds if row in one.trees]
            assert trees == [one.trees[0].tokens for one in alone.rounds]
    assert shared < 0.7 * (len(passes) - shared)


@pytest.mark.parametrize("is_useful", [False, True])
def test_a_draft_model_reads_whole_prompts_only_after_it_has_been_right(llama, is_useful, steady_machine):
    draft, read = copy.deepcopy(llama), []
    if not is_useful:
        draft.lm_head.bias = torch.nn.Parameter((torch.arange(96) < 8) * 100.0)
    drafter = load_drafter(llama, draft)
    draft.register_forward_pre_hook(lambda _, __, given: read.append(given["input_ids"].numel()), with_kwargs=True)
    options = {"max_new_tokens": 12, "suppress_tokens": list(range(8))}
    llama.generate(**random_prompts((200, 150, 100)), **options, assistant_model=drafter)
    assert (sum(read) > 450) == (drafter.stats.accepted > 10) == is_useful

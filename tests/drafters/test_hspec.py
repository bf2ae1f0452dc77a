import pytest
import torch

from hf_specgen import train
from hf_specgen.drafters.network.drafter import NetworkState

from ..checkpoints.published.reference import assert_logits, draft_logits
from ..support.networks import network_drafter
from ..support.tiny import random_prompts, tiny_model
from .test_network import speculation


def test_drafting_leaves_the_targets_cache_as_it_was(llama, monkeypatch):
    drafter, unchanged = network_drafter("hspec", llama, budget=8), []
    blocks = drafter.blocks

    def checked(modules, states, *given):
        buffers = [buffer.view(torch.int32) for pool in states[0].place[0].pools for buffer in pool.buffers]
        before, found = [one.clone() for one in buffers], blocks(modules, states, *given)
        unchanged.append(all(map(torch.equal, buffers, before)))
        return found

    monkeypatch.setattr(drafter, "blocks", checked)
    speculation(llama, drafter)
    assert set(unchanged) == {True}


@pytest.mark.parametrize(("method", "grows"), [("hspec", False), ("flexdraft", False), ("dflash", True)])
def test_its_memory_does_not_grow_with_the_context(llama, monkeypatch, method, grows):
    held, close = [], NetworkState.observe

    def note(state, result):
        close(state, result)
        tensors = [*vars(state.cache).values(), *state.unread]
        held[-1] = sum(one.untyped_storage().nbytes() for one in tensors if isinstance(one, torch.Tensor))

    monkeypatch.setattr(NetworkState, "observe", note)
    for length in (40, 400):
        held.append(None)
        speculation(llama, network_drafter(method, llama, budget=4), random_prompts([length]), 4)
    assert (held[1] > held[0] > 0) if grows else (held[1] == held[0] > 0)


@pytest.mark.parametrize("method", ["hspec", "flexdraft"])
@pytest.mark.parametrize("batch", ["padded", "replayed"])
def test_every_kind_of_batch_gives_the_same_drafts(llama, request, method, batch):
    def drafts(**more):
        options = {"mode": "sequential"} if method == "flexdraft" else {}
        drafter = network_drafter(method, llama, budget=60, **options)
        found = draft_logits(llama, drafter, {**random_prompts([12, 5]), **more}, 12)
        assert drafter.stats.accepted
        return torch.stack([logits for _, path, logits in found if not path][:12])

    expected = drafts()
    if batch == "replayed":
        request.getfixturevalue("stand_in")
        assert_logits(drafts(), expected)
    else:
        request.getfixturevalue("monkeypatch").setattr("hf_specgen.runner.batch_kinds._allows_flat", lambda *_: False)
        assert_logits(drafts(), expected)


@pytest.mark.parametrize(("model_type", "words"), [("gpt2", "rotary settings"), ("cohere", "rotary settings")])
def test_training_refuses_keys_that_it_would_misread_before_it_writes_text(tmp_path, tokenizer, model_type, words):
    with pytest.raises(ValueError, match=f"{words}.*: train dflash"):
        train("hspec", tiny_model(model_type), tmp_path, tokenizer=tokenizer)

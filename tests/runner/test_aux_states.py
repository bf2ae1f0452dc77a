"""Wrong hidden states would only lower acceptance, so those that a drafter gets are compared with a plain pass."""

import accelerate
import pytest
import torch

from hf_specgen.drafters.base import DraftState
from hf_specgen.runner.exits import Exits

from ..support.releases import CACHE, speculating
from ..support.scripted import ScriptedDrafter
from ..support.tiny import random_prompts, tiny_model

TAPS = (3, 0, 1)


def assert_tapped(model, monkeypatch, lengths=(12,), cached=0, **options):
    inputs, seen, observe = random_prompts(lengths), {}, DraftState.observe
    texts = model.generate(**inputs, max_new_tokens=16, **options)[:, max(lengths) :].tolist()
    drafter = ScriptedDrafter(model, texts)
    drafter.aux_layers = TAPS

    def note(state, outcome):
        seen.setdefault(state, []).append(outcome.aux_states)
        observe(state, outcome)

    monkeypatch.setattr(DraftState, "observe", note)
    if cached:
        options[CACHE] = model(inputs["input_ids"][:, :cached], use_cache=True)[CACHE]
    model.generate(**inputs, max_new_tokens=16, assistant_model=drafter, **options)
    assert drafter.stats.accepted > 0
    assert len(seen) == len(lengths)
    for state, features in seen.items():
        states = model(torch.tensor([state.tokens[:-1]]), output_hidden_states=True).hidden_states
        expected = torch.cat([states[index][0, cached:] for index in TAPS], dim=-1)
        torch.testing.assert_close(torch.cat(features), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("model_type", speculating("llama", "gemma3_text", "gpt2", "lfm2", "bloom"))
def test_rows_of_a_batch_on_trees_and_chains(model_type, monkeypatch):
    assert_tapped(tiny_model(model_type), monkeypatch, [12, 5, 9])


@pytest.mark.parametrize(
    "options", [{"prefill_chunk_size": 5}, {"cached": 4}, {"cache_implementation": "static"}], ids=str
)
@torch.no_grad()
def test_prompts_in_parts(llama, monkeypatch, options):
    assert_tapped(llama, monkeypatch, **options)


def test_rows_that_end_early(llama, monkeypatch):
    end = llama.generate(**random_prompts([12, 5, 9]), max_new_tokens=5)[0, -1].item()
    assert_tapped(llama, monkeypatch, [12, 5, 9], eos_token_id=end)


def test_a_model_that_accelerate_has_hooked(monkeypatch):
    model = tiny_model()
    for module in (model, *model.model.layers):
        accelerate.hooks.add_hook_to_module(module, accelerate.hooks.ModelHook())
    assert_tapped(model, monkeypatch)


@pytest.mark.parametrize("model_type", speculating("llama", "gemma3_text", "gpt2", "lfm2", "mamba2"))
def test_training_reads_the_same_states(model_type):
    model, ids = tiny_model(model_type), random_prompts()["input_ids"]
    expected = model(ids, output_hidden_states=True).hidden_states[:4]
    torch.testing.assert_close(Exits(model).states(ids, range(4)), list(expected))

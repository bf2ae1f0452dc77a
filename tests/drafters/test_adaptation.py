import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hf_specgen import load_drafter
from hf_specgen.core.draft_budget import DraftBudget
from hf_specgen.drafters.network import adaptation

from ..support.networks import network_drafter
from ..support.tiny import random_prompts
from .test_network import METHODS, speculation, trees


def practised(model, drafter, times=6):
    return [speculation(model, drafter, max_new_tokens=24) for _ in range(times)]


@pytest.mark.parametrize("method", METHODS)
def test_a_useless_drafter_learns_a_text_until_it_is_reset(llama, method):
    drafter = network_drafter(method, llama, list(range(2, 96)), budget=6, adapt=True)
    weights, runs = copy.deepcopy(drafter.modules.state_dict()), practised(llama, drafter)
    assert runs[-1].accepted >= runs[0].accepted + 4
    torch.testing.assert_close(drafter.modules.state_dict(), weights, atol=0, rtol=0)
    drafter.reset()
    assert trees(practised(llama, drafter, 1)[0]) == trees(runs[0])


def test_it_learns_from_sampled_drafts_too(llama):
    drafter = network_drafter("dflash", llama, budget=4, shape="chain", adapt=True)
    options = {"do_sample": True, "top_k": 1, "verifier": "block", "return_dict_in_generate": True}
    torch.manual_seed(0)
    runs = [llama.generate(**random_prompts(), max_new_tokens=24, assistant_model=drafter, **options) for _ in range(6)]
    assert runs[-1].speculation.accepted >= runs[0].speculation.accepted + 4


def test_nothing_is_shared_between_users_or_without_remember(llama):
    drafter = network_drafter("dflash", llama, budget=6, adapt=True)
    first = practised(llama, drafter)[0]
    assert trees(practised(llama, drafter.for_user("other"), 1)[0]) == trees(first)
    forgetful = network_drafter("dflash", llama, budget=6, adapt=True, remember=False)
    assert trees(practised(llama, forgetful, 3)[-1]) == trees(first)


def test_what_it_has_learned_is_saved_and_copied(llama, tmp_path):
    drafter = network_drafter("eagle3", llama, budget=6, adapt=True)
    with torch.inference_mode():
        first = practised(llama, drafter)[0]
    drafter.save_pretrained(tmp_path)
    others = copy.deepcopy(drafter), load_drafter(llama, tmp_path, budget=6), drafter
    assert len({practised(llama, one, 1)[0].accepted for one in others} - {first.accepted}) == 1
    assert practised(llama, load_drafter(llama, tmp_path, budget=6, adapt=False), 1)[0].accepted <= first.accepted + 1


def test_threads_share_it_and_keep_their_texts(llama, monkeypatch):
    monkeypatch.setattr(adaptation, "MOST_TOKENS", 70)  # so that rows are taken over
    drafter = network_drafter("specblock", llama, budget=6, adapt=True)

    def text(seed, **more):
        return llama.generate(**random_prompts([9, 4], seed), max_new_tokens=24, **more).tolist()

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda seed: text(seed % 2, assistant_model=drafter), range(8)))
    assert found == [text(0), text(1)] * 4
    assert len(drafter.memory.adaptation.tensors()["adaptation.places"].unique()) == 70


@pytest.mark.parametrize(("tokens_per_second", "is_rare"), [(1.0, False), (1e7, True)])
def test_it_updates_only_while_its_gain_exceeds_its_cost(llama, monkeypatch, tokens_per_second, is_rare):
    monkeypatch.setattr(DraftBudget, "is_worth", lambda _, gain, seconds: gain > tokens_per_second * seconds)
    updates, update = [], adaptation.Adaptation._update
    monkeypatch.setattr(adaptation.Adaptation, "_update", lambda *given: updates.append(update(*given)))
    rounds = sum(one.passes for one in practised(llama, network_drafter("dflash", llama, budget=4, adapt=True), 2))
    assert len(updates) < 3 if is_rare else len(updates) >= rounds - 4


def test_tables_always_adapt_and_other_values_are_refused(llama):
    assert load_drafter(llama, adapt=True, budget=4).has_retrieval
    with pytest.raises(ValueError, match="always adapt"):
        load_drafter(llama, adapt=False, budget=4)
    with pytest.raises(ValueError, match="`adapt` must be True or False"):
        network_drafter("dflash", llama, adapt="yes")


def test_it_learns_under_autocast(llama):
    drafter, inputs = network_drafter("dflash", llama, budget=4, adapt=True), random_prompts([12])
    with torch.autocast("cpu", torch.bfloat16):
        llama.generate(**inputs, max_new_tokens=12, assistant_model=drafter)
    assert drafter.contents().tensors["adaptation.rows"].any()

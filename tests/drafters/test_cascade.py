import copy
import random

import pytest
import torch

from hf_specgen import load_drafter
from hf_specgen.drafters.cascade.estimates import Reliability, StepCost

from ..support.oracle import blurred
from ..support.releases import speculating
from ..support.tiny import random_prompts, shared_model, tiny_model
from .test_self_draft import speculate


def count_steps(drafter):
    """The paths of each step of its draft model."""
    steps, next_logits = [], drafter.next_logits
    drafter.next_logits = lambda paths: steps.append(next(iter(paths.values()))) or next_logits(paths)
    return steps


@pytest.mark.parametrize("source", ["self", "a draft model"])
def test_one_step_checks_several_of_retrievals_guesses(llama, source):
    options = {"source": "self", "bits": 8} if source == "self" else {"source": copy.deepcopy(llama)}
    found = {}
    for retrieval in (False, True):
        drafter = load_drafter(llama, **options, budget=12, retrieval=retrieval)
        speculate(llama, drafter)  # from which retrieval learns the text
        steps = count_steps(drafter)
        found[retrieval] = speculate(llama, drafter).tokens_per_pass, len(steps)
    assert any(len({len(path) for path in paths}) > 2 for paths in steps)  # three generations in one step
    assert found[True][0] > 4
    assert found[True][1] < found[False][1] / 2


def test_runners_up_become_branches_that_are_accepted(llama):
    stats = speculate(llama, load_drafter(llama, "self", budget=12, retrieval=False), max_new_tokens=60)
    taken = [(one.trees[0], node) for one in stats.rounds for node in one.paths[0][1:]]
    assert any(node != tree.children(tree.parents[node])[0] for tree, node in taken)


@pytest.mark.parametrize("model_type", speculating("llama", "deepseek_v2", "lfm2"))
def test_draft_models_of_every_kind_of_batch(model_type):
    model = shared_model(model_type)
    drafter = load_drafter(model, blurred(model, 0.01), budget=6, retrieval=True)
    assert speculate(model, drafter, random_prompts([12, 6])).tokens_per_row_pass > 1.8


def test_a_draft_model_with_few_positions(llama):
    drafter = load_drafter(llama, tiny_model("gpt2", n_positions=24), budget=16, retrieval=True)
    speculate(llama, drafter, max_new_tokens=50)
    assert speculate(llama, drafter, max_new_tokens=50).accepted > 10


@pytest.mark.usefixtures("steady_machine")
@pytest.mark.parametrize(("seconds", "least", "most"), [(0.05, 20, 100), (5.0, 0, 0)])
def test_steps_run_only_where_they_pay(llama, seconds, least, most, monkeypatch):
    monkeypatch.setattr(StepCost, "record", lambda *_: None)
    drafter = load_drafter(llama, "self", bits=8)
    drafter.step_cost.seconds, steps = seconds, count_steps(drafter)  # a pass takes 1
    speculate(llama, drafter)
    assert least <= len(steps) <= most


def test_the_cost_of_a_step_is_learned_through_noise_and_a_pause():
    cost, dice = StepCost(), random.Random(0)
    for step in range(200):
        tokens = dice.randint(1, 6)
        cost.record(tokens, 30.0 if step in (0, 150) else 0.05 * (1 + 0.4 * (tokens - 1)) * dice.uniform(0.9, 1.1))
    assert (cost.of(1), cost.of(6)) == pytest.approx((0.05, 0.15), rel=0.15)


@pytest.mark.parametrize("sharpness", [0.7, 4.0])
def test_reliability_learns_how_sure_the_draft_model_may_be(sharpness):
    reliability, generator = Reliability(2.0, 1.0, 0.9), torch.Generator().manual_seed(0)
    for _ in range(4000):
        logits = torch.randn(4, generator=generator).sort(descending=True).values
        emitted = torch.multinomial((logits * sharpness).softmax(0), 1, generator=generator).item()
        reliability.learn(((0, 1, 2, 3), tuple(logits.softmax(0).tolist())), {}, emitted)
    assert reliability.sharpness == pytest.approx(sharpness, abs=0.6)

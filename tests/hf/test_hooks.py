import pytest
import torch

from hf_specgen import FallbackWarning, load_drafter

from ..support.oracle import Oracle
from ..support.tiny import random_prompts, tiny_model

PROMPT = random_prompts()


def in_place(_module, _args, states):
    states[:, -1] += 1


def on_new_tokens_only(_module, _args, states):
    return states + 1 if states.shape[1] == 1 else None


def on_logits(_module, _args, outputs):
    outputs.logits[:, -1, :40] += 2


@pytest.mark.parametrize(
    ("name", "hook"), [("model.layers.1", in_place), ("model.layers.1", on_new_tokens_only), ("", on_logits)]
)
@pytest.mark.parametrize("lengths", [[12], [12, 5]])
def test_a_hook_that_steers_runs_plain(name, hook, lengths):
    model = tiny_model()
    load_drafter(model, budget=8)
    model.get_submodule(name).register_forward_hook(hook)
    Oracle("scripted").check(model, random_prompts(lengths), fallback="forward hook")


def test_a_hook_that_begins_to_steer_later():
    model = tiny_model()

    def late(module, args, options, states):
        if options["position_ids"][0, 0] >= 13:  # the first pass with drafts
            in_place(module, args, states)

    drafter = load_drafter(model, budget=2)
    model.model.layers[1].register_forward_hook(late, with_kwargs=True)
    with pytest.warns(FallbackWarning):
        output = model.generate(**PROMPT, max_new_tokens=20, assistant_model=drafter)
    assert torch.equal(output, model.generate(**PROMPT, max_new_tokens=20))


def test_a_global_hook_that_steers_runs_plain():
    model = tiny_model()
    load_drafter(model, budget=8)

    def everywhere(module, args, states):
        if isinstance(module, type(model.model.layers[0])):
            in_place(module, args, states)

    with torch.nn.modules.module.register_module_forward_hook(everywhere):
        Oracle("scripted").check(model, PROMPT, fallback="plain logits")


@pytest.mark.parametrize("name", ["lm_head", "model.rotary_emb", "model.layers.0"])
def test_a_hook_that_only_looks_sees_its_own_module_and_only_real_passes(name):
    model, seen = tiny_model(), []
    model.get_submodule(name).register_forward_hook(lambda module, _, outputs: seen.append(module) or outputs)
    drafter = load_drafter(model, budget=8)
    for _ in range(2):
        model.generate(**PROMPT, max_new_tokens=20, assistant_model=drafter)
    assert seen == [model.get_submodule(name)] * drafter.stats.passes
    assert drafter.stats.accepted > 10


@pytest.mark.parametrize("start", [0, 3])
def test_a_hook_on_the_whole_model_that_steers_a_batch_from_the_start_or_later(start):
    model, options = tiny_model(), {**random_prompts([12, 5]), "max_new_tokens": 20}
    drafter = load_drafter(model, budget=1)

    calls = []
    model.register_forward_hook(lambda *own: calls.append(1) or (on_logits(*own) if len(calls) > start else None))
    expected = model.generate(**options)
    calls.clear()
    with pytest.warns(FallbackWarning):
        assert torch.equal(model.generate(**options, assistant_model=drafter), expected)


def test_a_hook_that_reads_a_row_by_its_index_gets_padded_passes():
    model, seen = tiny_model(), []
    model.register_forward_hook(lambda _module, _args, outputs: seen.append(outputs.logits[1]))
    Oracle("scripted").check(model, random_prompts([12, 5]), output_scores=True)

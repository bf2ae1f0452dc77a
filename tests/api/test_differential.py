"""Random calls with one drafter, and random changes to the model between them, against a model that never met it."""

import copy
import warnings
from functools import partial

import peft
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from hf_specgen import FallbackWarning, load_drafter

from ..support.networks import network_drafter
from ..support.oracle import assert_same_output, blurred, left_padding
from ..support.releases import speculating
from ..support.state import differences, state_of
from ..support.tiny import random_prompts, shared_model
from .contract.test_properties import OPTIONS

DRAFTERS = {
    "retrieval": partial(load_drafter, budget=8),
    "echo": partial(load_drafter, source="echo", budget=6, exit_layer=2),
    "self": partial(load_drafter, source="self", budget=6),
    "cascade": lambda model: load_drafter(model, blurred(model), retrieval=True, budget=6),
    "itself": lambda model: load_drafter(model, model, budget=4),
    "draft model": lambda model: load_drafter(model, blurred(model), budget=6),
    "eagle3": lambda model: network_drafter("eagle3", model, taps=[2], retrieval=True, budget=6),
}


def last_norm(model):
    return [module for module in model.modules() if "Norm" in type(module).__name__][-1]


def steer_late(model):
    model.passes = 0

    def hook(_module, _args, states):
        model.passes += 1
        return states.flip(-1) if model.passes > 5 else None

    last_norm(model).register_forward_hook(hook)


def patch_forward(model):
    norm = last_norm(model)
    forward = norm.forward
    norm.forward = lambda states: forward(states).roll(int(states.shape[1] == 1), -1)


def undo_hooks_and_patches(model):
    last_norm(model)._forward_hooks.clear()
    vars(last_norm(model)).pop("forward", None)


def scale_weights(model):
    for weight in list(model.parameters())[1::3]:
        weight.data *= 1.2


def add_adapter(model):
    if not hasattr(model, "peft_config"):
        names = ["c_attn", "q_proj"]
        config = peft.LoraConfig(target_modules=names, init_lora_weights=False)
        peft.inject_adapter_in_model(config, model).eval()


CHANGES = {
    "nothing": lambda model: None,
    "count passes": lambda model: model.register_forward_hook(lambda *_: None),
    "steer late": steer_late,
    "patch forward": patch_forward,
    "undo": undo_hooks_and_patches,
    "scale weights": scale_weights,
    "add adapter": add_adapter,
    "double": lambda model: model.double(),
    "eager": lambda model: model.set_attn_implementation("eager"),
    "resize": lambda model: model.resize_token_embeddings(128, mean_resizing=False),
    "plain call": lambda model: model.generate(**random_prompts([4]), max_new_tokens=2),
}
CALLS = st.tuples(st.sampled_from(sorted(CHANGES)), st.lists(st.integers(3, 14), min_size=1, max_size=2), OPTIONS)


def run_calls(model_type, name, calls, seed):
    """Returns how many drafts were accepted."""
    model, reference = (copy.deepcopy(shared_model(model_type)) for _ in range(2))
    drafter, is_steered = DRAFTERS[name](model), False
    for change, lengths, options in calls:
        change = "nothing" if (change, name) == ("resize", "eagle3") else change  # a network is refused after that
        is_steered = change in ("steer late", "patch forward") or (is_steered and change != "undo")
        options = {**random_prompts(lengths, seed), **options, "return_dict_in_generate": True}
        if options.get("do_sample") and len(lengths) > 1:
            options["output_scores"] = True  # only rows in step take their random numbers in the plain order
        outputs = []
        for one, helper in ((model, drafter), (reference, None)):
            torch.manual_seed(seed)
            with warnings.catch_warnings(action="ignore"):
                CHANGES[change](one)
            with warnings.catch_warnings(action="ignore", category=FallbackWarning):
                outputs.append(one.generate(**options, assistant_model=helper))
        assert_same_output(*outputs, padding=left_padding(options["attention_mask"]))
        assert (outputs[0].speculation.fallback is not None) == is_steered
        assert not differences(state_of(model), state_of(reference))
    return drafter.stats.accepted


@pytest.mark.parametrize("examples", [6, pytest.param(50, marks=pytest.mark.slow)])
def test_no_sequence_of_calls_and_changes_gives_other_output(examples):
    accepted = []

    @settings(max_examples=examples, phases=[Phase.generate])  # shrinking would take many minutes
    @given(
        st.sampled_from(speculating("llama", "gemma3_text", "gpt2", "qwen3_moe", "lfm2")),
        st.sampled_from(sorted(DRAFTERS)),
        st.lists(CALLS, min_size=3, max_size=4),
        st.integers(0, 1000),
    )
    def check(model_type, name, calls, seed):
        accepted.append(run_calls(model_type, name, calls, seed))

    check()
    assert sum(accepted) > 2 * examples

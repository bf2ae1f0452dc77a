"""Code that was changed after a model had passed its probe."""

import functools
import sys
import types

import accelerate.hooks
import pytest
import torch
import transformers
from transformers import cache_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama import modeling_llama as llama

from hf_specgen import FallbackWarning, load_drafter
from hf_specgen.runner import model_runner

from ..support.oracle import Oracle
from ..support.state import differences, state_of
from ..support.tiny import random_prompts, tiny_config, tiny_model

PROMPT = random_prompts()


def steered(function):
    """It wraps with `functools.wraps`, and acts only after many calls, so neither its name nor a probe shows it."""

    @functools.wraps(function)
    def wrapper(*arguments, **options):
        wrapper.calls += 1
        output = function(*arguments, **options)
        if wrapper.calls > 40:
            (output[0] if isinstance(output, tuple) else output).mul_(0.5)
        return output

    wrapper.calls = 0
    return wrapper


PLACES = {
    "LlamaAttention.forward": lambda model: (llama.LlamaAttention, "forward"),
    "LlamaRMSNorm.forward": lambda model: (llama.LlamaRMSNorm, "forward"),
    "Linear.forward": lambda model: (torch.nn.Linear, "forward"),
    "apply_rotary_pos_emb": lambda model: (llama, "apply_rotary_pos_emb"),
    "rotate_half": lambda model: (llama, "rotate_half"),
    "torch.nn.functional.linear": lambda model: (torch.nn.functional, "linear"),
    "scaled_dot_product_attention": lambda model: (torch.nn.functional, "scaled_dot_product_attention"),
    "torch.rsqrt": lambda model: (torch, "rsqrt"),
    "sdpa attention": lambda model: (ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa"),
    "DynamicLayer.update": lambda model: (cache_utils.DynamicLayer, "update"),
    "model.layers.1.mlp.forward": lambda model: (model.model.layers[1].mlp, "forward"),
    "model.norm.forward": lambda model: (model.model.norm, "forward"),
}


@pytest.mark.parametrize("name", PLACES)
def test_a_patch_runs_plain_and_is_named_until_it_is_removed(name):
    model, options = tiny_model(), {**PROMPT, "max_new_tokens": 45, "return_dict_in_generate": True}
    drafter = load_drafter(model, model, budget=8)
    unpatched = model.generate(**options, assistant_model=drafter).sequences
    owner, attribute = PLACES[name](model)
    with pytest.MonkeyPatch.context() as patch:
        is_table = isinstance(owner, dict)
        wrapper = steered(owner[attribute] if is_table else getattr(owner, attribute))
        (patch.setitem if is_table else patch.setattr)(owner, attribute, wrapper)
        with pytest.warns(FallbackWarning, match=f"{name}`.* comes from `{__name__}`"):
            output = model.generate(**options, assistant_model=drafter)
        wrapper.calls = 0
        assert torch.equal(output.sequences, model.generate(**options).sequences)
    output = model.generate(**options, assistant_model=drafter)
    assert torch.equal(output.sequences, unpatched)
    assert output.speculation.accepted > 20


class Wrapper(torch.nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block, self.vector, self.seen = block, None, []

    def forward(self, *arguments, **options):
        self.activations = states = self.block(*arguments, **options)
        self.seen.append(states.shape[1])
        if self.vector is not None:
            states = states.clone()
            states[:, -1] += self.vector
        return states


@pytest.mark.parametrize("source", [None, "echo"])
def test_a_wrapper_module_steers_and_stores_as_in_plain_decoding(source):
    model, reference = tiny_model(), tiny_model()
    for one in (model, reference):
        one.model.layers[1] = Wrapper(one.model.layers[1])
    for vector in (None, torch.linspace(-20, 20, 64)):
        model.model.layers[1].vector = reference.model.layers[1].vector = vector
        with pytest.warns(FallbackWarning, match=r"`Wrapper.forward` \(in `model.layers.1`\)"):
            output = model.generate(**PROMPT, max_new_tokens=20, assistant_model=load_drafter(model, source))
        assert torch.equal(output, reference.generate(**PROMPT, max_new_tokens=20))
        assert not differences(state_of(model), state_of(reference))


def test_a_draft_model_may_run_any_code():
    model, draft = tiny_model(), tiny_model()
    draft.model.layers[1] = Wrapper(draft.model.layers[1])
    drafter = load_drafter(model, draft, budget=4)
    assert draft.model.layers[1].seen == []
    model.generate(**PROMPT, max_new_tokens=20, assistant_model=drafter)
    assert drafter.stats.accepted > 10


def test_a_users_hook_for_accelerate_runs_plain():
    class Steering(accelerate.hooks.ModelHook):
        def post_forward(self, module, output):
            return output + (output.shape[1] == 1)

    model = tiny_model()
    accelerate.hooks.add_hook_to_module(model.model.layers[1], Steering())
    Oracle("scripted").check(model, PROMPT, fallback="Steering.post_forward")


def test_changes_to_code_that_no_pass_runs_do_not_matter(monkeypatch):
    class Subclass(llama.LlamaForCausalLM):
        def describe(self):
            return "mine"

    model = tiny_model()
    model.__class__ = Subclass
    monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", lambda *_: None)
    model.generate = functools.partial(lambda generate, **options: generate(**options), model.generate)
    Oracle("scripted").check(model, PROMPT)


def test_a_norm_that_is_swapped_for_another_stock_one_loses_our_kernel(monkeypatch):
    model = tiny_model()
    Oracle("scripted").check(model, PROMPT)
    monkeypatch.setattr(llama.LlamaRMSNorm, "forward", GemmaRMSNorm.forward)
    monkeypatch.setattr(llama.LlamaRMSNorm, "_norm", GemmaRMSNorm._norm, raising=False)
    monkeypatch.setattr(llama.LlamaRMSNorm, "eps", 1e-6, raising=False)
    Oracle("scripted").check(model, PROMPT, output_logits=True)


def test_a_probe_on_disk_serves_only_the_same_code(tmp_path, monkeypatch):
    tiny_model().save_pretrained(tmp_path)
    probes, probe = [], model_runner.Probe
    monkeypatch.setattr(model_runner, "Probe", lambda *arguments: probes.append(1) or probe(*arguments))

    def probes_in_loading():
        probes.clear()
        load_drafter(llama.LlamaForCausalLM.from_pretrained(tmp_path), budget=4)
        return len(probes)

    assert (probes_in_loading(), probes_in_loading()) == (1, 0)
    monkeypatch.setattr(llama, "rotate_half", transformers.models.glm.modeling_glm.rotate_half)
    assert probes_in_loading() == 1


def test_a_setting_that_changes_between_calls_is_probed_anew():
    model = tiny_model("mistral", sliding_window=None)
    Oracle("scripted").check(model, PROMPT, output_logits=True)
    model.config.sliding_window = 4
    Oracle("scripted").check(model, PROMPT, output_logits=True)


def test_a_switch_in_a_backend_of_the_users_own_is_probed_anew():
    switches = {"steer": False}

    def attend(*arguments, **options):
        output, weights = ALL_ATTENTION_FUNCTIONS["sdpa"](*arguments, **options)
        output[:, -1] += switches["steer"]
        return output, weights

    transformers.AttentionInterface.register("switched", attend)
    transformers.AttentionMaskInterface.register("switched", transformers.AttentionMaskInterface()["sdpa"])
    model = tiny_model()
    model.set_attn_implementation("switched")
    Oracle("scripted").check(model, PROMPT)
    switches["steer"] = True
    Oracle("scripted").check(model, PROMPT, fallback="plain logits")


OWN_ARCHITECTURE = """
import torch
from transformers.models.llama import modeling_llama as llama

class Config(llama.LlamaConfig):
    model_type = "own"

class Model(llama.LlamaForCausalLM):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.lengths = []
        self.register_buffer("has_run", torch.zeros(()))

    def forward(self, input_ids=None, attention_mask=None, position_ids=None, **options):
        self.has_run.fill_(1)
        self.lengths[:] = [1]
        self.last_dtype = str(input_ids.dtype)
        return super().forward(input_ids, attention_mask, position_ids, **options)
"""


def test_a_models_own_architecture_speculates_and_keeps_what_real_passes_store(monkeypatch):
    code = types.ModuleType("own_package.modeling")
    monkeypatch.setitem(sys.modules, code.__name__, code)
    exec(OWN_ARCHITECTURE, vars(code))
    monkeypatch.setattr(code.Model, "_can_set_attn_implementation", lambda *_: True, raising=False)
    monkeypatch.setattr(code.Model, "_can_set_experts_implementation", lambda *_: False, raising=False)
    model = code.Model(code.Config(**{**tiny_config("llama").to_dict(), "model_type": "own"})).eval()
    model.load_state_dict(tiny_model().state_dict(), strict=False)
    model.generation_config = tiny_model().generation_config
    before, drafter = state_of(model), load_drafter(model, tiny_model(), budget=8)
    assert not differences(state_of(model), before)
    output = model.generate(**PROMPT, max_new_tokens=20, assistant_model=drafter)
    assert (model.last_dtype, model.lengths, model.has_run) == ("torch.int64", [1], 1)
    assert torch.equal(output, model.generate(**PROMPT, max_new_tokens=20))
    assert drafter.stats.accepted > 10

import copy
import gc
import logging
import pickle
import weakref

import peft
import pytest
import torch

from hf_specgen import load_drafter
from hf_specgen.core.tree import Tree
from hf_specgen.drafters.retrieval import RetrievalDrafter
from hf_specgen.drafters.self_draft import SelfDrafter, low_bit_copy
from hf_specgen.drafters.self_draft.fused_layer import FusedLayer
from hf_specgen.kernels.cpu.host import vector_lanes
from hf_specgen.kernels.cpu.low_bit import layer
from hf_specgen.kernels.low_bit import BitsAndBytesLinear
from hf_specgen.runner.batch import Nodes

from ..support.oracle import assert_same_output, left_padding
from ..support.releases import speculating
from ..support.tiny import random_prompts, shared_model, tiny_model

PROMPT = random_prompts()


def speculate(model, drafter, inputs=PROMPT, **options):
    """Checks the output against plain decoding, and returns the statistics."""
    options = {**inputs, "max_new_tokens": 32, "return_dict_in_generate": True, **options}
    outputs = []
    for helper in (drafter, None):
        torch.manual_seed(3)
        outputs.append(model.generate(**options, assistant_model=helper))
    assert_same_output(*outputs, padding=left_padding(inputs["attention_mask"]))
    return outputs[0].speculation


@pytest.fixture
def our_kernel(monkeypatch):
    """Whatever autotuning would choose on a busy machine."""
    if vector_lanes() is None:
        pytest.skip("our kernels do not run on this processor")
    monkeypatch.setattr(low_bit_copy, "low_bit_backend", lambda *_: layer.backends(vector_lanes())["kernel"])


@pytest.mark.parametrize("lengths", [[12], [12, 5, 9]])
@pytest.mark.parametrize("model_type", speculating("llama", "gemma3_text", "gpt2", "deepseek_v2", "lfm2"))
def test_the_copy_drafts_on_flat_padded_and_chain_batches(model_type, lengths):
    model = shared_model(model_type)
    drafter = load_drafter(model, "self", bits=8, budget=6, retrieval=False)
    stats = speculate(model, drafter, random_prompts(lengths), eos_token_id=[7, 8] if len(lengths) > 1 else None)
    assert stats.tokens_per_row_pass >= 2
    assert stats.layer_passes <= 4 * (stats.passes + len(lengths))  # the copy's passes are not the target's


def test_more_bits_are_right_more_often(llama):
    four, eight = (speculate(llama, load_drafter(llama, "self", bits=bits, budget=8)) for bits in (4, 8))
    assert 1.5 < four.tokens_per_pass < eight.tokens_per_pass


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True},
        {"do_sample": True, "temperature": 1.5, "top_k": 20, "top_p": 0.95},
        {"repetition_penalty": 3.0, "no_repeat_ngram_size": 1},
    ],
)
def test_drafts_foresee_the_random_numbers_and_the_processors(llama, options):
    assert speculate(llama, load_drafter(llama, "self", bits=8, budget=6), **options).tokens_per_pass > 3.5


def test_sampled_drafts_need_retrieval_off(llama):
    options = {**PROMPT, "max_new_tokens": 20, "do_sample": True, "verifier": "multi-draft"}
    with pytest.raises(ValueError, match="retrieval=True"):
        llama.generate(**options, assistant_model=load_drafter(llama, "self", budget=5))
    drafter = load_drafter(llama, "self", bits=8, budget=5, shape="chain", retrieval=False)
    llama.generate(**options, assistant_model=drafter)
    assert drafter.stats.tokens_per_pass > 3


@pytest.mark.usefixtures("our_kernel")
@pytest.mark.parametrize(
    ("model_type", "changes", "is_fused"),
    [
        ("llama", {"attention_bias": True}, True),
        ("qwen3", {}, True),
        ("mistral", {}, True),
        ("granite", {"residual_multiplier": 0.3}, False),
        ("llama", {"hidden_act": "tanh"}, False),
    ],
)
def test_fused_layers_are_used_where_they_match_the_models_own(model_type, changes, is_fused):
    model = tiny_model(model_type, head_dim=32, **changes)
    drafter = load_drafter(model, "self", budget=4)
    runner, tree = drafter.runner_for(model), Tree([5, 6, 7, 8, 9], [-1, 0, 0, 2, 3], [0, 1, 1, 2, 3], [1.0] * 5)
    chosen, unfused = drafter._draft_model(runner, fused=True), drafter._draft_model(runner, fused=False)
    assert isinstance(chosen.model.layers[0].forward, FusedLayer) == is_fused
    batch = runner.open_prefilled(list(range(10, 30)))
    with torch.no_grad():
        found, expected = (
            batch.run_drafts(batch.view_of(one), {0: Nodes.all(tree)}).logits for one in (chosen, unfused)
        )
    assert (found - expected).norm() < 0.03 * expected.norm()
    assert speculate(model, drafter).accepted > 8


def test_the_backend_for_gpus_drafts_on_a_cpu_too(monkeypatch):
    monkeypatch.setattr(low_bit_copy, "low_bit_backend", lambda *_: BitsAndBytesLinear)
    model = tiny_model()
    assert speculate(model, load_drafter(model, "self", budget=6)).accepted > 8


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [4, 8])
def test_on_a_gpu(bits):
    model = tiny_model().cuda()
    inputs = {name: one.cuda() for name, one in PROMPT.items()}
    assert speculate(model, load_drafter(model, "self", bits=bits, budget=6), inputs, do_sample=True).accepted > 8


def test_without_our_kernels():
    model = tiny_model()
    assert speculate(model, load_drafter(model, "self", budget=6, kernels=False)).accepted > 8
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_under_another_default_dtype():
    model = tiny_model()
    torch.set_default_dtype(torch.bfloat16)
    try:
        drafter = load_drafter(model, "self", budget=6)
    finally:
        torch.set_default_dtype(torch.float32)
    assert speculate(model, drafter).accepted > 8


def test_a_llama_that_takes_only_chains():
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 8.0}
    model = tiny_model(head_dim=32, rope_parameters=rope, max_position_embeddings=60)
    assert speculate(model, load_drafter(model, "self", budget=6)).accepted > 8


def test_remembered_tokens_beyond_a_vocabulary_that_was_cut():
    model, prompt = tiny_model(), {**PROMPT, "input_ids": PROMPT["input_ids"] % 40}
    drafter = load_drafter(model, "self", budget=8)
    speculate(model, drafter, prompt)
    model.resize_token_embeddings(48)
    assert speculate(model, drafter, prompt).accepted > 8


def replace_through_data(model):
    for weight, other in zip(model.parameters(), tiny_model(seed=1).parameters(), strict=True):
        weight.data.copy_(other)


def add_adapter(model):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft.inject_adapter_in_model(config, model).eval()


@pytest.mark.parametrize(
    "change",
    [
        replace_through_data,
        lambda model: model.load_state_dict(tiny_model(seed=2, head_dim=32).state_dict()),
        add_adapter,
        lambda model: model.double(),
        lambda model: model.resize_token_embeddings(131, mean_resizing=False),
    ],
)
def test_it_follows_changes_of_the_weights(change):
    model = tiny_model(head_dim=16 if change is replace_through_data else 32)
    drafter = load_drafter(model, "self", bits=8, budget=6, retrieval=False)
    speculate(model, drafter)
    torch.manual_seed(0)
    change(model)
    assert speculate(model, drafter).tokens_per_pass > 3


def test_only_changed_layers_are_quantised_again_and_drafters_share_the_copy():
    model = tiny_model()
    first, second = (load_drafter(model, "self", budget=budget) for budget in (4, 8))
    before = dict(first._copy._layers)
    with torch.no_grad():
        model.model.layers[1].mlp.up_proj.weight[0, 1] += 1
    speculate(model, second)
    after = first._copy._layers
    assert [name for name in before if before[name] is not after[name]] == ["model.layers.1.mlp.up_proj"]


@pytest.mark.usefixtures("our_kernel")
@pytest.mark.slow
def test_memory_is_stated_freed_and_checked(monkeypatch, caplog):
    model = tiny_model(hidden_size=512, intermediate_size=1024, head_dim=128, num_hidden_layers=1).bfloat16()
    with caplog.at_level(logging.INFO, "hf_specgen"):
        drafter = load_drafter(model, "self", budget=4)
    assert "The 4-bit copy of the model takes" in caplog.text
    assert 0.26 < drafter.nbytes / model.get_memory_footprint() < 0.31
    drafter.release()
    assert drafter.nbytes == 0

    with monkeypatch.context() as patch:
        patch.setattr(low_bit_copy, "free_memory", lambda _: 1000)
        with pytest.raises(ValueError, match=r"8-bit copy of this model needs .* GB on cpu.*`bits=4`"):
            load_drafter(model, "self", bits=8)
        assert type(load_drafter(model, "auto", budget=4)) is RetrievalDrafter
        model.generate(**PROMPT, max_new_tokens=4, assistant_model=drafter)
        assert "only retrieval drafts" in caplog.text
    model.generate(**PROMPT, max_new_tokens=4, assistant_model=drafter)
    assert drafter.nbytes > 0

    alive = [weakref.ref(model), weakref.ref(drafter._copy)]
    del model, drafter
    gc.collect()
    assert [one() for one in alive] == [None, None]


def test_saved_pickled_and_copied_drafters_draft_the_same(tmp_path):
    model = tiny_model()
    drafter = load_drafter(model, "self", bits=8, budget=6, remember=False)
    expected = speculate(model, drafter).rounds
    drafter.save_pretrained(tmp_path)
    other = tiny_model()
    loaded = load_drafter(other, tmp_path, budget=6, remember=False)
    assert (type(loaded), loaded.bits) == (SelfDrafter, 8)
    for one in (loaded, copy.deepcopy(drafter), pickle.loads(pickle.dumps(drafter))):
        assert speculate(other, one).rounds == expected


@pytest.mark.parametrize(
    ("options", "message"), [({"bits": 3}, "4 or 8"), ({"bits": "4"}, "4 or 8"), ({"retrieval": 1}, "True or False")]
)
@pytest.mark.parametrize("source", ["self", "auto"])
def test_bad_options(llama, source, options, message):
    with pytest.raises(ValueError, match=message):
        load_drafter(llama, source, **options)


@pytest.mark.parametrize(("cost", "kind"), [(0.3, SelfDrafter), (0.9, RetrievalDrafter)])
def test_auto_chooses_by_measured_cost_and_says_so(cost, kind, monkeypatch, tmp_path, caplog):
    model, measure = tiny_model(), SelfDrafter.relative_cost
    monkeypatch.setenv("HF_SPECGEN_CACHE", str(tmp_path))
    monkeypatch.setattr(SelfDrafter, "relative_cost", lambda *own: (measure(*own) > 0) * cost)
    with caplog.at_level(logging.INFO, "hf_specgen"):
        drafter = load_drafter(model, "auto", budget=4)
    assert type(drafter) is kind
    assert ("chose 'self'" if kind is SelfDrafter else "takes 90% of a pass") in caplog.text
    speculate(model, drafter)

"""Quantised models, and models whose weights accelerate keeps elsewhere."""

import accelerate
import pytest
import torch
import transformers

from hf_specgen import load_drafter
from hf_specgen.cli import main
from hf_specgen.hf.int8 import tokens_apart
from hf_specgen.hf.view import make_view

from ...support import oracle as oracles
from ...support.scripted import ScriptedDrafter
from ...support.tiny import random_prompts, tiny_model

BATCH = random_prompts([12, 7])
QUANTIZATIONS = {
    "4bit": transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "8bit": transformers.BitsAndBytesConfig(load_in_8bit=True),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("model")
    tiny_model().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.fixture(scope="module", params=["layers on disk", "all on disk", "all in memory"])
def offloaded(request, folder, tmp_path_factory):
    if request.param == "all in memory":  # as for an accelerator, whose part the CPU plays
        return accelerate.cpu_offload(tiny_model(), torch.device("cpu"))
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head", "model.layers.0"], "cpu")
    places |= {f"model.layers.{index}": "disk" for index in (1, 2, 3)}
    if request.param == "all on disk":
        places = dict.fromkeys(places, "disk") | {"model.rotary_emb": "cpu"}
    return load(folder, device_map=places, offload_folder=tmp_path_factory.mktemp("offload"))


@pytest.fixture(scope="module", params=QUANTIZATIONS)
def quantised(request, folder):
    return load(folder, quantization_config=QUANTIZATIONS[request.param], device_map="cpu")


def has_branches(output):
    return any(max(tree.depths) < len(tree) - 1 for one in output.speculation.rounds for tree in one.trees.values())


def drafter_for(name, model, texts):
    """A draft model cannot be a copy of a model whose weights are elsewhere."""
    return oracles.DRAFTERS[name](model, texts) if "model" not in name else load_drafter(model, tiny_model(), budget=6)


@pytest.mark.filterwarnings("ignore:You are calling .generate")
def test_offloaded_weights(oracle, offloaded):
    plain = offloaded.generate(**BATCH, max_new_tokens=16)
    away = [weight.is_meta for weight in offloaded.parameters()]
    drafter = drafter_for(oracle.name, offloaded, plain[:, 12:].tolist())
    for _ in range(1 + oracle.name.startswith(("retrieval", "echo"))):
        output = offloaded.generate(**BATCH, max_new_tokens=16, assistant_model=drafter, return_dict_in_generate=True)
        assert torch.equal(output.sequences, plain)
    assert (output.speculation.accepted > 0) == (oracle.name != "useless")
    assert [weight.is_meta for weight in offloaded.parameters()] == away
    if oracle.name == "scripted":
        assert has_branches(output)
    if oracle.name.startswith("echo"):
        assert drafter.agreement.compared > 0  # the early layers ran apart


def test_quantised_weights(oracle, quantised):
    """Their arithmetic depends on the size of a pass, so the text may part at a near-tie, as in 16 bits."""
    options = {**BATCH, "max_new_tokens": 12, "return_dict_in_generate": True}
    if oracle.name == "self":
        with pytest.raises(ValueError, match="quantised already"):
            drafter_for("self", quantised, None)
        return
    drafter = drafter_for(oracle.name, quantised, quantised.generate(**options).sequences[:, 12:].tolist())
    for _ in range(1 + oracle.name.startswith(("retrieval", "echo"))):
        output = quantised.generate(**options, assistant_model=drafter)
    assert (output.speculation.accepted > 0) == (oracle.name != "useless")
    for row, prompt, seen in zip(output.sequences, BATCH["input_ids"], BATCH["attention_mask"], strict=True):
        logits = quantised(torch.cat([prompt[seen.bool()], row[12:-1]])[None]).logits[0, -12:]
        behind = logits.amax(dim=-1) - logits[range(12), row[12:]]
        assert behind.max() < 0.25 * logits.std()


def test_quantised_models_take_trees(quantised):
    plain = quantised.generate(**BATCH, max_new_tokens=8)
    drafter = ScriptedDrafter(quantised, plain[:, 12:].tolist())
    output = quantised.generate(**BATCH, max_new_tokens=8, assistant_model=drafter, return_dict_in_generate=True)
    assert has_branches(output)


@torch.no_grad()
def test_in_eight_bits_a_drafts_outliers_do_not_reach_other_tokens(folder):
    model = load(folder, quantization_config=QUANTIZATIONS["8bit"], device_map="cpu")
    layer, inputs = model.model.layers[0].mlp.up_proj, torch.randn(1, 5, 64, generator=torch.Generator().manual_seed(0))
    inputs[0, range(4), range(4)] = 20
    alone = torch.cat([layer(token) for token in inputs.split(1, dim=1)], dim=1)
    assert not torch.allclose(layer(inputs), alone, atol=1e-4)
    with tokens_apart(True):
        torch.testing.assert_close(make_view(layer)(inputs), alone, atol=1e-4, rtol=0)


def test_four_bit_layers_run_on_our_kernel(folder, monkeypatch):
    from hf_specgen.kernels.cpu import autotune, host
    from hf_specgen.kernels.cpu.low_bit import codebook

    if host.vector_lanes() not in (8, 16):
        pytest.skip("the kernel is for x86")
    calls, kernel = [], codebook.codebook_linear
    monkeypatch.setenv("HF_SPECGEN_CACHE", str(folder / "measurements"))
    monkeypatch.setattr(autotune, "wins_by_rows", lambda *_: [True] * len(autotune.TUNED_ROWS))
    monkeypatch.setattr(codebook, "codebook_linear", lambda *own, **more: calls.append(1) or kernel(*own, **more))
    model = load(folder, quantization_config=QUANTIZATIONS["4bit"], device_map="cpu")
    options = {**random_prompts(), "max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    drafter = load_drafter(model, budget=1)
    calls.clear()
    found, expected = (model.generate(**options, assistant_model=one).logits[0] for one in (drafter, None))
    assert len(calls) == 4 * 7
    assert (
        found - expected
    ).norm() < 0.05 * expected.norm()  # with bfloat16 arithmetic, bitsandbytes rounds its inputs


@pytest.mark.filterwarnings("ignore:You are calling .generate")
def test_the_copy_of_an_offloaded_model_fetches_no_weights(offloaded, monkeypatch):
    drafter, fetches = load_drafter(offloaded, "self", bits=8, budget=8), []
    fetch = accelerate.hooks.set_module_tensor_to_device
    monkeypatch.setattr(
        accelerate.hooks, "set_module_tensor_to_device", lambda *a, **k: fetches.append(1) or fetch(*a, **k)
    )
    offloaded.generate(**random_prompts(), max_new_tokens=1)
    for_one_pass = len(fetches)
    offloaded.generate(**random_prompts(), max_new_tokens=20, assistant_model=drafter)
    assert len(fetches) == for_one_pass * (1 + drafter.stats.passes)
    assert drafter.stats.accepted > 10


@pytest.mark.parametrize("how", [*QUANTIZATIONS, "offloaded"])
def test_a_draft_model_that_is_quantised_or_offloaded(folder, llama, how, tmp_path):
    if how == "offloaded":
        drafter = load_drafter(llama, accelerate.disk_offload(tiny_model(), tmp_path, torch.device("cpu")), budget=6)
    else:
        drafter = load_drafter(llama, folder, quantization_config=QUANTIZATIONS[how], budget=6)
    output = llama.generate(**BATCH, max_new_tokens=20, assistant_model=drafter, return_dict_in_generate=True)
    assert torch.equal(output.sequences, llama.generate(**BATCH, max_new_tokens=20))
    assert output.speculation.accepted >= 10


@pytest.mark.parametrize("option", [["--offload"], ["--quantize", "4bit"], ["--quantize", "8bit"]])
def test_the_command_line_loads_them(folder, option, monkeypatch):
    from hf_specgen.cli import generate

    models = []
    monkeypatch.setattr(
        generate, "load_drafter", lambda *own, **more: models.append(own[0]) or load_drafter(*own, **more)
    )
    assert main(["generate", "--model", str(folder), "--max-new-tokens", "6", "--budget", "4", *option, "Hi"]) == 0
    weight = models[0].model.layers[0].mlp.up_proj.weight
    assert weight.is_meta if option == ["--offload"] else not weight.is_floating_point()

import subprocess
import sys
import warnings

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationMixin

import hf_specgen
from hf_specgen.api.generation import install_hook

from ..support.tiny import random_prompts, tiny_model

PROMPT = random_prompts()


def test_the_one_line_form_keeps_the_seed_on_first_use():
    model, options = tiny_model(), {**PROMPT, "max_new_tokens": 20, "do_sample": True}
    torch.manual_seed(3)
    expected = model.generate(**options)
    torch.manual_seed(3)
    assert torch.equal(model.generate(**options, assistant_model=hf_specgen.load_drafter(model)), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.slow
def test_plain_generate_is_bit_for_bit_what_it_was(dtype):
    model, options = (
        tiny_model().to(dtype),
        {**PROMPT, "max_new_tokens": 9, "output_logits": True, "return_dict_in_generate": True},
    )
    before = GenerationMixin.generate.__wrapped__(model, **options)
    threads = torch.get_num_threads()
    model.generate(**options, assistant_model=hf_specgen.load_drafter(model))
    after = model.generate(**options)
    assert torch.equal(torch.cat(after.logits), torch.cat(before.logits))
    assert not hasattr(after, "speculation")
    assert torch.get_num_threads() == threads


def test_the_hook_is_installed_once():
    hook = GenerationMixin.generate
    install_hook()
    assert GenerationMixin.generate is hook


def test_a_drafter_passed_by_position(llama):
    drafter = hf_specgen.load_drafter(llama, budget=4)
    llama.generate(PROMPT["input_ids"], None, None, None, None, None, drafter, max_new_tokens=5)
    assert drafter.stats.tokens == 5


def test_the_figures_match_the_passes_that_ran():
    model, sizes = tiny_model(), []
    drafter = hf_specgen.load_drafter(model, budget=5)
    model.generate(**PROMPT, max_new_tokens=30, assistant_model=drafter)
    model.register_forward_hook(lambda _module, _args, outputs: sizes.append(outputs.logits.shape[1]))
    output = model.generate(**PROMPT, max_new_tokens=30, assistant_model=drafter, return_dict_in_generate=True)

    stats = output.speculation
    assert sizes == [len(one.trees[0]) for one in stats.rounds]
    assert (stats.tokens, stats.passes, stats.accepted) == (30, len(sizes), 30 - len(sizes))
    assert stats.drafted == sum(size - 1 for size in sizes)
    assert stats.tokens_per_pass == 30 / len(sizes) > 1.5
    assert [token for one in stats.rounds for token in one.tokens[0]] == output.sequences[0, 12:].tolist()
    assert drafter.stats.tokens == 60


def test_a_budget_of_one_drafts_nothing(llama):
    drafter = hf_specgen.load_drafter(llama, budget=1)
    llama.generate(**PROMPT, max_new_tokens=9, assistant_model=drafter)
    assert (drafter.stats.passes, drafter.stats.drafted) == (9, 0)


def test_each_reason_is_warned_about_once(llama):
    drafter = hf_specgen.load_drafter(llama, budget=4)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            llama.generate(**PROMPT, max_new_tokens=2, num_beams=2, assistant_model=drafter)
    assert [str(one.message) for one in caught] == [
        "Generating without speculation: beam search cannot use drafts: pass `num_beams=1`."
    ]


def test_dropout_runs_plain():
    model = tiny_model("gpt2").train()
    with pytest.warns(hf_specgen.FallbackWarning, match="model.eval"):
        model.generate(**PROMPT, max_new_tokens=2, assistant_model=hf_specgen.load_drafter(model))


def test_dropout_in_one_part_runs_plain():
    model = tiny_model("gpt2")
    model.transformer.h[1].mlp.train()
    with pytest.warns(hf_specgen.FallbackWarning, match="model.eval"):
        model.generate(**PROMPT, max_new_tokens=2, assistant_model=hf_specgen.load_drafter(model))


def test_use_cache_left_off_in_a_saved_config_is_named_and_its_remedy_works(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    model = AutoModelForCausalLM.from_pretrained(tmp_path, use_cache=False)
    model.generation_config.use_cache = False
    options = {**PROMPT, "max_new_tokens": 20, "assistant_model": hf_specgen.load_drafter(model, model, budget=4)}
    with pytest.warns(hf_specgen.FallbackWarning, match="model's own config says `use_cache=False`.*`use_cache=True`"):
        model.generate(**options)
    assert model.generate(**options, use_cache=True, return_dict_in_generate=True).speculation.accepted > 0


def test_verifier_names(llama):
    options = {**PROMPT, "max_new_tokens": 2, "assistant_model": hf_specgen.load_drafter(llama, budget=2)}
    assert llama.generate(**options, verifier="match").shape == (1, 14)
    with pytest.raises(ValueError, match="Unknown verifier 'best'"):
        llama.generate(**options, verifier="best")


@pytest.mark.slow
def test_importing_the_package_imports_neither_numba_nor_the_trainer():
    code = (
        "import sys, hf_specgen; assert not {'numba', 'hf_specgen.training'} & set(sys.modules);"
        "from hf_specgen import *; assert train is hf_specgen.train and 'train' in dir(hf_specgen)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("obstacle", [{"num_beams": 2}, {"use_cache": False}])
def test_a_fallback_is_blamed_on_the_callers_line(llama, obstacle):
    drafter = hf_specgen.load_drafter(llama, budget=2)
    with pytest.warns(hf_specgen.FallbackWarning) as caught:
        llama.generate(torch.tensor([[5, 6]]), max_new_tokens=2, assistant_model=drafter, **obstacle)
    assert caught.pop(hf_specgen.FallbackWarning).filename == __file__

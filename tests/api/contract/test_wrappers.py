import copy
import pickle

import peft
import pytest
import torch
import transformers

from hf_specgen import FallbackWarning

from ...support.oracle import DRAFTERS, Oracle
from ...support.tiny import random_prompts, tiny_model

PROMPT = random_prompts()


@pytest.mark.parametrize("when", ["built", "called"])
def test_pipeline(oracle, tokenizer, when):
    model, options = tiny_model(), {"max_new_tokens": 30, "do_sample": False, "return_tensors": True}
    expected = transformers.pipeline("text-generation", model, tokenizer=tokenizer)("Hello", **options)
    drafter = DRAFTERS[oracle.name](model, [expected[0]["generated_token_ids"][5:]])
    given = {"built": {}, "called": {}, when: {"assistant_model": drafter}}
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer, **given["built"])
    for _ in range(2):
        assert pipeline("Hello", **options, **given["called"]) == expected
    assert drafter.stats.tokens == 60
    assert (drafter.stats.accepted > 0) == (oracle.name != "useless")


def test_lora_adapters_on_off_and_merged(oracle):
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model(), config).eval()
    adapted = oracle.check(model, PROMPT).sequences
    with model.disable_adapter():
        assert not torch.equal(oracle.check(model, PROMPT).sequences, adapted)
    assert torch.equal(oracle.check(model.merge_and_unload(), PROMPT).sequences, adapted)


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize(("kind", "name"), [(peft.PromptTuningConfig, "prompt"), (peft.PrefixTuningConfig, "prefix")])
def test_adapters_that_add_virtual_tokens(kind, name):
    torch.manual_seed(0)
    model = peft.get_peft_model(tiny_model(), kind(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    expected = model.generate(**PROMPT, max_new_tokens=20)
    drafter = DRAFTERS["retrieval"](model, None)
    with pytest.warns(FallbackWarning, match=f"PEFT's {name} tuning"):
        assert torch.equal(model.generate(**PROMPT, max_new_tokens=20, assistant_model=drafter), expected)


def test_an_adapter_for_each_row():
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False)
    model, batch = peft.get_peft_model(tiny_model(), config).eval(), random_prompts([12, 6])
    names = {"adapter_names": ["default", "__base__"], "max_new_tokens": 20}
    names["eos_token_id"] = model.generate(**batch, **names)[0, 15].item()
    drafter = DRAFTERS["retrieval"](model, None)
    with pytest.warns(FallbackWarning, match="adapter_names"):
        assert torch.equal(model.generate(**batch, **names, assistant_model=drafter), model.generate(**batch, **names))


@pytest.mark.every_drafter
def test_inference_mode_on_and_then_off(oracle):
    model = tiny_model()
    with torch.inference_mode():
        oracle.check(model, PROMPT)
    oracle.check(model, PROMPT)


@pytest.mark.parametrize("name", ["retrieval", "scripted"])
def test_a_compiled_forward(name):
    model = tiny_model(num_hidden_layers=2)
    model.forward = torch.compile(model.forward, backend="eager", dynamic=True)
    Oracle(name).check(model, PROMPT)
    torch.compiler.reset()


@pytest.mark.every_drafter
def test_copies_of_a_used_model_and_drafter(oracle, tmp_path):
    model = tiny_model()
    expected = model.generate(**PROMPT, max_new_tokens=20)
    drafter = DRAFTERS[oracle.name](model, [expected[0, 12:].tolist()])
    model.generate(**PROMPT, max_new_tokens=20, assistant_model=drafter)
    model.save_pretrained(tmp_path)
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for twin, its_drafter in [
        copy.deepcopy((model, drafter)),
        pickle.loads(pickle.dumps((model, drafter))),
        (reloaded, drafter),
    ]:
        output = twin.generate(**PROMPT, max_new_tokens=20, assistant_model=its_drafter, return_dict_in_generate=True)
        assert torch.equal(output.sequences, expected)
        assert (output.speculation.accepted > 0) == (oracle.name != "useless")

import copy
import gc
import pickle
import weakref

import peft
import pytest
import torch
import transformers

from hf_specgen import FallbackWarning, attach, detach, load_drafter

from ..support.networks import network_drafter
from ..support.oracle import blurred
from ..support.repeater import Repeater
from ..support.tiny import random_prompts, tiny_model

OPTIONS = {**random_prompts(), "max_new_tokens": 12}


@pytest.fixture
def model():
    return tiny_model(num_hidden_layers=2)


def test_it_serves_calls_until_it_is_detached_and_a_call_can_opt_out(model):
    plain, drafter = model.generate(**OPTIONS), Repeater(model, budget=12)
    assert attach(model, drafter) is drafter
    output = model.generate(**OPTIONS, prediction=plain[0, 12:], return_dict_in_generate=True)
    assert (torch.equal(output.sequences, plain), output.speculation.passes) == (True, 2)
    other = load_drafter(model, budget=4)
    for assistant in (False, other, blurred(model)):
        assert torch.equal(model.generate(**OPTIONS, assistant_model=assistant), plain)
    for _ in range(2):
        detach(model)
    assert torch.equal(model.generate(**OPTIONS), plain)
    assert torch.equal(model.generate(**OPTIONS, assistant_model=False, prediction=[4]), plain)
    assert (drafter.stats.tokens, other.stats.tokens) == (12, 12)


def test_a_call_that_cannot_speculate_runs_plain_and_says_why(model):
    plain = model.generate(**OPTIONS, num_beams=2)
    attach(model)
    with pytest.warns(FallbackWarning, match="num_beams=1"):
        assert torch.equal(model.generate(**OPTIONS, num_beams=2), plain)


def test_an_attached_model_can_still_draft_for_another(model):
    draft = blurred(model)
    drafter, plain = attach(draft, load_drafter(draft, budget=4)), model.generate(**OPTIONS)
    for assistant in (draft, load_drafter(model, draft, budget=4)):
        assert torch.equal(model.generate(**OPTIONS, assistant_model=assistant), plain)
    assert drafter.stats.tokens == 0


def test_through_peft_and_a_pipeline_while_the_weights_change(model, tokenizer):
    wrapped = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    drafter = attach(wrapped, load_drafter(wrapped, budget=6))
    pipeline, texts = transformers.pipeline("text-generation", wrapped, tokenizer=tokenizer), set()
    for _ in range(2):
        assert torch.equal(wrapped.generate(**OPTIONS), wrapped.generate(**OPTIONS, assistant_model=False))
        ours, plain = (
            pipeline("abc", max_new_tokens=12, do_sample=False, **more) for more in ({}, {"assistant_model": False})
        )
        assert ours == plain
        texts.add(ours[0]["generated_text"])
        for weight in wrapped.parameters():
            weight.data *= -2 if weight.requires_grad else 1
            weight.data += 0.5 * weight.requires_grad
    assert (len(texts), drafter.stats.tokens) == (2, 48)


@pytest.mark.parametrize("source", ["retrieval", "echo", "self", "dflash"])
def test_it_keeps_no_model_alive(source):
    model = tiny_model(num_hidden_layers=2)
    drafter = attach(
        model,
        network_drafter(source, model, taps=[1], budget=4)
        if source == "dflash"
        else load_drafter(model, source, budget=4),
    )
    model.generate(**OPTIONS)
    model.generate_batch([[4, 5]], max_new_tokens=3)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert (alive(), drafter.stats.tokens > 12) == (None, True)


def test_it_is_neither_saved_nor_copied(model):
    before = pickle.dumps(model)
    drafter = attach(model, load_drafter(model, budget=4))
    assert pickle.dumps(model) == before
    copy.deepcopy(model).generate(**OPTIONS)
    assert drafter.stats.tokens == 0


def test_bad_arguments(model, llama):
    with pytest.raises(TypeError, match="load_drafter"):
        attach(model, "auto")
    with pytest.raises(TypeError, match="must be able to generate"):
        attach("gpt2")
    with pytest.raises(ValueError, match="was made for"):
        attach(model, load_drafter(llama, budget=4))

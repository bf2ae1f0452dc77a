import pytest
import torch

import hf_specgen

from ...support.oracle import Oracle
from ...support.releases import speculating
from ...support.scripted import ScriptedDrafter
from ...support.tiny import random_prompts, tiny_model

BATCH = random_prompts([12, 3, 7, 12])


@pytest.fixture(scope="module")
def texts(llama):
    return llama.generate(**BATCH, max_new_tokens=24)[:, 12:].tolist()


@pytest.fixture(scope="module")
def ends(texts):
    return [texts[0][4], texts[2][13]]


@pytest.mark.every_drafter
def test_left_padding(oracle, llama):
    assert oracle.check(llama, BATCH, repetition_penalty=1.1).speculation.tokens == 4 * 24


@pytest.mark.parametrize("in_step", [{}, {"output_scores": True, "output_hidden_states": True}])
@pytest.mark.every_drafter
def test_rows_that_end_at_different_times(oracle, llama, ends, in_step):
    output = oracle.check(llama, BATCH, eos_token_id=ends, **in_step)
    assert output.sequences[0, -1] == 0
    assert output.speculation.tokens < output.sequences[:, 12:].numel()


@pytest.mark.parametrize("eos", [None, 2])
def test_a_stop_string_in_one_row(oracle, llama, texts, tokenizer, eos):
    oracle.check(llama, BATCH, stop_strings=tokenizer.decode(texts[1][5:7]), tokenizer=tokenizer, eos_token_id=eos)


def test_constraints_by_row(oracle, llama):
    output = oracle.check(
        llama,
        BATCH,
        prefix_allowed_tokens_fn=lambda row, ids: list(range(row + 4, 96, 4)),
        accepts=oracle.name == "scripted",
    )
    assert (output.sequences[:, 12:] % 4 == torch.arange(4)[:, None]).all()


def test_sampled_sequences_in_step_keep_their_seed(oracle, llama):
    oracle.check(llama, random_prompts(), do_sample=True, top_k=2, num_return_sequences=3, output_scores=True)


def test_rows_sampled_apart_have_the_right_distribution(llama):
    from scipy.stats import chisquare

    prompt, count = random_prompts([4]), 600
    expected = {(): 1.0}
    for _ in range(3):
        grown = {}
        for text, chance in expected.items():
            best = llama(torch.tensor([[*prompt["input_ids"][0], *text]])).logits[0, -1].topk(2)
            grown |= {
                (*text, token): chance * p
                for token, p in zip(best.indices.tolist(), best.values.softmax(-1).tolist(), strict=True)
            }
        expected = grown
    torch.manual_seed(0)
    drafter = hf_specgen.load_drafter(llama, budget=3)
    options = {"do_sample": True, "top_k": 2, "max_new_tokens": 3, "num_return_sequences": count}
    llama.generate(**prompt, **options, assistant_model=drafter)  # fills the tables
    drawn = [tuple(row) for row in llama.generate(**prompt, **options, assistant_model=drafter)[:, 4:].tolist()]
    scale = count / sum(expected.values())
    assert chisquare([drawn.count(text) for text in expected], [p * scale for p in expected.values()]).pvalue > 0.01
    assert drafter.stats.accepted > 0


def test_rows_advance_independently_and_no_pass_holds_padding(texts):
    model, shapes = tiny_model(), []
    drafter = ScriptedDrafter(model, [texts[0], [], [], []], quality=1, shape="chain")
    model.register_forward_pre_hook(lambda _, __, inputs: shapes.append(inputs["input_ids"].shape), with_kwargs=True)
    assert model.generate(**BATCH, max_new_tokens=24, assistant_model=drafter)[:, 12:].tolist() == texts
    assert shapes == [(1, 12 + 3 + 7 + 12), (1, 8 + 3), (1, 8 + 3), (1, 7 + 3)] + [(1, 3)] * 20


@pytest.mark.parametrize("model_type", speculating("gemma3_text", "qwen3_next", "bloom", "gpt2"))
def test_batches_on_other_kinds_of_model(model_type):
    model = tiny_model(model_type)
    end = model.generate(**BATCH, max_new_tokens=6)[1, -1].item()
    Oracle("scripted").check(model, BATCH, eos_token_id=end)

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from hf_specgen import load_drafter
from hf_specgen.core import device_sampling
from hf_specgen.core.device_sampling import sample, sorted_tokens, warp_table, warped
from hf_specgen.engine.noise import Noise
from hf_specgen.hf.processors import warp_of

from ...support.scripted import ScriptedDrafter
from ...support.tiny import random_prompts, tiny_model
from .test_rounds import SMALL, check


@given(
    temperature=st.sampled_from([0.3, 1.7]),
    top_k=st.sampled_from([None, 1, 50, 200, 5000]),
    top_p=st.sampled_from([None, 0.01, 0.8]),
    min_p=st.sampled_from([None, 0.2]),
    size=st.sampled_from([7, 1500]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),  # with 8 bits of precision, many logits tie
)
def test_it_keeps_and_picks_the_tokens_that_transformers_does(temperature, top_k, top_p, min_p, size, dtype):
    settings = {"Temperature": temperature, "TopK": top_k, "TopP": top_p, "MinP": min_p}
    warpers = [getattr(transformers, f"{name}LogitsWarper")(value) for name, value in settings.items() if value]
    logits = (2 * torch.randn(6, size, generator=torch.Generator().manual_seed(size))).to(dtype)
    expected = transformers.LogitsProcessorList(warpers)(None, logits.float()).softmax(dim=-1)

    count = sorted_tokens([warp := warp_of(warpers)], size)
    probs, tokens = warped(logits, torch.from_numpy(warp_table([warp] * 6, count)), count)
    found = torch.zeros_like(expected).scatter(1, tokens, probs / probs.sum(dim=-1, keepdim=True))
    torch.testing.assert_close(found, expected)
    noise = torch.empty_like(expected).exponential_(generator=torch.Generator().manual_seed(1))
    picked = torch.multinomial(expected, 1, generator=torch.Generator().manual_seed(1))
    assert torch.equal(sample(probs, tokens, noise.gather(1, tokens)), picked[:, 0])


def test_other_processors_and_other_orders_are_left_to_the_host():
    top_k, top_p = transformers.TopKLogitsWarper(5), transformers.TopPLogitsWarper(0.5)
    assert warp_of([top_k, top_p]) == (1.0, 5, 0.5, 0.0)
    assert warp_of([top_p, top_k]) is None
    assert warp_of([transformers.TopPLogitsWarper(0.5, min_tokens_to_keep=2)]) is None
    assert warp_of([top_k, transformers.TypicalLogitsWarper(0.5)]) is None


def test_the_host_takes_over_where_ties_run_past_the_sorted_tokens(stand_in, monkeypatch):
    monkeypatch.setattr(device_sampling, "CANDIDATES", 8)
    model, options = (
        tiny_model(**SMALL, tie_word_embeddings=False),
        {"do_sample": True, "top_k": 4, "max_new_tokens": 40},
    )
    model.lm_head.weight.data[10:30] = model.lm_head.weight.data[10] * 2  # at some steps these twenty are the best
    torch.manual_seed(0)
    text = model.generate(**random_prompts(), **options)[0, 12:].tolist()
    assert 2 < sum(10 <= token < 30 for token in text) < 38
    assert check(model, ScriptedDrafter(model, [text], quality=1), **options).accepted > 20


def test_logits_that_are_not_numbers_raise_as_in_plain_sampling(stand_in):
    model = tiny_model(**SMALL, tie_word_embeddings=False)
    options = {**random_prompts(), "do_sample": True, "top_k": 1, "max_new_tokens": 4}
    model.model.embed_tokens.weight.data[model.generate(**options)[0, 12]] = torch.nan
    with pytest.raises(RuntimeError, match="probability tensor"):
        model.generate(**options, assistant_model=load_drafter(model, budget=4))


def test_a_batch_gives_the_same_samples_with_and_without_graphs(stand_in):
    model, outputs = tiny_model(**SMALL), []
    for drafter in (load_drafter(model, budget=6), load_drafter(model, budget=1, graphs=False)):
        torch.manual_seed(0)
        options = {"max_new_tokens": 16, "do_sample": True, "temperature": 0.3, "eos_token_id": [7, 8, 9]}
        outputs.append(model.generate(**random_prompts([12, 5, 9]), **options, assistant_model=drafter))
    assert torch.equal(*outputs)
    assert stand_in.counts["replays"] > 0


def test_noise_is_not_handed_back_past_the_draws_of_others():
    generator = torch.Generator().manual_seed(0)
    noise = Noise(generator, torch.device("cpu"))
    noise.draw(torch.empty(3, 5))
    torch.rand(1, generator=generator)
    state = generator.get_state()
    noise.hand_back()
    assert torch.equal(generator.get_state(), state)

"""Random prompts, options and drafts, against plain `generate`."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from ...support.oracle import assert_same_output, left_padding
from ...support.releases import speculating
from ...support.scripted import ScriptedDrafter
from ...support.tiny import random_prompts, shared_model

OPTIONS = st.fixed_dictionaries(
    {"max_new_tokens": st.integers(1, 20)},
    optional={
        "eos_token_id": st.lists(st.integers(4, 95), min_size=1, max_size=12, unique=True),
        "repetition_penalty": st.just(1.4),
        "no_repeat_ngram_size": st.integers(2, 3),
        "output_scores": st.just(True),
        "do_sample": st.just(True),
        "prefill_chunk_size": st.integers(2, 6),
    },
)


@given(
    model_type=st.sampled_from(speculating("llama", "gemma3_text", "gpt2", "lfm2")),
    lengths=st.lists(st.integers(3, 14), min_size=1, max_size=3),
    options=OPTIONS,
    quality=st.sampled_from([0, 0.5, 0.9, 1]),
    budget=st.none() | st.integers(1, 24),
    shape=st.sampled_from(["tree", "chain"]),
    seed=st.integers(0, 1000),
)
def test_any_draft_gives_the_plain_output(model_type, lengths, options, quality, budget, shape, seed):
    model, inputs = shared_model(model_type), random_prompts(lengths, seed)
    options = {**inputs, **options, "return_dict_in_generate": True}
    if options.get("do_sample") and len(lengths) > 1:
        options["output_scores"] = True  # only rows in step take their random numbers in the plain order
    torch.manual_seed(seed)
    plain = model.generate(**options)
    drafter = ScriptedDrafter(
        model, plain.sequences[:, max(lengths) :].tolist(), quality, seed, budget=budget, shape=shape
    )
    torch.manual_seed(seed)
    output = model.generate(**options, assistant_model=drafter)

    assert_same_output(output, plain, padding=left_padding(inputs["attention_mask"]))
    stats = output.speculation
    assert all(len(tree) <= (budget or 64) for one in stats.rounds for tree in one.trees.values())
    if quality == 1 and (budget or 0) > 1 and plain.sequences.shape[1] - max(lengths) > 2:
        assert stats.accepted > 0

"""A `prefix_allowed_tokens_fn` that keeps state gets plain decoding's calls, and still speeds drafts up."""

import numpy as np
import pytest
import torch

from hf_specgen import load_drafter

from ..support.tiny import random_prompts

ANY = list(range(4, 96))


def forced(_row, count):
    return [4 + count * 7 % 90]


def compare(model, allow, lengths=(12,), **options):
    """`allow` gets a row and the number of earlier calls, so one call too many or too few changes the text."""
    results = []
    for extra in ({}, {"assistant_model": load_drafter(model, budget=16)}):
        calls = []

        def function(row, ids, calls=calls):
            calls.append((row, ids.tolist()))
            return allow(row, len(calls) - 1)

        torch.manual_seed(0)
        arguments = {**random_prompts(lengths), "max_new_tokens": 65, "return_dict_in_generate": True, **options}
        try:
            output = model.generate(**arguments, **extra, prefix_allowed_tokens_fn=function)
            results.append((calls, output.sequences.tolist()))
        except (ValueError, KeyError) as error:
            results.append((calls, repr(output := error)))
    assert results[0] == results[1]
    return getattr(output, "speculation", output)


@pytest.mark.parametrize("lengths", [[12], [12, 5]])
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "repetition_penalty": 1.2}])
def test_forced_tokens_fill_every_pass(llama, lengths, options):
    assert compare(llama, forced, lengths, **options).passes == 5


def test_tensors_and_a_list_that_is_used_again(llama):
    shared = [0]

    def overwriting(row, count):
        shared[:] = forced(row, count)
        return shared

    assert compare(llama, overwriting).passes == compare(llama, lambda *at: torch.tensor(forced(*at))).passes == 5


@pytest.mark.parametrize("form", [lambda one: [np.int64(one)], lambda one: [torch.tensor(one)], lambda one: (one, one)])
def test_other_forms_of_one_token_beside_suppressed_ones(llama, form):
    assert compare(llama, lambda *at: form(*forced(*at)), suppress_tokens=[1]).passes == 5


def test_one_that_draws_random_numbers_keeps_the_seeds_text(llama):
    assert compare(llama, lambda *_: [int(torch.randint(4, 96, ()))], do_sample=True).passes <= 33


def test_it_waits_at_each_choice_and_offers_only_the_legal_tokens_there(llama):
    stats = compare(llama, lambda row, count: forced(row, count) if count % 8 else [10, 20])
    assert stats.passes <= 9
    tree = stats.rounds[1].trees[0]
    assert {token for token, depth in zip(tree.tokens, tree.depths, strict=True) if depth == 8} == {10, 20}


def test_rows_with_choices_at_different_places(llama):
    stats = compare(llama, lambda row, count: ANY if count % 22 in (6, 13) else forced(row, count), [12, 5])
    assert stats.tokens_per_row_pass > 3


def test_a_row_that_ends_first(llama):
    stats = compare(llama, lambda row, count: [2] if count == 20 else forced(row, count), [12, 5], eos_token_id=2)
    assert stats.passes < 8


def stop_at_30(ids, _scores):
    return torch.tensor([ids.shape[1] == 30])


@pytest.mark.parametrize(
    "options",
    [
        {"eos_token_id": forced(0, 20)},
        {"eos_token_id": forced(0, 20), "min_new_tokens": 30},
        {"stop_strings": ["".join(chr(30 + forced(0, count)[0]) for count in (20, 21))]},
        {"stopping_criteria": [stop_at_30]},
        {"max_new_tokens": 20},
        {"forced_eos_token_id": 2},
        {"suppress_tokens": forced(0, 20)},
        {"logits_processor": [lambda ids, scores: torch.ones_like(scores) if ids.shape[1] == 30 else scores]},
    ],
    ids=lambda options: "+".join(options),
)
def test_it_is_never_asked_about_text_that_does_not_come(llama, tokenizer, options):
    assert compare(llama, forced, tokenizer=tokenizer, **options).tokens > 15


@pytest.mark.parametrize(("error", "at_fault"), [(ValueError, list), (KeyError, lambda: {}["state"])])
def test_its_error_comes_at_its_own_step(llama, error, at_fault):
    assert isinstance(
        compare(llama, lambda row, count: at_fault() if count == 20 else forced(row, count), [12, 5]), error
    )

import numpy as np
import pytest
import torch

import hf_specgen

from ..support.tiny import random_prompts

OPTIONS = {**random_prompts(), "max_new_tokens": 24}


class Suggesting(hf_specgen.NextTokenDrafter):
    def __init__(self, model, suggestions, **options):
        super().__init__(model, **options)
        self.suggestions = suggestions

    def suggest(self, tokens):
        return self.suggestions(tokens)


def test_it_learns_that_the_second_choice_is_the_right_one(llama):
    expected = llama.generate(**OPTIONS)
    text = expected[0].tolist()

    def suggestions(tokens):
        return {3: 0.8, np.int64(text[len(tokens)]): 0.1} if tokens == text[: len(tokens)] else {}

    drafter = Suggesting(llama, suggestions, budget=6, shape="chain")
    for _ in range(2):
        output = llama.generate(**OPTIONS, assistant_model=drafter, return_dict_in_generate=True)
        assert torch.equal(output.sequences, expected)
    assert output.speculation.tokens_per_pass > 4


@pytest.mark.parametrize("budget", [None, 8])
@pytest.mark.parametrize("suggested", [{}, {-5: 0.5, 10**6: 0.5}, dict.fromkeys(range(90), 1.0)])
def test_useless_suggestions_leave_the_text_alone(llama, suggested, budget):
    drafter = Suggesting(llama, lambda tokens: tokens.clear() or suggested, budget=budget)
    assert torch.equal(llama.generate(**OPTIONS, assistant_model=drafter), llama.generate(**OPTIONS))


@pytest.mark.parametrize("suggested", [None, [4, 5], {"a": 0.5}, {4.5: 0.5}, {4: 3}, {4: float("nan")}, {4: None}])
def test_bad_suggestions_are_explained(llama, suggested):
    with pytest.raises(ValueError, match=r"Suggesting\.suggest must return a dict from token ids"):
        llama.generate(**OPTIONS, assistant_model=Suggesting(llama, lambda _: suggested, budget=4))


def test_bad_arguments_are_explained(llama):
    with pytest.raises(TypeError, match="must be able to generate"):
        Suggesting("gpt2", dict)
    with pytest.raises(ValueError, match="`budget` must be"):
        Suggesting(llama, dict, budget=0)
    with pytest.raises(TypeError, match="takes an instance"):
        llama.generate(**OPTIONS, assistant_model=Suggesting)
    with pytest.raises(TypeError, match=r"must call `super\(\).__init__"):
        llama.generate(**OPTIONS, assistant_model=object.__new__(Suggesting))


def test_a_subclass_may_use_any_name_of_ours(llama):
    drafter = Suggesting(llama, lambda _: {5: 0.5}, budget=4)
    drafter.count = drafter.memory = drafter.settings = drafter.aux_layers = drafter.exit_layer = 1
    assert torch.equal(llama.generate(**OPTIONS, assistant_model=drafter), llama.generate(**OPTIONS))
    assert drafter.stats.drafted > 0
    drafter.reset()
    assert drafter.stats.drafted == 0
